"""Who is still in an asynchronous job, which goes on without those that leave or are lost."""

import atexit
import collections
import contextlib
import functools
import threading
from typing import Any

import jax

from jaxkv.core import WorkerError, unless_forked
from jaxkv.distributed import DEFAULT_TIMEOUT, SECONDS_TO_START, gpus, membership

from ._client import Client
from ._registry import Presence

_PERIOD = 0.5
_LEAST_SILENT_BEATS = 6


class AsyncHeartbeat:
    """This process's side of the job. A thread says that it is alive, and hears who else is.

    Attributes:
        arrivals: How many rendezvous this worker has come to.
        released: Tables that nothing here refers to any more. The next heartbeat says so.
    """

    def __init__(self) -> None:
        self.member = membership()
        self.rank, self.size, self.arrivals = self.member.rank, self.member.size, 0
        self.gpus = gpus.claim(*self.member.local) or []
        self.client, self.timeout = Client(self.member), DEFAULT_TIMEOUT
        self.released: collections.deque[int] = collections.deque()
        self._seen: dict[int, tuple[Presence, int]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="jaxkv-heartbeat", daemon=True)

    def start_servers(self, num_servers: int, timeout: float) -> None:
        self.timeout, patience = timeout, max(timeout, SECONDS_TO_START)
        if self._thread.ident is None:
            self.client.join(patience)
            self._thread.start()
            self.member.tell_launcher(f"asynchronous-{self.rank}")
            atexit.register(unless_forked(self._leave))  # After Ray's own, and so run before it.
        self.client.reach(num_servers)
        self.client.start("the start", patience, "release", [(self.rank, [])] * num_servers)()

    def others(self, timeout: float) -> list[int]:
        """The other workers, but for those that have ended or been silent for half a timeout."""
        most_misses = max(timeout / 2 / _PERIOD, _LEAST_SILENT_BEATS)

        def is_there(rank: int) -> bool:
            presence, misses = self._seen.get(rank, (Presence(), 0))
            return not (presence.has_left or misses >= most_misses or self.member.ending_of(rank))

        return [rank for rank in range(self.size) if rank != self.rank and is_there(rank)]

    def arrivals_of(self, rank: int) -> int:
        return self._seen.get(rank, (Presence(), 0))[0].arrivals

    def ask_registry(self, what: str, timeout: float, method: str, *arguments: Any) -> Any:
        return self.client.start(what, timeout, "registry", [(method, self.rank, *arguments)])()[0]

    def _beat(self) -> None:
        while not self._stopped.wait(_PERIOD) and self.client.is_connected:
            with contextlib.suppress(WorkerError):  # The worker's next call reports it.
                released = [self.released.popleft() for _ in range(len(self.released))]
                news = [(self.rank, released)] * self.client.num_servers
                self.client.start("a heartbeat", self.timeout, "release", news)
                # Counting answers, not seconds, allows for a server that is busy.
                for rank, new in self.ask_registry("a heartbeat", self.timeout, "beat").items():
                    old, misses = self._seen.get(rank, (None, 0))
                    self._seen[rank] = new, misses + 1 if new == old else 0

    def _leave(self) -> None:
        self._stopped.set()
        if not self.client.is_connected:
            return
        jax.effects_barrier()
        with contextlib.suppress(WorkerError):  # With a server gone, there is nothing to keep.
            self.client.flush()
            workers = self.ask_registry("the end", self.timeout, "beat", True)
            self._seen = {r: (p, self._seen.get(r, (p, 0))[1]) for r, p in workers.items()}
            if workers.keys().isdisjoint(self.others(self.timeout)):  # Some may never have come.
                for rank, presence in workers.items():
                    if not presence.has_left:
                        self.member.tell_launcher(f"lost-{rank}")
                self.client.stop_servers()


@functools.cache
def heartbeat() -> AsyncHeartbeat:
    """This process's heartbeat. The first call joins the job."""
    return AsyncHeartbeat()
