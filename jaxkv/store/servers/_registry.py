"""The workers of an asynchronous job, as the first server records them for all."""

import enum
import secrets
import time
from typing import Any, NamedTuple

from jaxkv.core import KVStoreError
from jaxkv.distributed import environment

_RENDEZVOUS_KEPT = 16
_SECONDS_TO_LISTEN = 3.0  # Heartbeats may be queued behind a call that took long.


class JoinAnswer(enum.Enum):
    """What becomes of a worker that asks to join."""

    JOINED = enum.auto()
    UNDECIDED = enum.auto()
    RUN_IS_OVER = enum.auto()


class Presence(NamedTuple):
    """A worker's heartbeats and rendezvous so far, and whether its program is over."""

    beats: int = 0
    arrivals: int = 0
    has_left: bool = False


class Registry:
    """The workers and their rendezvous. Workers poll it, since a server has only one thread."""

    def __init__(self) -> None:
        self._workers: dict[int, Presence] = {}
        self._identities: dict[int, str] = {}
        self._notes: dict[int, dict[int, Any]] = {}
        self._closed = 0
        self._run, self._attempt, self._is_over = secrets.token_hex(8), 0, False
        self._last_heard = 0.0
        self._first_asked: dict[str, float] = {}

    def join(
        self, rank: int, identity: str, attempt: int, most_silence: float
    ) -> tuple[JoinAnswer, str]:
        """Answers a worker that asks to join, and returns the name of this run of the job too.

        A restarted job has its old name, and so finds its old servers. A worker therefore joins
        others only once one of them has been heard from since it came.
        """
        now = time.monotonic()
        came = self._first_asked.setdefault(identity, now)
        if self._workers and self._identities.get(rank) != identity:
            is_silent = now > max(self._last_heard + most_silence, came + _SECONDS_TO_LISTEN)
            have_left = all(worker.has_left for worker in self._workers.values())
            self._is_over |= attempt > self._attempt or have_left or is_silent
            if self._is_over or self._last_heard < came:
                return JoinAnswer.RUN_IS_OVER if self._is_over else JoinAnswer.UNDECIDED, self._run
            if rank in self._workers:
                raise KVStoreError(
                    f"A job of this name is running, and already has a rank {rank}. Give each "
                    f"worker a rank of its own, and each job its own name in {environment.NAME}."
                )
        self._identities[rank], self._attempt, self._last_heard = identity, attempt, now
        self._workers.setdefault(rank, Presence())
        return JoinAnswer.JOINED, self._run

    def beat(self, rank: int, has_left: bool = False) -> dict[int, Presence]:
        """Notes a worker's heartbeat, and returns the presence of all who have joined."""
        own, self._last_heard = self._workers[rank], time.monotonic()
        self._workers[rank] = own._replace(beats=own.beats + 1, has_left=own.has_left or has_left)
        return self._workers

    def arrive(self, rank: int, number: int, note: Any) -> dict[int, Any]:
        """Returns the notes of those who have come to a rendezvous before it was closed."""
        self._workers[rank] = self._workers[rank]._replace(arrivals=number)
        if number > self._closed:
            self._notes.pop(number - _RENDEZVOUS_KEPT, None)
            self._notes.setdefault(number, {})[rank] = note
        return self._notes.get(number, {})

    def close(self, rank: int, number: int) -> dict[int, Any]:
        """Ends a rendezvous that some have missed, so that all agree on who was there."""
        self._closed = max(self._closed, number)
        return self._notes.get(number, {})
