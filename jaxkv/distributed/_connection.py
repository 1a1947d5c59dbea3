"""A synchronous worker's connection to the others, on which no wait lasts for ever.

A wait that cannot be cut short runs on a thread of its own, which the caller can give up on.
Heartbeats then say whom it was waiting for.
"""

import atexit
import contextlib
import functools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from jaxkv.core import KVStoreError, WorkerError, keeping_sigterm, unless_forked, warn

from . import _addresses, _links
from ._heartbeat import PERIOD, Heartbeat
from ._kernels import KernelChoice
from ._links import Note
from ._membership import RESTART, SECONDS_TO_START, Membership

_NOTES_PER_PAGE = 16  # Notes are deleted a page at a time.
_FOREVER_MS = 2**31 - 1
_SECONDS_TO_FIND_CAUSE = 4.0
_SILENT = "is silent (killed or frozen)"

_IsDone = Callable[[float], bool]
"""Waits for at most that many seconds, and says whether something is done."""


class Connection:
    """This process's side of a job of several workers.

    Attributes:
        call: What the last rendezvous was for.
        kernels: Whether the workers use kernels.
        links: Its connections to the others. Without any, notes go through JAX's coordinator.
        num_pushes: How many pushes to a store have been made.
        pushes_seen: A hash of each kind of push for which the workers have compared kernels.
        processes: For each rank, JAX's `process_index`, which a TPU slice assigns by itself.
        timeouts: Those that stores were given, in order.
    """

    def __init__(self, member: Membership, timeout: float) -> None:
        from . import _runtime  # JAX's private names must not decide an import.

        self._runtime = _runtime
        self.rank, self.size, self.call, self.num_pushes = member.rank, member.size, "the start", 0
        self.timeouts: list[float] = []
        self.links: _links.Links | None = None
        self.kernels, self.pushes_seen = KernelChoice(), set[int]()
        patience = max(timeout, SECONDS_TO_START)
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._timeout, self._is_in_collective = timeout, False
        self._turn, self._is_swapping = threading.RLock(), False
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="jaxkv-waiter", daemon=True).start()
        self._client, seen = _runtime.given_client(), ""
        self._owns_runtime = self._client is None
        with keeping_sigterm():
            if self._owns_runtime:
                address = _addresses.for_job(member, _runtime.address_of_coordinator(member))
                seen = _addresses.resolved(address)
                self._client = _runtime.new_client(member, address, patience)
                self._connect(address, patience)
        self._heartbeat = Heartbeat(member, self._client)
        atexit.register(unless_forked(self._leave))  # After JAX's own, and so run before it.
        notes = self.exchange("the start", f"at {seen}".encode(), patience)
        if self._owns_runtime:
            own = _addresses.own_address([str(x[3:], "utf-8") or seen for x in notes], self.rank)
            self.wait(lambda: _runtime.start_devices(self._client, own), patience)
            # Links are not encrypted, and a runtime that the program has started itself may be.
            if self.size <= _links.MOST_WORKERS and not _runtime.is_encrypted():
                self._link(own, patience)
        notes = self.exchange("the start", f"process {jax.process_index()}".encode(), patience)
        self.processes = [int(bytes(note).split()[1]) for note in notes]

    def _connect(self, address: str, timeout: float) -> None:
        """Waits for all workers to connect. The client's own timeout would end the process."""
        is_done = threading.Event()
        self._tasks.put(self._client.connect)
        self._tasks.put(is_done.set)
        if not is_done.wait(timeout):
            atexit.register(_exit_at_once)
            raise WorkerError(
                f"The start failed: not all {self.size} workers have come to the coordinator at "
                f"{address} in {timeout:g} s. Check that each has started, and can reach that."
            )

    def _link(self, address: str, timeout: float) -> None:
        exchange = functools.partial(self.exchange, "the start", timeout=timeout)
        try:
            self.links = _links.linked(self.rank, self.size, address, exchange)
        except _links.UnreachableError as reason:
            warn(
                f"The workers meet through the coordinator, which is slower, because {reason}. "
                "Let them open TCP connections to each other on any port."
            )

    def exchange(self, call: str, note: bytes, timeout: float) -> list[Note]:
        """Posts a note at the next rendezvous, and returns those of all ranks."""
        jax.effects_barrier()  # Compiled pushes that are still running come first.
        with self._turn:
            self._refuse_if_failed()
            if self._is_swapping:
                raise KVStoreError(
                    f"A signal handler has called {call} in the middle of {self.call}. Let it set "
                    "a flag, and make the call between two steps."
                )
            number, self.call = self._heartbeat.own.arrivals + 1, call
            self._heartbeat.own = self._heartbeat.own._replace(arrivals=number)
            if self.links is not None:
                return self._over_links(self.links, note, timeout)
            swap = functools.partial(self._at_coordinator, number, note)
            return self.wait(swap, timeout, is_rendezvous=True)

    def wait(self, task: Callable[[], Any], timeout: float, is_rendezvous: bool = False) -> Any:
        """Runs a task that depends on the other workers, for no longer than the timeout."""
        self._refuse_if_failed()
        queued: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        outcomes: list[tuple[Any, Exception | None]] = []

        def run() -> None:
            ended: tuple[Any, Exception | None]
            self._is_in_collective = not is_rendezvous
            try:
                ended = task(), None
            except Exception as error:
                ended = None, error
            self._is_in_collective = False
            queued.put(ended)

        def is_done(seconds: float) -> bool:
            if not outcomes:
                with contextlib.suppress(queue.Empty):
                    outcomes.append(queued.get(timeout=seconds))
            return bool(outcomes)

        self._tasks.put(run)
        try:
            self._watch(is_done, timeout, is_rendezvous)
            [(result, error)] = outcomes
            if error is not None:
                self._explain(error)
            return result
        except KeyboardInterrupt:
            self._note_interruption()
            raise
        finally:
            self._heartbeat.watching = False

    def _over_links(self, links: _links.Links, note: bytes, timeout: float) -> list[Note]:
        """Swaps notes on the caller's thread, since waking another takes longer than the swap."""
        try:
            self._is_swapping = True
            swap = links.swap(note)
            self._watch(swap.is_done, timeout, is_rendezvous=True)
            return swap.notes
        except BaseException as error:
            if not self._heartbeat.own.failure:  # Half a note may be left on a link.
                if isinstance(error, _links.BrokenLinkError):
                    self._explain(error)
                self._note_interruption()
            raise
        finally:
            self._is_swapping = self._heartbeat.watching = False

    def _at_coordinator(self, number: int, note: bytes) -> list[bytes]:
        page, line = divmod(number, _NOTES_PER_PAGE)
        place = f"jaxkv/rendezvous/{page}/{line}/"
        self._client.key_value_set_bytes(f"{place}{self.rank}", note)
        notes = {self.rank: note}
        while missing := [rank for rank in self._others if rank not in notes]:
            name = f"{place}{missing[0]}"
            notes[missing[0]] = self._client.blocking_key_value_get_bytes(name, _FOREVER_MS)
            if len(missing) > 2:
                posts = self._client.key_value_dir_get_bytes(place)
                notes |= {int(key.rpartition("/")[2]): note for key, note in posts}
        if self.rank == 0 and line == 0:  # All have come here, so all have read the last page.
            self._client.key_value_delete(f"jaxkv/rendezvous/{page - 1}/")
        return [notes[rank] for rank in range(self.size)]

    def _watch(self, is_done: _IsDone, timeout: float, is_rendezvous: bool) -> None:
        """Waits until something is done. Raises if a worker ends first, or the time is up."""
        deadline = time.monotonic() + timeout
        while not is_done(PERIOD / 2):
            self._look_for_endings(is_done)
            if time.monotonic() > deadline and not is_done(0):
                self._time_out(timeout, is_rendezvous)

    def _look_for_endings(self, is_done: _IsDone) -> None:
        heartbeat = self._heartbeat
        heartbeat.watching = True
        for rank in self._others:
            if ending := heartbeat.ending(rank):
                status = heartbeat.status(rank)
                has_done_its_part = status.has_left and status.arrivals >= heartbeat.own.arrivals
                # Its last words may be on their way.
                if (status.failure or not has_done_its_part) and not is_done(2 * PERIOD):
                    self._fail(f"rank {rank} {heartbeat.ending(rank) or ending}")

    def _time_out(self, timeout: float, is_rendezvous: bool) -> NoReturn:
        heartbeat, waited = self._heartbeat, f"timed out after {timeout:g} s"
        if heartbeat.has_lost_coordinator():
            self._fail(f"{waited}; the coordinator, beside rank 0 or the launcher, is silent")
        gone = filter(heartbeat.is_silent, self._others)
        silent = [f"rank {rank} {_SILENT}" for rank in gone]
        late = [
            f"rank {rank} has not come to it"
            for rank in self._others
            if is_rendezvous and heartbeat.status(rank).arrivals < heartbeat.own.arrivals
        ]
        unknown = "all workers are alive, so it may only need a longer `timeout`"
        self._fail(f"{waited}; {', '.join(silent or late) or unknown}")

    def _explain(self, error: Exception) -> NoReturn:
        """Raises an error that names the worker who is gone, which a failed collective does not."""
        heartbeat = self._heartbeat
        heartbeat.watching = True
        deadline = time.monotonic() + _SECONDS_TO_FIND_CAUSE
        cut_off = [error.rank] if isinstance(error, _links.BrokenLinkError) else []
        while time.monotonic() < deadline:
            for rank in cut_off or self._others:
                if ending := heartbeat.ending(rank) or (heartbeat.is_silent(rank) and _SILENT):
                    self._fail(f"rank {rank} {ending}", error)
            time.sleep(PERIOD / 2)
        if cut_off:
            self._fail(str(error), error)
        self._note_failure(f"rank {self.rank} met an error at {self.call}: {error}")
        raise error

    def _fail(self, reason: str, cause: Exception | None = None) -> NoReturn:
        failure = f"{self.call} failed: {reason.rstrip('.')}."
        self._note_failure(failure)
        raise WorkerError(f"{failure} {RESTART}") from cause

    def _note_interruption(self) -> None:
        self._note_failure(f"rank {self.rank} was interrupted at {self.call}.")

    def _note_failure(self, failure: str) -> None:
        self._heartbeat.own = self._heartbeat.own._replace(failure=failure)

    def _refuse_if_failed(self) -> None:
        if failure := self._heartbeat.own.failure:
            raise WorkerError(f"The job is over, because {failure} {RESTART}")

    def _work(self) -> None:
        while True:
            self._tasks.get()()

    def _leave(self) -> None:
        if not jax.distributed.is_initialized() and not self._owns_runtime:  # Shut down by hand.
            return
        skips_barrier = self._owns_runtime or self._heartbeat.own.failure is not None
        is_host = skips_barrier and self._runtime.hosts_coordinator()
        self._heartbeat.leave(max([self._timeout, *self.timeouts]) if is_host else None)
        if self._is_in_collective:
            _exit_at_once()
        if skips_barrier:
            self._runtime.abandon()


def _exit_at_once() -> None:
    """Python would crash if it ended around a thread that waits inside XLA."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
