"""Heartbeats, by which a worker that waits can say whom it waits for."""

import contextlib
import json
import threading
import time
from typing import Any, NamedTuple

from ._membership import Membership

PERIOD = 0.2
_BEATS_OF_SILENCE = 8
_DIRECTORY = "jaxkv/heartbeat/"


class Status(NamedTuple):
    """What a worker last said of itself.

    Attributes:
        beat: A number that rises while it runs.
        arrivals: How many rendezvous it has come to.
        has_left: Whether its program is over.
        failure: Why it can take no further part, if it cannot.
    """

    beat: int = 0
    arrivals: int = 0
    has_left: bool = False
    failure: str | None = None


class Heartbeat:
    """Posts this worker's status from a thread, and reads the others' while `watching` is set."""

    def __init__(self, member: Membership, client: Any) -> None:
        self.own, self.watching = Status(), False
        self._member, self._client = member, client
        self._others = [rank for rank in range(member.size) if rank != member.rank]
        self._seen = dict.fromkeys(self._others, (Status(), 0))
        self._last_post = time.monotonic()
        self._posted, self._stopped = self.own, threading.Event()
        self._thread = threading.Thread(target=self._run, name="jaxkv-heartbeat", daemon=True)
        self._thread.start()

    def status(self, rank: int) -> Status:
        return self._seen[rank][0]

    def ending(self, rank: int) -> str | None:
        """Why another worker will take no further part, if that is known."""
        status = self.status(rank)
        if status.failure:
            return f"has stopped, because {status.failure}"
        return self._member.ending_of(rank) or ("has ended" if status.has_left else None)

    def is_silent(self, rank: int) -> bool:
        """Whether a worker's heartbeat has stopped.

        Silence is counted in reads and not in seconds, since this host may be the slow one.
        """
        return self._seen[rank][1] >= _BEATS_OF_SILENCE

    def has_lost_coordinator(self) -> bool:
        return time.monotonic() - self._last_post > PERIOD * _BEATS_OF_SILENCE

    def leave(self, timeout: float | None) -> None:
        """Posts that this worker has left, and stops the thread.

        The coordinator's host first waits for the others, or for a `timeout` of their silence. A
        healthy worker is silent too while one long call holds its interpreter.
        """
        self.own, self.watching = self.own._replace(has_left=True), True
        self._last_post = time.monotonic()  # This worker's own silence is not the coordinator's.
        patience = self._last_post + 2 * PERIOD * _BEATS_OF_SILENCE

        def is_needed() -> bool:
            if self.own.failure and time.monotonic() > patience:
                return False
            if timeout is None:
                return not (self._posted.has_left or self.has_lost_coordinator())
            if time.monotonic() - self._last_post > timeout:
                return False
            seen = self._seen.values()
            gone = (status.has_left or misses * PERIOD > timeout for status, misses in seen)
            return not (self._posted.has_left and all(gone))

        while is_needed():
            time.sleep(PERIOD / 10)
        self._stopped.set()
        self._thread.join(PERIOD * _BEATS_OF_SILENCE)
        if timeout is not None:  # They log errors if the coordinator goes before they have exited.
            time.sleep(PERIOD * _BEATS_OF_SILENCE)

    def _run(self) -> None:
        beat = 0
        while True:
            beat += 1
            with contextlib.suppress(RuntimeError):  # `has_lost_coordinator` reports it.
                self._exchange(self.own._replace(beat=beat))
            if self._stopped.wait(PERIOD):
                return

    def _exchange(self, own: Status) -> None:
        name = f"{_DIRECTORY}{self._member.rank}"
        self._client.key_value_set(name, json.dumps(own), allow_overwrite=True)
        self._posted, self._last_post = own, time.monotonic()
        if not self.watching:
            return
        posts = self._client.key_value_dir_get(_DIRECTORY)
        found = {int(key.rpartition("/")[2]): Status(*json.loads(text)) for key, text in posts}
        for rank, (old, misses) in list(self._seen.items()):
            new = found.get(rank, old)
            self._seen[rank] = new, misses + 1 if new.beat == old.beat else 0
