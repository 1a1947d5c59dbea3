"""Who is in an asynchronous job. The first server keeps this for all the workers."""

from typing import Any, NamedTuple

from jaxkv.common import KVStoreError
from jaxkv.distributed import environment

_RENDEZVOUS_KEPT = 16


class Presence(NamedTuple):
    """A worker's heartbeats and rendezvous so far, and whether its program is over."""

    beats: int = 0
    arrivals: int = 0
    has_left: bool = False


class Registry:
    """No call waits, since a server has one thread; a worker asks again."""

    def __init__(self) -> None:
        self._workers: dict[int, Presence] = {}
        self._identities: dict[int, str] = {}
        self._notes: dict[int, dict[int, Any]] = {}
        self._closed = 0

    def join(self, rank: int, identity: str) -> None:
        if self._identities.setdefault(rank, identity) != identity:
            raise KVStoreError(
                f"The job's servers already have a rank {rank}. Give each worker a rank of its "
                f"own, and each run a new name in {environment.NAME}."
            )
        self._workers.setdefault(rank, Presence())

    def beat(self, rank: int, has_left: bool = False) -> dict[int, Presence]:
        """Returns all who have joined."""
        own = self._workers[rank]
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
