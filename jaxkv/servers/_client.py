"""Calls to the servers, each of which ends within a timeout."""

import collections
import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from jaxkv.common import KVStoreError, WorkerError
from jaxkv.distributed import RESTART, Membership

from . import _cluster

_CALLS_IN_FLIGHT = 8

Answers = Callable[[], list[Any]]


class Client:
    """This process's line to the servers. Each server runs its calls in the order they are made."""

    def __init__(self, member: Membership) -> None:
        self.member, self.identity = member, secrets.token_hex(8)
        self._ray = _cluster.connect(member)
        self._servers: list[Any] = []
        self._tickets = itertools.count()
        self._in_flight: collections.deque[Answers] = collections.deque()

    @property
    def num_servers(self) -> int:
        return len(self._servers)

    @property
    def is_connected(self) -> bool:
        return self._ray.is_initialized()

    def reach(self, num_servers: int) -> None:
        """Makes sure of handles to that many servers."""
        while len(self._servers) < num_servers:
            self._servers.append(_cluster.server(self.member, len(self._servers)))

    def start(
        self, what: str, timeout: float, method: str, arguments: Sequence[Any], once: bool = False
    ) -> Answers:
        """Calls `method` on the first servers, and returns a function that waits for the answers.

        Args:
            what: Names the call in an error.
            timeout: The longest wait, in seconds.
            method: A method of `Server`.
            arguments: A tuple for each server; one that gets None is left out, and answers None.
            once: Whether the call must not take effect again if Ray sends it again.
        """
        ticket = (self.identity, next(self._tickets)) if once else None
        calls = {
            index: self._servers[index].serve.remote(_cluster.wrap(method, (ticket, method, own)))
            for index, own in enumerate(arguments)
            if own is not None
        }
        count = len(arguments)  # So that waiting does not keep the arguments alive.

        def answers() -> list[Any]:
            found = {i: self._answer(what, timeout, i, call) for i, call in calls.items()}
            return [found.get(index) for index in range(count)]

        return answers

    def leave_running(self, answers: Answers) -> None:
        """Waits for a call only when many have followed it, or at `flush`."""
        self._in_flight.append(answers)
        if len(self._in_flight) > _CALLS_IN_FLIGHT:
            self._in_flight.popleft()()

    def flush(self) -> None:
        while self._in_flight:
            self._in_flight.popleft()()

    def stop_servers(self) -> None:
        for server in self._servers:
            self._ray.kill(server)

    def _answer(self, what: str, timeout: float, index: int, call: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return _cluster.unwrap(self._ray.get(call, timeout=timeout))
        except errors.RayTaskError as error:
            cause = error.cause
            reason = str(cause).partition("\ntraceback:")[0] or repr(cause)
            reason = " ".join([reason, *getattr(cause, "__notes__", ())])
            raise KVStoreError(f"server {index} refused {what}: {reason}") from error
        except errors.GetTimeoutError:
            reason = f"timed out after {timeout:g} s; server {index} does not answer"
            raise WorkerError(f"{what} failed: {reason}. {RESTART}") from None
        except errors.RayError as error:
            raise WorkerError(f"{what} failed: server {index} is gone. {RESTART}") from error
