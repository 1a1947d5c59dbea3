"""The workers of an asynchronous job, and one store's use of its servers."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxkv import distributed
from jaxkv.core import WorkerError
from jaxkv.distributed import DEFAULT_TIMEOUT, SECONDS_TO_START, ByRank, ProcessGroup, Signature

from ._client import Answers
from ._heartbeat import heartbeat
from ._partitioner import Partitioner


class AsyncGroup(ProcessGroup):
    """The asynchronous workers, with one store's servers and settings.

    A rendezvous also waits for all pushes, and goes on without a worker that is lost.
    """

    def __init__(self, num_servers: int, timeout: float | None, max_staleness: int | None) -> None:
        self.heartbeat, self.partitioner = heartbeat(), Partitioner(num_servers)
        self.rank, self.size = self.heartbeat.rank, self.heartbeat.size
        self.timeout, self.max_staleness = timeout or DEFAULT_TIMEOUT, max_staleness
        self._least_patience, self.gpus = 0.0, self.heartbeat.gpus
        self.heartbeat.start_servers(num_servers, self.timeout)

    def start(self, what: str, method: str, arguments: list[Any], once: bool = False) -> Answers:
        """As `Client.start`."""
        return self.heartbeat.client.start(what, self.timeout, method, arguments, once)

    def call_all(self, what: str, method: str, *arguments: Any, once: bool = False) -> list[Any]:
        """Makes the same call on every server, and waits."""
        return self.start(what, method, [arguments] * self.partitioner.num_servers, once)()

    def others(self) -> list[int]:
        return self.heartbeat.others(self.timeout)

    def leads(self) -> bool:
        return all(rank > self.rank for rank in self.others())

    def rendezvous(
        self, call: str, signature: Signature | None = None, message: bytes = b""
    ) -> ByRank:
        jax.effects_barrier()
        self.heartbeat.client.flush()
        self.heartbeat.arrivals = number = self.heartbeat.arrivals + 1
        ask = functools.partial(self.heartbeat.ask_registry, call, self.timeout)
        own = {"call": call, **(signature or {})}, message
        notes = {self.rank: own}

        def late() -> dict[int, None]:
            nonlocal notes
            others = self.others()  # First, since a worker may come and then leave.
            notes = ask("arrive", number, own)
            return dict.fromkeys(r for r in others if r not in notes and self.rank in notes)

        if self.size > 1:
            patience = max(self.timeout, self._least_patience, SECONDS_TO_START * (number == 1))
            distributed.wait_for(late, call, patience, "has not come to it")
        if len(notes) < self.size:
            notes = ask("close", number)
        distributed.check_agreement(
            {rank: stated for rank, (stated, _) in (notes | {self.rank: own}).items()}
        )
        return {rank: message for rank, (_, message) in notes.items()}

    def patient(self) -> "AsyncGroup":
        """This group with a longer wait at a rendezvous, for a leader who may be sending tables."""
        patient = copy.copy(self)
        patient._least_patience = DEFAULT_TIMEOUT
        return patient

    def once(self, call: str, signature: Signature, task: Callable[[], None]) -> None:
        """Waits for all workers, has the first of them run `task`, and waits until it is done."""
        servers = {"num_servers": str(self.partitioner.num_servers)}
        present = self.rendezvous(call, servers | dict(signature))
        if self.rank not in present:
            raise WorkerError(
                f"{call} failed: rank {self.rank} was silent for so long that the others made "
                "this call without it. Let it end, or raise `timeout`."
            )
        leader = min(present)
        if leader not in self.patient().together(
            call, task if leader == self.rank else lambda: None
        ):
            raise WorkerError(f"{call} failed: rank {leader} was lost while it did the work.")
