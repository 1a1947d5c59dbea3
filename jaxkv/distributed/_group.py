"""What all kinds of job have in common."""

import abc
import dataclasses
import json
import time
from collections.abc import Callable
from typing import Any

from jaxkv.common import WorkerError

ByRank = dict[int, bytes]

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05


class ProcessGroup(abc.ABC):
    """This process's place among the workers of a job. No wait takes over `timeout` seconds."""

    rank: int
    size: int
    timeout: Any

    @abc.abstractmethod
    def rendezvous(self, call: str, signature: Any = None, message: bytes = b"") -> ByRank:
        """Waits until all are at `call` with the same `Signature`. Returns their messages."""

    def leads(self) -> bool:
        """Whether this is the first worker that is still there."""
        return self.rank == 0

    def together(self, call: str, task: Callable[[], Any], signature: Any = None) -> dict[int, Any]:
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


@dataclasses.dataclass
class Alone(ProcessGroup):
    """A process that acts by itself."""

    timeout: float | None = None
    rank, size = 0, 1

    def rendezvous(self, call: str, signature: Any = None, message: bytes = b"") -> ByRank:
        return {0: message}

    def together(self, call: str, task: Callable[[], Any], signature: Any = None) -> dict[int, Any]:
        return {0: task()}


def wait_for(late: Callable[[], dict[int, Any]], what: str, timeout: float, fault: str) -> None:
    """Asks again and again until no rank is `late`. The timeout counts from the last progress."""
    before, deadline, pause = None, 0.0, _SHORTEST_PAUSE
    while ranks := late():
        if ranks != before:
            before, deadline = ranks, time.monotonic() + timeout
        if time.monotonic() > deadline:
            faults = ", ".join(f"rank {rank} {fault}" for rank in ranks)
            raise WorkerError(f"{what} failed: timed out after {timeout:g} s; {faults}.")
        time.sleep(pause)
        pause = min(1.3 * pause, _LONGEST_PAUSE)
