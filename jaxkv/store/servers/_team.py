"""The workers of an asynchronous job, which goes on without those that leave or are lost."""

import atexit
import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxkv.store._base import WorkerError
from jaxkv.store._membership import (
    DEFAULT_TIMEOUT,
    SECONDS_TO_START,
    check_agreement,
    membership,
    together,
)
from jaxkv.store.servers._client import Client
from jaxkv.store.servers._roster import Presence

_PERIOD = 0.5
_LEAST_SILENT_BEATS = 6
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05


class Team:
    """This process's side of the job.

    Attributes:
        meetings: How many meetings this worker has come to.
        released: Trees that nothing here refers to any more. The next heartbeat says so.
    """

    def __init__(self) -> None:
        self.member = membership()
        self.rank, self.size, self.meetings = self.member.rank, self.member.size, 0
        self.client, self.timeout = Client(self.member), DEFAULT_TIMEOUT
        self.released: collections.deque[int] = collections.deque()
        self._seen: dict[int, tuple[Presence, int]] = {}
        self._stopped = threading.Event()
        self._pulse = threading.Thread(target=self._beat, name="jaxkv-pulse", daemon=True)

    def start_servers(self, num_servers: int, timeout: float) -> None:
        self.timeout, patience = timeout, max(timeout, SECONDS_TO_START)
        self.client.reach(num_servers)
        self._roster("the start", patience, "join", self.client.identity)
        if self._pulse.ident is None:
            self._pulse.start()
            self.member.tell_launcher(f"asynchronous-{self.rank}")
            atexit.register(self._leave)  # After Ray's own, and so run before it.
        self.client.start("the start", patience, "release", [(self.rank, [])] * num_servers)()

    def others(self, timeout: float) -> list[int]:
        """The other workers, but for those that have ended or been silent for half a timeout."""
        most_misses = max(timeout / 2 / _PERIOD, _LEAST_SILENT_BEATS)

        def is_there(rank: int) -> bool:
            presence, misses = self._seen.get(rank, (Presence(), 0))
            return not (presence.has_left or misses >= most_misses or self.member.ending_of(rank))

        return [rank for rank in range(self.size) if rank != self.rank and is_there(rank)]

    def leads(self, timeout: float) -> bool:
        """Whether this is the first worker that is still there."""
        return all(rank > self.rank for rank in self.others(timeout))

    def meetings_of(self, rank: int) -> int:
        return self._seen.get(rank, (Presence(), 0))[0].meetings

    def meet(
        self,
        call: str,
        timeout: float,
        facts: Mapping[str, str] | None = None,
        message: str = "",
        least_patience: float = 0.0,
    ) -> dict[int, str]:
        """Waits until all pushes are applied and all workers are at `call`, with the same facts.

        Returns:
            The messages of those who came. A worker that was given up for lost is not among them.
        """
        jax.effects_barrier()
        self.client.flush()
        self.meetings += 1
        own = {"call": call, **(facts or {})}, message
        notes = {self.rank: own}

        def late() -> dict[int, None]:
            nonlocal notes
            others = self.others(timeout)  # First, since a worker may come and then leave.
            notes = self._roster(call, timeout, "meet", self.meetings, own)
            return dict.fromkeys(r for r in others if r not in notes and self.rank in notes)

        if self.size > 1:
            patience = max(timeout, least_patience, SECONDS_TO_START * (self.meetings == 1))
            wait_for(late, call, patience, "has not come to it")
        if len(notes) < self.size:
            notes = self._roster(call, timeout, "close", self.meetings)
        check_agreement({rank: stated for rank, (stated, _) in (notes | {self.rank: own}).items()})
        return {rank: message for rank, (_, message) in notes.items()}

    def once(
        self, call: str, timeout: float, facts: Mapping[str, str], task: Callable[[], None]
    ) -> None:
        """Meets, has the first worker run `task`, and lets all go on when it has."""
        present = self.meet(call, timeout, facts)
        if self.rank not in present:
            raise WorkerError(
                f"{call} failed: rank {self.rank} was silent for so long that the others made "
                "this call without it. Let it end, or raise `timeout`."
            )
        leader = min(present)
        # The task may send tables, and each of its own waits has the timeout.
        meet = functools.partial(self.meet, call, timeout, None, least_patience=DEFAULT_TIMEOUT)
        if leader not in together(meet, call, task if leader == self.rank else lambda: None):
            raise WorkerError(f"{call} failed: rank {leader} was lost while it did the work.")

    def _roster(self, what: str, timeout: float, method: str, *arguments: Any) -> Any:
        return self.client.start(what, timeout, "roster", [(method, self.rank, *arguments)])()[0]

    def _beat(self) -> None:
        while not self._stopped.wait(_PERIOD) and self.client.is_connected:
            with contextlib.suppress(WorkerError):  # The worker's next call reports it.
                released = [self.released.popleft() for _ in range(len(self.released))]
                news = [(self.rank, released)] * self.client.num_servers
                self.client.start("a heartbeat", self.timeout, "release", news)
                # Counting answers, not seconds, allows for a server that is busy.
                for rank, new in self._roster("a heartbeat", self.timeout, "beat").items():
                    old, misses = self._seen.get(rank, (None, 0))
                    self._seen[rank] = new, misses + 1 if new == old else 0

    def _leave(self) -> None:
        self._stopped.set()
        if not self.client.is_connected:
            return
        jax.effects_barrier()
        with contextlib.suppress(WorkerError):  # With a server gone, there is nothing to keep.
            self.client.flush()
            workers = self._roster("the end", self.timeout, "beat", True)
            self._seen = {r: (p, self._seen.get(r, (p, 0))[1]) for r, p in workers.items()}
            if not self.others(self.timeout):
                for rank, presence in workers.items():
                    if not presence.has_left:
                        self.member.tell_launcher(f"lost-{rank}")
                self.client.stop_servers()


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


@functools.cache
def team() -> Team:
    """This process's team, which it joins at the first call."""
    return Team()
