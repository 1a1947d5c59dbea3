"""Keeping workers in lockstep, so that no collective hangs or sums things that do not match.

A collective that one worker never enters blocks the others for ever. So all first *meet*: each
posts a note at the coordinator, saying which call it is at and with what shapes. Every wait runs
on a thread of its own, which the caller can give up on.
"""

import atexit
import functools
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import jax

from jaxkv.store._base import WorkerError
from jaxkv.store._membership import (
    DEFAULT_TIMEOUT,
    RESTART,
    SECONDS_TO_START,
    Membership,
    check_agreement,
    membership,
    together,
)
from jaxkv.store.sync._pulse import PERIOD, Pulse

_Result = TypeVar("_Result")

_MEETINGS_PER_PAGE = 16  # Notes are deleted a page at a time.
_FOREVER_MS = 2**31 - 1
_SECONDS_TO_FIND_CAUSE = 4.0

_joined: list["Job"] = []


class Job:
    """This process's side of a job of several workers.

    Attributes:
        timeout: The longest that any wait may take, in seconds.
        call: What the last meeting was for.
        num_pushes: How many pushes to a store have been made.
    """

    def __init__(self, member: Membership, timeout: float) -> None:
        from jaxkv.store.sync import _runtime  # Private JAX names must not decide `import jaxkv`.

        self._runtime = _runtime
        self.rank, self.size, self.call, self.num_pushes = member.rank, member.size, "the start", 0
        self.timeout = max(timeout, SECONDS_TO_START)
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._owns_runtime = not jax.distributed.is_initialized()
        self._client = _runtime.reach(member, self.timeout)
        self._pulse, self._is_in_collective = Pulse(member, self._client), False
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="jaxkv-waiter", daemon=True).start()
        atexit.register(self._leave)  # After JAX's own, and so run before it.
        self.meet("the start")
        if self._owns_runtime:
            self.wait(lambda: _runtime.start_devices(member, self._client))
        self.timeout = timeout

    def meet(
        self, call: str, facts: Mapping[str, str] | None = None, message: bytes = b""
    ) -> list[bytes]:
        """Waits until all workers are at `call` with the same `facts`. Returns each `message`."""
        jax.effects_barrier()  # Compiled pushes that are still running meet first.
        self._refuse_if_failed()
        number, self.call = self._pulse.own.meetings + 1, call
        self._pulse.own = self._pulse.own._replace(meetings=number)
        header = json.dumps({"call": call, **(facts or {})}).encode()
        notes = self.wait(functools.partial(self._swap, number, header + b"\n" + message), True)
        headers, _, messages = zip(*(note.partition(b"\n") for note in notes), strict=True)
        if len(set(headers)) > 1:
            check_agreement(dict(enumerate(map(json.loads, headers))))
        return list(messages)

    def together(
        self, call: str, task: Callable[[], str | None], facts: Mapping[str, str] | None = None
    ) -> dict[int, Any]:
        """Runs this worker's `task`, and meets. Returns each one's result, or fails on them all."""

        def meet(note: str) -> dict[int, str]:
            return dict(enumerate(x.decode() for x in self.meet(call, facts, note.encode())))

        return together(meet, call, task)

    def wait(self, task: Callable[[], _Result], is_meeting: bool = False) -> _Result:
        """Runs a task that depends on the other workers, for no longer than the timeout."""
        self._refuse_if_failed()
        outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def run() -> None:
            ended: tuple[Any, Exception | None]
            self._is_in_collective = not is_meeting
            try:
                ended = task(), None
            except Exception as error:
                ended = None, error
            self._is_in_collective = False
            outcome.put(ended)

        deadline = time.monotonic() + self.timeout
        self._tasks.put(run)
        try:
            while True:
                try:
                    result, error = outcome.get(timeout=PERIOD / 2)
                    break
                except queue.Empty:
                    self._look_for_trouble(is_meeting, time.monotonic() > deadline, outcome)
            if error is not None:
                self._explain(error)
            return result
        except KeyboardInterrupt:
            self._note_failure(f"rank {self.rank} was interrupted at {self.call}.")
            raise
        finally:
            self._pulse.watching = False

    def _swap(self, number: int, note: bytes) -> list[bytes]:
        page, line = divmod(number, _MEETINGS_PER_PAGE)
        place = f"jaxkv/meetings/{page}/{line}/"
        self._client.key_value_set_bytes(f"{place}{self.rank}", note)
        notes = {self.rank: note}
        while missing := [rank for rank in self._others if rank not in notes]:
            name = f"{place}{missing[0]}"
            notes[missing[0]] = self._client.blocking_key_value_get_bytes(name, _FOREVER_MS)
            if len(missing) > 2:
                posts = self._client.key_value_dir_get_bytes(place)
                notes |= {int(key.rpartition("/")[2]): note for key, note in posts}
        if self.rank == 0 and line == 0:  # All have come here, so all have read the last page.
            self._client.key_value_delete(f"jaxkv/meetings/{page - 1}/")
        return [notes[rank] for rank in range(self.size)]

    def _look_for_trouble(self, is_meeting: bool, is_late: bool, outcome: Any) -> None:
        pulse = self._pulse
        pulse.watching = True
        for rank in self._others:
            if ending := pulse.ending(rank):
                status = pulse.status(rank)
                has_done_its_part = status.has_left and status.meetings >= pulse.own.meetings
                if status.failure or not has_done_its_part:
                    time.sleep(2 * PERIOD)  # Its last words may be on their way.
                    if outcome.empty():
                        self._fail(f"rank {rank} {pulse.ending(rank) or ending}")
        if not is_late or not outcome.empty():
            return
        waited = f"timed out after {self.timeout:g} s"
        if pulse.has_lost_coordinator():
            self._fail(f"{waited}; the coordinator, which is rank 0 or the launcher, is silent")
        silent = [
            f"rank {r} is silent (killed or frozen)" for r in self._others if pulse.is_silent(r)
        ]
        late = [
            f"rank {rank} has not come to it"
            for rank in self._others
            if is_meeting and pulse.status(rank).meetings < pulse.own.meetings
        ]
        unknown = "all workers are alive, so it may only need a longer `timeout`"
        self._fail(f"{waited}; {', '.join(silent or late) or unknown}")

    def _explain(self, error: Exception) -> NoReturn:
        """A collective fails when a peer's socket closes, but does not say whose it was."""
        pulse = self._pulse
        pulse.watching = True
        deadline = time.monotonic() + _SECONDS_TO_FIND_CAUSE
        while time.monotonic() < deadline:
            for rank in self._others:
                if ending := pulse.ending(rank) or (pulse.is_silent(rank) and "is gone"):
                    self._fail(f"rank {rank} {ending}", error)
            time.sleep(PERIOD / 2)
        self._note_failure(f"rank {self.rank} met an error at {self.call}: {error}")
        raise error

    def _fail(self, reason: str, cause: Exception | None = None) -> NoReturn:
        failure = f"{self.call} failed: {reason.rstrip('.')}."
        self._note_failure(failure)
        raise WorkerError(f"{failure} {RESTART}") from cause

    def _note_failure(self, failure: str) -> None:
        self._pulse.own = self._pulse.own._replace(failure=failure)

    def _refuse_if_failed(self) -> None:
        if failure := self._pulse.own.failure:
            raise WorkerError(f"The job is over, because {failure} {RESTART}")

    def _work(self) -> None:
        while True:
            self._tasks.get()()

    def _leave(self) -> None:
        if not jax.distributed.is_initialized() and not self._owns_runtime:  # Shut down by hand.
            return
        skips_barrier = self._owns_runtime or self._pulse.own.failure is not None
        self._pulse.leave(waits_for_others=skips_barrier and self._runtime.hosts_coordinator())
        if self._is_in_collective:  # Python would crash if it ended around that thread.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
        if skips_barrier:
            self._runtime.abandon()


def join(timeout: float | None = None) -> Job | None:
    """Returns this process's job, which it joins at the first call; None for a job of one."""
    if not _joined and (member := membership()).size > 1:
        _joined.append(Job(member, timeout or DEFAULT_TIMEOUT))
    if _joined and timeout is not None:
        _joined[0].timeout = timeout
    return _joined[0] if _joined else None


def joined() -> Job:
    """The job, for a caller that holds an array of several processes."""
    job = join()
    assert job is not None
    return job
