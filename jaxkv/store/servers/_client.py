"""Calls to the servers, each of which ends within a timeout."""

import collections
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxkv.core import KVStoreError, WorkerError
from jaxkv.distributed import RESTART, Membership

from . import _cluster
from ._registry import JoinAnswer

_CALLS_IN_FLIGHT = 8
_SECONDS_BETWEEN_TRIES, _MOST_FAILED_JOINS = 0.1, 3
_SECONDS_HELD = 0.005  # The most that a push waits for a pull to go with.

Answers = Callable[[], list[Any]]


class Client:
    """This process's connection to the servers, each of which runs its calls in their order."""

    def __init__(self, member: Membership) -> None:
        self.member, self.identity = member, secrets.token_hex(8)
        self._ray = _cluster.connect(member)
        self._servers: list[Any] = []
        self._run = ""
        self._tickets = itertools.count()
        self._in_flight: collections.deque[Answers] = collections.deque()
        self._held: tuple[str, float, list[Any]] | None = None
        self._sending, self._has_held = threading.RLock(), threading.Event()
        threading.Thread(target=self._send_soon, name="jaxkv-pushes", daemon=True).start()

    @property
    def num_servers(self) -> int:
        return len(self._servers)

    @property
    def is_connected(self) -> bool:
        return self._ray.is_initialized()

    def join(self, timeout: float) -> None:
        """Enters the job's run. Servers that an earlier run has left behind are ended first."""
        deadline, failures = time.monotonic() + timeout, itertools.count(1)
        request = "join", self.member.rank, self.identity, self.member.attempt, timeout / 2
        while True:
            self.reach(1)
            try:
                answer, self._run = self.start("the start", timeout, "registry", [request])()[0]
            except WorkerError:  # Another worker may just have ended it.
                self._servers.clear()
                if next(failures) > _MOST_FAILED_JOINS or time.monotonic() > deadline:
                    raise
            else:
                if answer is JoinAnswer.JOINED:
                    return
                if answer is JoinAnswer.RUN_IS_OVER:
                    self.stop_servers()
                    self._servers.clear()
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def reach(self, num_servers: int) -> None:
        """Gets handles to the first `num_servers` servers, starting any that are not running."""
        while len(self._servers) < num_servers:
            self._servers.append(_cluster.server(self.member, self._run, len(self._servers)))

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
        calls = [
            [] if own is None else [_cluster.wrap(method, (ticket, method, own))]
            for own in arguments
        ]
        with self._sending:
            if method == "pull" and self._held and len(self._held[2]) == len(calls):
                calls = [[push, *own] for push, own in zip(self._held[2], calls, strict=True)]
                self._held = None
                return self._also_at_flush(self._send(what, timeout, calls))
            self._send_held()
            return self._send(what, timeout, calls)

    def push(self, what: str, timeout: float, arguments: Sequence[Any]) -> None:
        """Pushes to the first servers, and waits only when many calls have followed, or at `flush`.

        A call costs more than its bytes, so the push is held for a moment, to go with a pull.
        """
        ticket = self.identity, next(self._tickets)
        calls = [_cluster.wrap("push", (ticket, "push", own), is_held=True) for own in arguments]
        with self._sending:
            self._send_held()
            self._held = what, timeout, calls
            if not all(isinstance(call, bytes) for call in calls):  # The caller may change arrays.
                self._send_held()
        self._has_held.set()
        while len(self._in_flight) > _CALLS_IN_FLIGHT:
            self._in_flight.popleft()()

    def flush(self) -> None:
        """Waits until the servers have applied all of this worker's pushes."""
        self._send_held()
        while self._in_flight:
            self._in_flight.popleft()()

    def stop_servers(self) -> None:
        _cluster.stop_run(self.member, self._run, self._servers[0])

    def _send(self, what: str, timeout: float, calls: list[list[Any]]) -> Answers:
        """Each server runs its list of calls, and answers the last."""
        sent = [
            server.serve.remote(*own) if own else None
            for server, own in zip(self._servers, calls, strict=False)
        ]

        def answers() -> list[Any]:
            return [
                self._answer(what, timeout, i, x) if x is not None else None
                for i, x in enumerate(sent)
            ]

        return answers

    def _also_at_flush(self, answers: Answers) -> Answers:
        """Makes `flush` wait for a pull that carries a push, unless its caller has done so."""
        unasked = [answers]
        self._in_flight.append(lambda: [wait() for wait in unasked])

        def ask() -> list[Any]:
            unasked.clear()
            return answers()

        return ask

    def _send_held(self) -> None:
        with self._sending:
            if self._held is not None:
                what, timeout, calls = self._held
                self._in_flight.append(self._send(what, timeout, [[call] for call in calls]))
                self._held = None

    def _send_soon(self) -> None:
        while self._has_held.wait():
            self._has_held.clear()
            held = self._held
            time.sleep(_SECONDS_HELD)
            if held is self._held and self.is_connected:
                self._send_held()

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
