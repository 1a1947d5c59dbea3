"""Which checkpoint a `fit` may replace, and from which of its calls the `fit` goes on."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxkv.checkpoint import has_checkpoint, restore_noted, save_noted
from jaxkv.distributed import ProcessGroup
from jaxkv.train.runs import Lineage

from ._ownership import Saved
from ._records import Call, Position, Record, for_workers

_FREED_BYTES = 64 * 2**20
_log = logging.getLogger("jaxkv")


class Unfinished(NamedTuple):
    """The records that a call would have saved, had no exception ended it."""

    path: Path
    records: list[Record]


class Resumption(NamedTuple):
    """A recorded call that the present one stands for.

    Attributes:
        record: This worker's, in which `call` may be followed by others.
        is_passed: Whether the state is from a later call, so that this one takes no step.
        is_on_disk: Whether the checkpoint has the state and all of `record`.
        is_open: Whether other batches than the recorded ones make a new call.
    """

    record: Record
    call: Call
    is_passed: bool
    is_on_disk: bool
    is_open: bool = False


@dataclasses.dataclass
class Checkpoints:
    """The checkpoints of one call.

    Attributes:
        job: All workers.
        savers: Those among them who save together.
        number: That of this call.
        holds_run: Whether the path has a checkpoint of this run.
    """

    path: Path
    overwrites: bool
    job: ProcessGroup
    savers: ProcessGroup
    number: int = 0
    holds_run: bool = False
    _records: list[Record] = dataclasses.field(default_factory=list)  # By rank.

    def start_new(self, state: Any) -> None:
        """For a call that resumes nothing."""
        self._take_up(Saved.at(self.path, self.savers), state)

    def resumed(self, state: Any) -> tuple[Any, Resumption | None]:
        """The state to go on with, and the call to go on with unless this is a new one."""
        saved, own = Saved.at(self.path, self.job), Lineage.of(state.run)
        self.holds_run = is_ancestor = saved is not None and self._precedes(saved, state)
        unfinished = state.succession.unfinished
        if unfinished and unfinished.path == self.path and (is_ancestor or saved is None):
            self._records = unfinished.records
            return state, self._resuming(own.call, is_on_disk=False)
        if saved is None:
            self._take_up(saved, state)
            return state, None
        self._records = self._records_in(saved.notes)
        if is_ancestor and own.batches is not None:
            return state, self._cut_short(state, own.call, own.batches)
        if is_ancestor and not own.call and self._records:  # It was restored, as for another day.
            is_open = all(record.calls[-1].is_finished for record in self._records)
            return state, self._resuming(self._calls[-1].number, False)._replace(is_open=is_open)
        call = next((call for call in self._calls if call.number >= own.call), None)
        if call is None and (is_ancestor or self._records):
            self._take_up(saved, state)
            return state, None
        # Between the calls that it passes over, a script may have changed the state.
        if not is_ancestor or call is self._calls[-1]:
            state, self.holds_run = self._restored(state), True
        assert call is not None
        if not is_ancestor:
            self._announce()
        return state, self._resuming(call.number, is_on_disk=True)

    def follow_last(self, state: Any) -> None:
        """Makes this the call after those that are recorded."""
        self.number = max([Lineage.of(state.run).call, *(x.number + 1 for x in self._calls)])

    def records(self, own: Record, bookmarks: Mapping[int, Call] | None = None) -> list[Record]:
        """Every worker's, given this one's record of this call alone.

        Those who do not save with it are where the `bookmarks` of their last pushes say.
        """
        (call,) = own.calls

        def joined(rank: int) -> Record:
            old = self._records[rank] if self._records else own._replace(calls=[])
            if rank == self.job.rank or self._saves_for_all:
                return old.joined(own)
            unstarted = call._replace(position=Position(), is_finished=False)
            calls = {x.number: x for x in (unstarted, *old.calls)}
            if (bookmark := (bookmarks or {}).get(rank)) and bookmark.number in calls:
                calls[bookmark.number] = bookmark
            return old.joined(own._replace(calls=[calls[x] for x in sorted(calls)], stop=None))

        return [joined(rank) for rank in range(self.job.size)]

    def save(self, state: Any, own: Record, bookmarks: Callable[[], Mapping[int, Any]]) -> None:
        """`bookmarks` gives those that go with the weights that have just been read."""
        if self.holds_run or not self.overwrites:  # Another job may have been given this path.
            saved = Saved.at(self.path, self.savers)
            if saved and saved.lineage and not self._precedes(saved, state):
                raise ValueError(
                    f"Another job has saved to {self.path} since this `fit` began. Its checkpoint "
                    f"{saved.whose(state)}, and was left alone. Save this exception's `.state` "
                    "elsewhere, and give each job a path of its own."
                )
        gathered = self.savers.together("save", self.records(own)[self.job.rank]._asdict)

        def notes() -> dict[str, Any]:
            if self._saves_for_all:
                return {"fit": list(gathered.values())}
            return {"fit": [x._asdict() for x in self.records(own, bookmarks())]}

        save_noted(self.path, state, notes)
        self.holds_run = True

    @property
    def _saves_for_all(self) -> bool:
        return self.savers.size == self.job.size

    @property
    def _calls(self) -> list[Call]:
        return self._records[self.job.rank].calls if self._records else []

    def _precedes(self, saved: Saved, state: Any) -> bool:
        """Workers that do not wait for each other have one set of weights, and their own steps."""
        return saved.precedes(state) if self._saves_for_all else saved.is_of_run(state)

    def _take_up(self, saved: Saved | None, state: Any) -> None:
        self.holds_run = saved is not None and self._precedes(saved, state)
        if saved and not (self.holds_run or self.overwrites):
            raise ValueError(
                f"The checkpoint at {self.path} {saved.whose(state)}, so `fit` would lose it. To "
                "go on from it, pass resume=True; to keep it, use another path; to replace it, "
                "pass overwrite=True."
            )
        try:
            self._records = self._records_in(saved.notes) if saved and self.holds_run else []
        except ValueError:  # Other workers could not resume those calls anyway.
            self._records = []
        self.follow_last(state)

    def _records_in(self, notes: Mapping[str, Any]) -> list[Record]:
        records = [Record.from_notes(fields) for fields in notes.get("fit", ())]
        return for_workers(records, self.job.size) if records else []

    def _resuming(self, number: int, is_on_disk: bool) -> Resumption:
        self.number, call = number, next(x for x in self._calls if x.number == number)
        # Workers that do not wait for each other may have gone on without this one.
        is_passed = call is not self._calls[-1] and (call.is_finished or self._saves_for_all)
        return Resumption(self._records[self.job.rank], call, is_passed, is_on_disk)

    def _cut_short(self, state: Any, number: int, batches: int) -> Resumption:
        """For a copy of an exception's state, which knows no more than how far it has come."""
        if any(call.number == number for call in self._calls):
            resumption = self._resuming(number, is_on_disk=False)
            if (known := resumption.call.position).batches == batches:
                return resumption
            call = resumption.call._replace(position=Position(batches, first=known.first))
            return resumption._replace(call=call)
        self.number = max([number, *(call.number + 1 for call in self._calls)])
        call = Call(Position(batches), max(int(state.step) - batches, 0), [], self.number, False)
        return Resumption(Record([call], True, None, {}, ["loss", "skipped"]), call, False, False)

    def _restored(self, state: Any) -> Any:
        def see(_: Any) -> None:
            if not self._records:
                raise ValueError(
                    f"The checkpoint at {self.path} does not say how many batches its run had had, "
                    "since `jaxkv.save` or an earlier release wrote it. Get its state with "
                    "`jaxkv.restore`, and `fit` that on the remaining batches."
                )
            _free_tables(state)

        try:
            has_checkpoint(self.path)  # It tells of an index that is lost.
            return restore_noted(self.path, state, see)
        except ValueError as error:
            error.add_note(
                "`fit` restores into the state that it is given. For a new run, use a new path."
            )
            raise

    def _announce(self) -> None:
        if self.job.rank == 0:
            count, batches = len(self._calls), self._calls[-1].position.batches
            call = f" of `fit` number {count}" * (count > 1)
            _log.warning("Resuming from %s, after batch %d%s.", self.path, batches, call)


def _free_tables(state: Any) -> None:
    """Consumes a large state before its successor is read, since both may not fit."""
    opened = state.opened()
    leaves = jax.tree.leaves((opened.stored_params, opened.stored_opt_state))
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if opened.kvstore is None and sum(array.nbytes for array in arrays) > _FREED_BYTES:
        for array in *arrays, state.step:
            array.delete()
