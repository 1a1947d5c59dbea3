"""What all kinds of job have in common."""

import abc
import json
from collections.abc import Callable
from typing import Any

from jaxkv.common import WorkerError

from ._signatures import Signature


class ProcessGroup(abc.ABC):
    """This process's place among the workers of a job."""

    rank: int
    size: int

    @property
    @abc.abstractmethod
    def timeout(self) -> float | None:
        """The longest that a wait for another process may take, in seconds."""

    @abc.abstractmethod
    def rendezvous(
        self, call: str, signature: Signature | None = None, message: bytes = b""
    ) -> dict[int, bytes]:
        """Waits until all are at `call` with the same signature. Returns each rank's message."""

    def leads(self) -> bool:
        """Whether this is the first worker that is still there."""
        return self.rank == 0

    def together(
        self, call: str, task: Callable[[], str | None], signature: Signature | None = None
    ) -> dict[int, Any]:
        """Runs this worker's `task`. Returns each one's result, or fails on them all."""
        result, failure = None, None
        try:
            result = task()
        except Exception as error:
            failure = error
        try:
            note = json.dumps([failure and f"{type(failure).__name__}: {failure}", result])
            notes = self.rendezvous(call, signature, note.encode())
        finally:
            if failure is not None:
                raise failure
        results = {}
        for rank, message in sorted(notes.items()):
            problem, results[rank] = json.loads(message)
            if problem:
                raise WorkerError(f"{call} failed on rank {rank}, with {problem}")
        return results


class Alone(ProcessGroup):
    """A process that acts by itself."""

    rank, size = 0, 1

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout

    @property
    def timeout(self) -> float | None:
        return self._timeout

    def rendezvous(
        self, call: str, signature: Any = None, message: bytes = b""
    ) -> dict[int, bytes]:
        return {0: message}

    def together(self, call: str, task: Callable[[], Any], signature: Any = None) -> dict[int, Any]:
        return {0: task()}
