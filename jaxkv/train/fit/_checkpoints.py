"""What a `fit` saves beside the state, and how it goes on from that.

A script may call `fit(resume=True)` with one path several times, as for epochs. So a checkpoint
has a position for each of those calls, and a new run passes over the calls that were finished.
"""

import dataclasses
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxkv.checkpoint import exists, notes_at, restore, restore_noted, save_noted
from jaxkv.common import warn
from jaxkv.distributed import ProcessGroup

from ._feed import Position

_FREED_BYTES = 64 * 2**20


class Record(NamedTuple):
    """One worker's part of a checkpoint's notes. Its fields are part of the format.

    Attributes:
        calls: The position of each call so far. The last is that of the call that saved.
        is_evaluated: Whether the callbacks have seen an evaluation at that position.
        stop: The step at which a callback ends that call, and the callback's name.
        callbacks: Their states.
    """

    calls: list[Position]
    is_evaluated: bool
    stop: list[Any] | None
    callbacks: dict[str, Any]


class _Finished(NamedTuple):
    calls: list[Position]
    step: int
    step_array: weakref.ref[Any]


_finished: dict[Path, _Finished] = {}


@dataclasses.dataclass
class Checkpoints:
    """The checkpoints of one call.

    Attributes:
        job: All workers.
        savers: Those among them who save together.
        earlier: The positions of this run's earlier calls.
    """

    path: Path
    resumes: bool
    job: ProcessGroup
    savers: ProcessGroup
    earlier: list[Position] = dataclasses.field(default_factory=list)
    _later_step: int = 0

    def resumed(self, state: Any) -> tuple[Any, Record | None]:
        """The state to go on with, and what was saved by this call or a later one."""
        if not any(self.job.together("resume", lambda: exists(self.path)).values()):
            return state, None
        self.earlier = _calls_before(self.path, state)
        notes: dict[str, Any] = {}
        if self.earlier:  # An earlier call has restored the state already, or has saved it.
            record = self._own_record(notes_at(self.path))
            if len(record.calls) != len(self.earlier) + 1:
                return state, record if len(record.calls) > len(self.earlier) else None

        def see(found: Mapping[str, Any]) -> None:
            self._refuse_unless_of_fit(found)
            notes.update(found)
            _free_tables(state)

        restored = restore_noted(self.path, state, see)
        if len(notes["fit"]) != self.job.size or self.savers.size != self.job.size:
            warn(
                f"The checkpoint at {self.path} has no position for each of these "
                f"{self.job.size} workers, so each passes over as many batches as the saving "
                "worker had had. Some examples may be missed, or be trained on twice."
            )
        return restored, self._own_record(notes)

    def look_for_later(self, state: Any, first_save: int | None) -> None:
        """Warns now if this call's first save, after so many steps, would lose training."""
        if self.job.leads() and exists(self.path):
            try:
                self._later_step = restore(self.path, {"step": 0}, partial=True)["step"]
            except (ValueError, OSError):  # It is damaged, or is not of a trainer.
                return
            if first_save is not None:
                self._warn_if_later(int(state.step) + first_save)

    def save(self, state: Any, position: Position, *rest: Any) -> None:
        """`rest` completes a `Record`."""
        if self._later_step:
            self._warn_if_later(int(state.step))
            self._later_step = 0
        record = Record([*self.earlier, position], *rest)._asdict()
        records = self.savers.together("save", lambda: record)
        save_noted(self.path, state, {"fit": list(records.values())})

    def finish(self, state: Any, position: Position) -> None:
        """Makes a later call with the state that this one returns count as the next."""
        if self.resumes:
            step = int(state.step), weakref.ref(state.step)
            _finished[self.path] = _Finished([*self.earlier, position], *step)
        else:
            _finished.pop(self.path, None)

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
        calls = [Position(*call) for call in record.calls]
        return record._replace(calls=calls if is_own else [x._replace(source=None) for x in calls])

    def _refuse_unless_of_fit(self, notes: Mapping[str, Any]) -> None:
        if "fit" not in notes:
            raise ValueError(
                f"The checkpoint at {self.path} does not say how many batches its run had had, "
                "since `jaxkv.save` or an earlier release wrote it. Get its state with "
                "`jaxkv.restore`, and `fit` that on the remaining batches, with a new checkpoint."
            )


def _calls_before(path: Path, state: Any) -> list[Position]:
    """A state that is behind the one last returned, or is a restored copy, starts a run anew."""
    last = _finished.get(path)
    goes_on = last and (last.step_array() is state.step or int(state.step) > last.step)
    return last.calls if last and goes_on else []


def _free_tables(state: Any) -> None:
    """Consumes a large state before its successor is read, since both may not fit."""
    opened = state.opened()
    leaves = jax.tree.leaves((opened.stored_params, opened.stored_opt_state))
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if opened.kvstore is None and sum(array.nbytes for array in arrays) > _FREED_BYTES:
        for array in *arrays, state.step:
            array.delete()
