"""All that a call of `fit` does besides its steps: resuming, callbacks, evaluations and saves."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxkv.core import PyTree
from jaxkv.distributed import ProcessGroup
from jaxkv.io.checkpoint import checked_location, leaves_to_save
from jaxkv.train.state import Lineage, TrainState

from ._callbacks import Callbacks
from ._checkpoints import Checkpoints, Resumption
from ._early_stopping import EarlyStopping, FitContext
from ._feed import Feed
from ._history import MetricHistory
from ._options import FitOptions
from ._records import FitCall, FitRecord, Position
from ._replay import pass_over
from ._requests import Requests
from ._wasted_steps import WastedSteps

_STEPS_IN_FLIGHT = 32  # Far enough ahead to keep a device busy, and near enough to bound memory.
# A callback's request takes effect so many steps later, whatever the timing and the placement.
_STEPS_TO_STOP = 4


@dataclasses.dataclass(frozen=True)
class Stepper:
    """What `fit` needs of a trainer.

    Attributes:
        reader: For a state, the function that makes a batch ready for `step`.
    """

    reader: Callable[[TrainState], Callable[[PyTree], PyTree]]
    step: Callable[[TrainState, PyTree], tuple[TrainState, dict[str, PyTree]]]
    group: ProcessGroup
    requests: Requests


class Tasks:
    """The work of one `fit` between its steps. `start` sets `feed` and `wasted`.

    Attributes:
        state: The newest state.
        is_passed: Whether an earlier run of the script has gone past this call.
        is_finished: Whether this call has taken all its steps.
    """

    def __init__(self, stepper: Stepper, state: TrainState, options: FitOptions) -> None:
        self._stepper, self._requests = stepper, stepper.requests
        self.state, self._options = state, options
        path = None if options.checkpoint is None else checked_location(options.checkpoint)
        context = FitContext(
            options.evaluate is not None, path, options.overwrite, self._record_run
        )
        self._context, self._callbacks = context, Callbacks(options.callbacks)
        self._early_stoppers = [x for x in self._callbacks if isinstance(x, EarlyStopping)]
        for stopping in self._early_stoppers:
            stopping._check_fit(context)
        groups = stepper.group, stepper.requests.group
        self._checkpoints = Checkpoints(path, options.overwrite, *groups) if path else None
        lag = _STEPS_TO_STOP - 1 if self._callbacks else _STEPS_IN_FLIGHT
        self.history = MetricHistory(self._see, lag)
        self.is_passed = self.is_finished = self.is_evaluating = False
        self._following = 0  # The number of the script's next call.
        self._first_step, self._evaluations = int(state.step), list[Any]()
        # The positions at which each was last done. Callbacks may have been told before a resume.
        self._evaluated_at = self._told_at = -1
        # The position at the last save, whether it had been evaluated, and whether it was the end.
        self._saved_as = -1, False, False
        # The callbacks' states before the evaluation that they are being told of.
        self._states_before: dict[str, Any] | None = None

    @property
    def done(self) -> int:
        return self.feed.position.batches

    def start(self, batches: Iterable[PyTree]) -> None:
        """Resumes if asked to, and refuses a path at which this run would lose another."""
        requests, callbacks, checkpoints = self._requests, self._callbacks, self._checkpoints
        given, leads = self.state, self._stepper.group.rank == 0
        requests.own |= {"callbacks": True} if callbacks else {}
        if stopper := callbacks.tell("on_start", given):
            self._told_at, requests.own["stop"] = 0, [0, stopper]
        self.feed = Feed(batches, self._stepper.reader(given), bool(checkpoints), leads)
        own = Lineage.of(given.run).keeping(cut_short=False)
        if checkpoints:
            callbacks.states()  # What cannot be saved must fail now.
            leaves_to_save(given)
            self._find_call(checkpoints)
            if self._options.resume or own.place_at(checkpoints.path.address):
                own = own.placed(checkpoints.path.address, self._following - 1)
        for stopping in self._early_stoppers:
            stopping._join_fit(self._context, self.state)
        requests.share("the start of `fit`")
        self._seen = self._start = self.done
        self.wasted = WastedSteps(self.state)
        self._set_run(Lineage.of(self.state.run)._replace(places=own.places))
        if self.state.step is not given.step and not given.is_consumed:
            given.step.delete()

    def ends_at(self, done: int) -> bool:
        """Whether `steps` or a callback ends the call after so many batches."""
        stop, steps = self._requests.agreed("stop"), self._options.steps
        return (stop is not None and stop[0] <= done) or (steps is not None and steps <= done)

    def run_due(self) -> None:
        """Saves and evaluates if an interval ends here, or if a resumed call still owes that."""
        saves, evaluates = self._options.tasks_at(done := self.done)
        if saves or evaluates:
            self._run_tasks(saves and self._start < done, evaluates and self._told_at < done)

    def run_last(self) -> None:
        self._run_tasks(self._checkpoints is not None, self._options.evaluate is not None)
        self.history.fetch(everything=True, is_last=True)

    def save(self) -> None:
        """Saves the state, unless there is no checkpoint or it is up to date."""
        if not self._checkpoints:
            return
        self.history.fetch(everything=bool(self._callbacks))
        progress = self.done, self._told_at == self.done, self.is_finished
        if progress <= self._saved_as:
            return
        if progress[:2] != self._saved_as[:2]:
            self._callbacks.tell("on_checkpoint", self._first_step + self.done)
        self._checkpoints.save(self.state, self._record(), self.state.table.saved_bookmarks)
        self._saved_as = progress

    def bookmark(self, position: Position) -> tuple[int, FitCall] | None:
        """This call's number and record at a position, for another worker to save."""
        if not self._checkpoints:
            return None
        return self._checkpoints.number, self._call(position)._replace(evaluations=[])

    def hand_over(self, is_cut_short: bool) -> None:
        """Records in the state which call of the script comes next."""
        own, checkpoints = Lineage.of(self.state.run), self._checkpoints
        self.state.succession.unfinished = None
        if checkpoints and is_cut_short:
            self.state.succession.unfinished = checkpoints.records(self._record())
            self._set_run(own.placed(checkpoints.path.address, checkpoints.number, self.done))
        elif checkpoints and own.place_at(checkpoints.path.address):
            self._set_run(own.placed(checkpoints.path.address, self._following))

    def close(self) -> None:
        """Drops all references, since the callbacks would otherwise keep the last state alive."""
        for stopping in self._early_stoppers:
            stopping._leave_fit()
        vars(self).clear()

    def _find_call(self, checkpoints: Checkpoints) -> None:
        """Finds which recorded call this one is, and restores once its batches are proved right."""
        given, resumption = self.state, None
        if self._options.resume:
            resumptions, may_be_new = checkpoints.resumptions(given)
            if any(x.restores for x in resumptions):
                self.feed.read = self._stepper.reader(checkpoints.as_reader(given))
            job = self._stepper.group
            resumption = pass_over(self.feed, resumptions, may_be_new, checkpoints.path, job)
        else:
            checkpoints.start_new(given)
        if resumption is None:
            checkpoints.follow_last(given)
            self._following = checkpoints.number + 1
        else:
            self._go_on_with(resumption, checkpoints)
        given.succession.pass_to(self.state)
        self.feed.read = self._stepper.reader(self.state)

    def _set_run(self, lineage: Lineage) -> None:
        if lineage != Lineage.of(self.state.run):
            self.state = self.state.replace(run=lineage.array(self.state.step))
            self.state.succession.pass_to(self.state)

    def _go_on_with(self, resumption: Resumption, checkpoints: Checkpoints) -> None:
        record, call, checkpoints.number, self._following, self.is_passed, restores = resumption
        checkpoints.is_opening = call.is_opening
        self.state = checkpoints.restored(self.state) if restores else self.state
        self._first_step, self._evaluations = call.first_step, call.evaluations
        self._callbacks.set_states(record.callbacks)
        for evaluation in self._evaluations if self.is_passed else ():
            self.history.add_evaluation(*evaluation)  # Its state is gone.
        self.history.names = record.metrics
        if checkpoints.number < len(record.calls) - 1:
            return
        self._told_at = self.done if record.is_evaluated else -1
        if restores:
            self._saved_as = self.done, record.is_evaluated, call.is_finished
        if record.stop and self._callbacks.stays_stopped(record.stop[1]):
            self._requests.own["stop"] = record.stop

    def _run_tasks(self, saves: bool, evaluates: bool) -> None:
        done, requests = self.done, self._requests
        has_callbacks = requests.agreed("callbacks")
        saves = saves and (
            self.is_finished or requests.group.size > 1 or self._stepper.group.leads()
        )
        # Unless the checkpoint must know of the evaluation, a failed one need not cost it.
        if saves and not (has_callbacks or self._options.resume):
            self.save()
            saves = False
        self.history.fetch(everything=bool(self._callbacks), is_last=self.is_finished)
        try:
            if evaluates and self._evaluated_at != done:
                self._evaluate()
        except Exception:
            if saves and requests.group.size == 1:  # A resumed call evaluates again.
                self.save()
            raise
        if has_callbacks:
            if stop := requests.own.get("stop"):
                requests.own["stop"] = [min(stop[0], done), stop[1]]
            requests.share(f"the callbacks after step {done}")
        if saves:
            self.is_finished |= self.ends_at(done)
            self.save()

    def _evaluate(self) -> None:
        assert self._options.evaluate is not None
        try:
            self.is_evaluating = True
            result = self._options.evaluate(self.state)
        finally:
            self.is_evaluating = False
        results = self.history.add_evaluation(self.done, result)
        self._evaluated_at = self.done
        own = {str(name): x.item() for name, x in results.items() if _is_number(x)}
        self._evaluations = [x for x in self._evaluations if x[0] != self.done] + [[self.done, own]]
        if self._requests.group.size > 1 and self._requests.agreed("callbacks"):
            # All must decide alike, and a best state is saved together.
            first = self._requests.group.together("an evaluation", lambda: own)[0]
            results |= {name: np.array(value) for name, value in first.items()}
        if self._told_at != self.done:
            self._states_before = self._callbacks.states() if self._checkpoints else None
            stopper = self._callbacks.tell(
                "on_evaluation", self._first_step + self.done, results, self.state
            )
            self._told_at, self._states_before = self.done, None
            self._request_stop(self.done, stopper)

    def _record_run(self) -> None:
        """Saves once before a first best state, so that a rerun after a kill owns that state."""
        if self._checkpoints and not self._checkpoints.holds_run:
            self.save()

    def _record(self) -> FitRecord:
        return FitRecord(
            calls=[self._call(self.feed.saved())],
            is_evaluated=self._told_at == self.done,
            stop=self._requests.own.get("stop"),
            callbacks=self._states_before or self._callbacks.states(),
            metrics=self.history.names,
        )

    def _call(self, position: Position) -> FitCall:
        assert self._checkpoints is not None
        is_opening = self._checkpoints.is_opening
        return FitCall(position, self._first_step, self._evaluations, is_opening, self.is_finished)

    def _see(self, metrics: dict[str, PyTree], is_last: bool) -> None:
        self._seen += 1
        if self._callbacks:
            stopper = self._callbacks.tell("on_step", self._first_step + self._seen, dict(metrics))
            self._request_stop(self._seen + _STEPS_TO_STOP, stopper)
        self.wasted.see(metrics, self._seen, is_last)

    def _request_stop(self, step: int, stopper: str | None) -> None:
        if stopper is not None:
            own = self._requests.own
            own["stop"] = min([step, stopper], own.get("stop", [step, stopper]))


def _is_number(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biufV"
