"""Which checkpoint a `fit` may replace, and from which of its calls the `fit` goes on."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxkv.distributed import ProcessGroup
from jaxkv.io.checkpoint import restore_noted, save_noted
from jaxkv.io.storage import Location
from jaxkv.store import KVStoreBase
from jaxkv.train.state import Lineage, Place, TrainState

from ._ownership import Saved
from ._records import FitCall, FitRecord, Position, for_workers

_FREED_BYTES = 64 * 2**20
_log = logging.getLogger("jaxkv")


class Resumption(NamedTuple):
    """A call of `fit` that a checkpoint records, and that the present call may continue.

    Attributes:
        record: This worker's record, in which `call` may be followed by others.
        following: The number of the script's next call.
        is_passed: Whether the state is from a later call, so that this one takes no step.
        restores: Whether the checkpoint's state replaces the given one.
    """

    record: FitRecord
    call: FitCall
    number: int
    following: int
    is_passed: bool
    restores: bool


@dataclasses.dataclass
class Checkpoints:
    """The checkpoints of one call.

    Attributes:
        job: All workers.
        savers: The workers that save together.
        number: The number of this call among its script's calls with this path.
        is_opening: Whether it is its script's first with this path.
        holds_run: Whether the path has a checkpoint of this run.
    """

    path: Location
    overwrites: bool
    job: ProcessGroup
    savers: ProcessGroup
    number: int = 0
    is_opening: bool = True
    holds_run: bool = False
    _records: list[FitRecord] = dataclasses.field(default_factory=list)  # By rank.

    def start_new(self, state: TrainState) -> None:
        """Starts a call that resumes nothing. Refuses a path that holds another run."""
        saved = Saved.at(self.path, self.savers)
        self.holds_run = self._precedes(saved, state)
        self._refuse_to_lose(saved, state)
        with contextlib.suppress(ValueError):  # Other workers could not resume those calls anyway.
            self._records = self._records_in(saved.notes) if saved and self.holds_run else []

    def resumptions(self, state: TrainState) -> tuple[list[Resumption], bool]:
        """The recorded calls that this one may resume, and whether it may be a new call instead."""
        saved, own = Saved.at(self.path, self.job), Lineage.of(state.run)
        self.holds_run = is_ancestor = self._precedes(saved, state)
        self._records = self._records_in(saved.notes) if saved else []
        place, calls = own.place_at(self.path.address), self._calls
        if place and place.batches is not None and (is_ancestor or saved is None):
            return [self._cut_short(state, place)], False
        if is_ancestor and calls and place is None:
            return self._after_restore(), all(x.calls[-1].is_finished for x in self._records)
        if saved and not (is_ancestor or calls):
            self.restored(state)  # It says what the checkpoint lacks.
        if (number := place.call if place else 0) >= len(calls):
            self._refuse_to_lose(saved, state)
            self._records = self._records if is_ancestor else []
            return [], True
        starts = 0, calls[0].first_step
        if not own.places and self._saves_for_all and int(state.step) not in starts:
            raise ValueError(
                f"resume=True would replace this state, at step {state.step}, with the checkpoint "
                f"at {self.path}, whose script began at step {starts[1]}. To resume that, pass a "
                "state from `init`. To train this state, use another path, or overwrite=True "
                "without `resume`."
            )
        # Between the calls that it passes over, a script may have changed the state.
        return [self._resuming(number, not is_ancestor or number == len(calls) - 1)], False

    def as_reader(self, state: TrainState) -> TrainState:
        """`state` with the saved vocabularies, which may take other ids for padding."""
        if not state.vocabularies:
            return state
        with _noting_the_template():
            like = {"vocabularies": state.vocabularies}
            return state.replace(**restore_noted(self.path, like, lambda _: None, partial=True))

    def restored(self, state: TrainState) -> TrainState:
        def see(_: Any) -> None:
            if not self._records:
                raise ValueError(
                    f"The checkpoint at {self.path} does not say how many batches its run had had, "
                    "since `jaxkv.save` or an earlier release wrote it. Get its state with "
                    "`jaxkv.restore`, and `fit` that on the remaining batches."
                )
            _free_tables(state)

        with _noting_the_template():
            self.path.has_checkpoint()  # It tells of an index that is lost.
            restored = restore_noted(self.path, state, see)
        if self.job.rank == 0 and not self.holds_run:
            count, batches = len(self._calls), self._calls[-1].position.batches
            call = f" of `fit` number {count}" * (count > 1)
            _log.warning("Resuming from %s, after batch %d%s.", self.path, batches, call)
        self.holds_run = True
        return restored

    def follow_last(self, state: TrainState) -> None:
        """Makes this the call after those that are recorded."""
        self.number = len(calls := self._calls)
        self.is_opening = Lineage.of(state.run).place_at(self.path.address) is None
        if calls and not (
            self._saves_for_all or calls[-1].position.batches or calls[-1].is_finished
        ):
            self.number -= 1  # A quicker worker has begun it.

    def records(
        self, own: FitRecord, bookmarks: Mapping[int, Any] | None = None
    ) -> list[FitRecord]:
        """Every worker's record, given this worker's record of this call alone.

        Workers that do not save with this one are where the `bookmarks` of their last pushes say.
        """
        return [self._record_of(rank, own, bookmarks or {}) for rank in range(self.job.size)]

    def save(
        self, state: TrainState, own: FitRecord, bookmarks: Callable[[], Mapping[int, Any]]
    ) -> None:
        """Saves with the records. `bookmarks()` says where other workers were for these weights."""
        if self.holds_run or not self.overwrites:  # Another job may have been given this path.
            saved = Saved.at(self.path, self.savers)
            if saved and saved.lineage and not self._precedes(saved, state):
                raise ValueError(
                    f"Another job has saved to {self.path} since this `fit` began. Its checkpoint "
                    f"{saved.whose(state)}, and was left alone. Save this exception's `.state` "
                    "elsewhere, and give each job a path of its own."
                )
        gathered = self.savers.together("save", self._record_of(self.job.rank, own, {})._asdict)

        def notes() -> dict[str, Any]:
            if self._saves_for_all:
                return {"fit": list(gathered.values())}
            return {"fit": [x._asdict() for x in self.records(own, bookmarks())]}

        if not self._saves_for_all:
            self.path.order_saves()  # Otherwise the older weights could stay.
        save_noted(self.path, state, notes)
        self.holds_run = True

    @property
    def _saves_for_all(self) -> bool:
        return self.savers.size == self.job.size

    @property
    def _calls(self) -> list[FitCall]:
        return self._records[self.job.rank].calls if self._records else []

    def _precedes(self, saved: Saved | None, state: TrainState) -> bool:
        """Whether `state` is the saved state, or was trained on from it."""
        if saved is None or saved.lineage is None:
            return False
        # Workers that do not wait for each other have one set of weights, and their own steps.
        step = int(state.step) if self._saves_for_all else math.inf
        return Lineage.of(state.run).descends_from(saved.lineage, saved.step, step)

    def _refuse_to_lose(self, saved: Saved | None, state: TrainState) -> None:
        if saved and not (self.holds_run or self.overwrites):
            raise ValueError(
                f"The checkpoint at {self.path} {saved.whose(state)}, so `fit` would lose it. To "
                "go on from it, pass resume=True and a state from `init`; to keep it, use another "
                "path; to replace it, pass overwrite=True."
            )

    def _record_of(self, rank: int, own: FitRecord, bookmarks: Mapping[int, Any]) -> FitRecord:
        (call,), record = (
            own.calls,
            self._records[rank] if self._records else own._replace(calls=[]),
        )
        if self.number >= len(record.calls) - 1:
            record = own._replace(calls=record.calls)
        if rank == self.job.rank or self._saves_for_all:
            return record.with_call(self.number, call)
        if self.number == len(record.calls):
            unstarted = call._replace(position=Position(), is_finished=False)
            record = record.with_call(self.number, unstarted)
        if rank in bookmarks and bookmarks[rank][0] < len(record.calls):
            record = record.with_call(*bookmarks[rank])
        return record._replace(stop=None)

    def _records_in(self, notes: Mapping[str, Any]) -> list[FitRecord]:
        records = [FitRecord.from_notes(fields) for fields in notes.get("fit", ())]
        return for_workers(records, self.job.size) if records else []

    def _resuming(self, number: int, restores: bool = False) -> Resumption:
        call, is_last = self._calls[number], number == len(self._calls) - 1
        # Workers that do not wait for each other may have gone on without this one.
        is_passed = not is_last and (call.is_finished or self._saves_for_all)
        record = self._records[self.job.rank]
        return Resumption(record, call, number, number + 1, is_passed, restores)

    def _after_restore(self) -> list[Resumption]:
        """The calls that a restored state may resume: the last, or the first of its script."""
        last = len(self._calls) - 1
        opening = max((n for n, call in enumerate(self._calls) if call.is_opening), default=0)
        firsts = [[x.calls[n].position.first for x in self._records] for n in (opening, last)]
        if opening == last or not any(firsts[1]):
            return [self._resuming(opening)]
        if firsts[0] != firsts[1]:
            return [self._resuming(last), self._resuming(opening)]
        # Its calls look alike. This one finishes the last, and those that follow catch up with it.
        return [self._resuming(last, restores=True)._replace(following=opening + 1)]

    def _cut_short(self, state: TrainState, place: Place) -> Resumption:
        """Resumes the call that an exception ended.

        A copy of that call's state has no record of it, and knows only the number of batches.
        """
        self._records = state.succession.unfinished or self._records
        number, batches = min(place.call, len(self._calls)), place.batches or 0
        if number == len(self._calls):
            call = FitCall(
                Position(batches), max(int(state.step) - batches, 0), [], not number, False
            )
            record = FitRecord([*self._calls, call], True, None, {}, ["loss", "skipped"])
            return Resumption(record, call, number, number + 1, False, False)
        resumption = self._resuming(number)
        if (known := resumption.call.position).batches == batches:
            return resumption
        position = Position(batches, first=known.first)
        return resumption._replace(call=resumption.call._replace(position=position))


@contextlib.contextmanager
def _noting_the_template() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.add_note(
            "`fit` restores into the state that it is given. For a new run, use a new path."
        )
        raise


def _free_tables(state: TrainState) -> None:
    """Consumes a large state before its successor is read, since both may not fit."""
    arrays = [leaf for leaf in jax.tree.leaves(state.table) if isinstance(leaf, jax.Array)]
    has_custom_store = isinstance(state.reducer_state, KVStoreBase)
    if not has_custom_store and sum(array.nbytes for array in arrays) > _FREED_BYTES:
        for array in *arrays, state.step:
            array.delete()
