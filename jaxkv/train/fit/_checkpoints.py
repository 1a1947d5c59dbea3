"""What a `fit` saves beside the state, and how it goes on from that.

A script may call `fit(resume=True)` with one path several times, as for epochs. So a checkpoint
has a position for each of those calls, and a new run passes over the calls that were finished.
"""

import dataclasses
import logging
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxkv.checkpoint import exists, has_checkpoint, notes_at, restore, restore_noted, save_noted
from jaxkv.common import warn
from jaxkv.distributed import ProcessGroup

from ._feed import Position

_FREED_BYTES = 64 * 2**20


class Call(NamedTuple):
    """How far one call has come. The fields of this and of `Record` are part of the format.

    Attributes:
        first_step: The `state.step` that it began with.
        evaluations: For each so far, its batch and those of its results that are numbers.
    """

    position: Position
    first_step: int
    evaluations: list[Any]


class Record(NamedTuple):
    """One worker's part of a checkpoint's notes.

    Attributes:
        calls: The last is the one that saved.
        is_evaluated: Whether that call has made an evaluation at its position.
        stop: The batch after which a callback ends that call, and the callback's name.
        callbacks: Their states.
        metrics: The names of a step's metrics.
    """

    calls: list[Call]
    is_evaluated: bool
    stop: list[Any] | None
    callbacks: dict[str, Any]
    metrics: list[str]


class _Ended(NamedTuple):
    """The last call with a path in this process, and the step of the state that it left."""

    record: Record
    is_finished: bool
    step: int
    step_array: weakref.ref[Any]


_ended: dict[Path, _Ended] = {}
_log = logging.getLogger("jaxkv")


@dataclasses.dataclass
class Checkpoints:
    """The checkpoints of one call.

    Attributes:
        job: All workers.
        savers: Those among them who save together.
        earlier: This run's earlier calls.
        is_on_disk: Whether the checkpoint has all that `resumed` returned.
    """

    path: Path
    resumes: bool
    job: ProcessGroup
    savers: ProcessGroup
    earlier: list[Call] = dataclasses.field(default_factory=list)
    is_on_disk: bool = True
    _later_step: int = 0
    _doubt: tuple[int, int] | None = None

    def resumed(self, state: Any) -> tuple[Any, Record | None]:
        """The state to go on with, and what was recorded by this call or a later one."""
        is_saved = any(self.job.together("resume", lambda: has_checkpoint(self.path)).values())
        last, step = _ended.get(self.path), int(state.step)
        is_left = last is not None and last.step_array() is state.step
        if last and is_left and not last.is_finished:  # As after Ctrl-C, or from `error.state`.
            self.earlier, self.is_on_disk = last.record.calls[:-1], False
            return state, last.record
        if not is_saved:
            return state, None
        if last and last.is_finished and (is_left or step > last.step):
            self.earlier, record = last.record.calls, self._own_record(notes_at(self.path))
            # An earlier call has restored the state already, or has saved it.
            if len(record.calls) != len(self.earlier) + 1:
                return state, record if len(record.calls) > len(self.earlier) else None
        elif last and last.is_finished and step != last.record.calls[0].first_step:
            self._doubt = step, last.step
        return self._restored(state)

    def _restored(self, state: Any) -> tuple[Any, Record]:
        notes: dict[str, Any] = {}

        def see(found: Mapping[str, Any]) -> None:
            self._refuse_unless_of_fit(found)
            notes.update(found)
            _free_tables(state)

        try:
            restored = restore_noted(self.path, state, see)
        except ValueError as error:
            error.add_note(
                "`fit` restores into the state that it is given. For a new run, use a new path."
            )
            raise
        record = self._own_record(notes)
        if len(notes["fit"]) != self.job.size or self.savers.size != self.job.size:
            warn(
                f"The checkpoint at {self.path} has no position for each of these "
                f"{self.job.size} workers, so each passes over as many batches as the saving "
                "worker had had. Some examples may be missed, or be trained on twice."
            )
        if self.job.rank == 0 and not self.earlier:
            call = f" of `fit` number {len(record.calls)}" * (len(record.calls) > 1)
            batches = record.calls[-1].position.batches
            _log.warning("Resuming from %s, after batch %d%s.", self.path, batches, call)
        return restored, record

    def look_for_later(self, state: Any, first_save: int | None) -> None:
        """Warns now if this call's first save, after so many steps, would lose training."""
        _ended.pop(self.path, None)
        if self.job.leads() and exists(self.path):
            try:
                self._later_step = restore(self.path, {"step": 0}, partial=True)["step"]
            except (ValueError, OSError):  # It is damaged, or is not of a trainer.
                return
            if first_save is not None:
                self._warn_if_later(int(state.step) + first_save)

    def save(self, state: Any, record: Record) -> None:
        if self._later_step:
            self._warn_if_later(int(state.step))
            self._later_step = 0
        records = self.savers.together("save", record._asdict)
        save_noted(self.path, state, {"fit": list(records.values())})

    def end(self, state: Any, record: Record, is_finished: bool, has_stepped: bool) -> None:
        """A call with this state will be the next one, or go on with this if it was cut short."""
        _ended[self.path] = _Ended(record, is_finished, int(state.step), weakref.ref(state.step))
        if is_finished and self._doubt and (not has_stepped or len(set(self._doubt)) > 1):
            warn(
                f"`fit` was given a state at step {self._doubt[0]} that its last call did not "
                f"return. It took that for a restart, and went on from the checkpoint at "
                f"{self.path}. To train on from another state, use another path."
            )

    def _warn_if_later(self, step: int) -> None:
        if step < (later := self._later_step):
            self._later_step = 0
            warn(
                f"`fit` will replace the checkpoint at {self.path}, which is from step {later}, "
                f"with an earlier one from step {step}. To go on from it, pass resume=True; to "
                "keep it, use another path."
            )

    def _own_record(self, notes: Mapping[str, Any]) -> Record:
        self._refuse_unless_of_fit(notes)
        is_own = len(notes["fit"]) == self.job.size == self.savers.size
        record = Record(**notes["fit"][self.job.rank if is_own else 0])
        calls = [Call(Position(*call[0]), call[1], call[2]) for call in record.calls]
        if not is_own:
            calls = [x._replace(position=x.position._replace(source=None)) for x in calls]
        return record._replace(calls=calls)

    def _refuse_unless_of_fit(self, notes: Mapping[str, Any]) -> None:
        if "fit" not in notes:
            raise ValueError(
                f"The checkpoint at {self.path} does not say how many batches its run had had, "
                "since `jaxkv.save` or an earlier release wrote it. Get its state with "
                "`jaxkv.restore`, and `fit` that on the remaining batches, with a new checkpoint."
            )


def _free_tables(state: Any) -> None:
    """Consumes a large state before its successor is read, since both may not fit."""
    opened = state.opened()
    leaves = jax.tree.leaves((opened.stored_params, opened.stored_opt_state))
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if opened.kvstore is None and sum(array.nbytes for array in arrays) > _FREED_BYTES:
        for array in *arrays, state.step:
            array.delete()
