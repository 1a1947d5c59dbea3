"""The loop itself."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from jaxkv.checkpoint import checked_path, leaves_to_save
from jaxkv.distributed import ProcessGroup
from jaxkv.tables import ExternalTable, Table
from jaxkv.train.runs import Lineage

from ._callbacks import Callbacks, Context
from ._checkpoints import Checkpoints, Resumption, Unfinished
from ._feed import Feed
from ._history import History, progress_bar
from ._options import Options
from ._records import Call, Position, Record
from ._replay import pass_over
from ._requests import Requests
from ._signals import Interrupt, Termination
from ._wasted_steps import WastedSteps

_STEPS_IN_FLIGHT = 32  # Far enough ahead to keep a device busy, and near enough to bound memory.
# A callback's request takes effect so many steps later, whatever the timing and the placement.
_STEPS_TO_STOP = 4


@dataclasses.dataclass(frozen=True)
class Run:
    """What the loop needs of a trainer.

    Attributes:
        reader: For a state, the function that makes a batch ready for `step`.
    """

    reader: Callable[[Any], Callable[[Any], Any]]
    step: Callable[[Any, Any], tuple[Any, dict[str, Any]]]
    table: Callable[[Any], Table]
    group: ProcessGroup
    requests: Requests


def fit(run: Run, state: Any, batches: Iterable[Any], options: Options) -> tuple[Any, Any]:
    """See `Trainer.fit`."""
    if isinstance(batches, Mapping) or hasattr(batches, "columns") or inspect.isroutine(batches):
        raise TypeError(
            f"fit takes an iterable of batches, but got one {type(batches).__name__}. Pass a list "
            "of batches or a generator, or call `step` with a single batch."
        )
    loop = _Loop(run, state, batches, options)
    try:
        loop.run()
        return loop.state, loop.history.as_arrays()
    except BaseException as error:
        if not loop.state.is_lost:
            vars(error)["state"] = loop.state
            with contextlib.suppress(ValueError):  # Its entries may differ from step to step.
                vars(error)["history"] = loop.history.as_arrays()
            error.add_note(
                f"The state at step {loop.state.step} is this exception's `.state`. "
                "`trainer.recover` gives it too, from the state that `fit` was given."
            )
        raise


class _Loop:
    """It is also the `Stream` of an external table.

    Attributes:
        batch: The one whose step is running, or None.
    """

    def __init__(self, run: Run, state: Any, batches: Iterable[Any], options: Options) -> None:
        self._run, self.state, self._options, self._requests = run, state, options, run.requests
        self._batches, self.batch, self._is_stepping = batches, None, False
        path = None if options.checkpoint is None else checked_path(options.checkpoint)
        context = Context(options.evaluate is not None, path, options.overwrite, self._record_run)
        self._callbacks = Callbacks(options.callbacks, context)
        groups = run.group, run.requests.group
        self._checkpoints = Checkpoints(path, options.overwrite, *groups) if path else None
        limits = [len(batches) if isinstance(batches, Sized) else None, options.steps]
        self._total = min((x for x in limits if x is not None), default=None)
        lag = _STEPS_TO_STOP - 1 if self._callbacks else _STEPS_IN_FLIGHT
        self.history, self._seen = History(self._see, lag), 0
        # The positions at which each was last done. Callbacks may have been told before a resume.
        self._evaluated_at = self._told_at = -1
        self._saved_as = (
            -1,
            False,
            False,
        )  # The position, and whether it was evaluated and the last.
        self._first_step, self._evaluations = int(state.step), list[Any]()
        self._is_finished, self._reads_ahead = False, True
        # The callbacks' states before the evaluation that they are being told of.
        self._states_before: dict[str, Any] | None = None

    @property
    def done(self) -> int:
        return self._feed.position.batches

    def run(self) -> None:
        was_finished = self._start()
        awaits_batch = lambda: self._feed.is_waiting  # noqa: E731
        self._interrupt = Interrupt(self._requests, awaits_batch, self._is_whole)
        self._signals = [Termination(self._requests, awaits_batch)] * bool(self._checkpoints)
        self._signals.append(self._interrupt)  # type: ignore[arg-type]
        try:
            with contextlib.ExitStack() as handlers:
                for handler in self._signals:
                    handlers.enter_context(handler)
                try:
                    if not was_finished:
                        self._train()
                    self._hand_over(is_cut_short=False)
                except BaseException as error:
                    self._wind_up(error, was_finished)
                    raise
        finally:
            for handler in self._signals:
                if handler.is_pending:
                    handler.pass_on()

    def peek(self) -> Any:
        """The next batch, unless the call may end before its step."""
        following = self.done + 1
        is_signalled = any(handler.is_due for handler in self._signals)
        may_end = is_signalled or self._ends_at(following) or any(self._options.tasks_at(following))
        return self._feed.peek() if self._reads_ahead and not may_end else None

    def bookmark(self) -> Call | None:
        """Where this worker is once the running step has been pushed."""
        if not self._checkpoints:
            return None
        is_at_end = self._feed.is_at_end and not self._is_stepping
        position = Position(
            self.done + self._is_stepping, None, is_at_end, self._feed.position.first
        )
        return self._call(position)._replace(evaluations=[])

    def _start(self) -> bool:
        """Resumes if asked to. Returns whether an earlier run has finished this call."""
        requests, callbacks, checkpoints = self._requests, self._callbacks, self._checkpoints
        given, resumption, was_finished = self.state, None, False
        requests.own |= {"callbacks": True} if callbacks else {}
        if stopper := callbacks.tell("on_start", given):
            self._told_at, requests.own["stop"] = 0, [0, stopper]
        if checkpoints:
            callbacks.states()  # What cannot be saved must fail now.
            leaves_to_save(given)
            if self._options.resume:
                self.state, resumption = checkpoints.resumed(given)
            else:
                checkpoints.start_new(given)
        given.succession.pass_to(self.state)
        leads = self._run.group.rank == 0
        self._feed = Feed(self._batches, self._run.reader(self.state), bool(checkpoints), leads)
        if checkpoints and resumption:
            if pass_over(self._feed, resumption, checkpoints.path, self._run.group):
                was_finished = self._go_on_with(resumption)
            else:
                checkpoints.follow_last(self.state)
        callbacks.join(self.state)
        if stopper or self._options.resume:
            requests.share("the start of `fit`")
        if self.state is not given and not given.is_consumed:
            given.step.delete()
        return was_finished

    def _go_on_with(self, resumption: Resumption) -> bool:
        record, call, was_finished, is_on_disk, _ = resumption
        self._first_step, self._evaluations = call.first_step, call.evaluations
        self._callbacks.set_states(record.callbacks)
        for evaluation in self._evaluations if was_finished else ():
            self.history.add_evaluation(*evaluation)  # Its state is gone.
        self.history.names = record.metrics
        if call.number < record.calls[-1].number:
            return was_finished
        self._told_at = self.done if record.is_evaluated else -1
        if is_on_disk:
            self._saved_as = self.done, record.is_evaluated, call.is_finished
        if record.stop and self._callbacks.stays_stopped(record.stop[1]):
            self._requests.own["stop"] = record.stop
        return was_finished

    def _train(self) -> None:
        table, shown = self._run.table(self.state), self._options.progress
        self._seen = self.done
        self._wasted = WastedSteps(self.state, lambda state: self._run.table(state).unapplied())
        fed = table.fed_by(self) if isinstance(table, ExternalTable) else contextlib.nullcontext()
        with progress_bar(self.done, self._total, shown and self._run.group.leads()) as bar:
            del table
            with fed:
                self._take_steps(bar)
                self._is_finished = True
            self._run_tasks(
                self._options.checkpoint is not None, self._options.evaluate is not None
            )
            self.history.fetch(everything=True, is_last=True)
            self.history.show_loss(bar)
        self._wasted.conclude(self.state)
        self._requests.share("the end of `fit`")
        self._answer_signals()

    def _take_steps(self, bar: Any) -> None:
        start = self.done  # The evaluation that was due there may have been cut short.
        while True:
            self._answer_signals()
            # At the last batch, the tasks are left to the end, so that they are done once.
            if self.done != self._total and any(tasks := self._options.tasks_at(self.done)):
                self._run_tasks(
                    tasks[0] and start < self.done, tasks[1] and self._told_at < self.done
                )
                self._answer_signals()
            if self._ends_at(self.done) or self._is_empty():
                return
            self._step()
            try:
                self.history.fetch()
            except Exception:
                self._reads_ahead = False
                if self._feed.has_batch:  # It was read ahead, and the source may not give it again.
                    self._step()
                raise
            self._wasted.look_at(self.state, self.done)
            if bar.update():
                self.history.show_loss(bar)

    def _is_empty(self) -> bool:
        is_empty = self._feed.is_empty()
        if is_empty and not self.done and isinstance(self._batches, Iterator):
            raise ValueError(
                "`fit` took no step, since the iterator gave no batches. A generator serves once, "
                "so make one for each epoch. If there may be no batches, pass a list."
            )
        return is_empty

    def _step(self) -> None:
        self.batch, self._before, self._is_stepping = self._feed.take(), self.state, True
        try:
            self.state, metrics = self._run.step(self.state, self.batch)
            self._feed.advance()
            self.history.add(metrics)
        finally:
            self.batch, self._is_stepping = None, False

    def _is_whole(self) -> bool:
        """Whether an exception may end the loop now."""
        return not self._is_stepping or self._feed.is_waiting or self._before.is_untouched

    def _ends_at(self, done: int) -> bool:
        stop, steps = self._requests.agreed("stop"), self._options.steps
        return (stop is not None and stop[0] <= done) or (steps is not None and steps <= done)

    def _run_tasks(self, saves: bool, evaluates: bool) -> None:
        done, has_callbacks = self.done, self._requests.agreed("callbacks")
        saves = saves and (
            self._is_finished or self._requests.group.size > 1 or self._run.group.leads()
        )
        # Unless the checkpoint must know of the evaluation, a failed one need not cost it.
        if saves and not (has_callbacks or self._options.resume):
            self._save()
            saves = False
        self.history.fetch(everything=bool(self._callbacks), is_last=self._is_finished)
        if evaluates and self._evaluated_at != done:
            self._evaluate()
        if has_callbacks:
            if stop := self._requests.own.get("stop"):
                self._requests.own["stop"] = [min(stop[0], done), stop[1]]
            self._requests.share(f"the callbacks after step {done}")
        if saves:
            self._is_finished |= self._ends_at(done)
            self._save()

    def _evaluate(self) -> None:
        assert self._options.evaluate is not None
        try:
            self._interrupt.is_evaluating = True
            result = self._options.evaluate(self.state)
        finally:
            self._interrupt.is_evaluating = False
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

    def _answer_signals(self) -> None:
        for handler in self._signals:
            if handler.is_due and not self._feed.has_batch:
                self._save()
                handler.pass_on()

    def _save(self) -> None:
        if not self._checkpoints:
            return
        self.history.fetch(everything=bool(self._callbacks))
        progress = self.done, self._told_at == self.done, self._is_finished
        if progress <= self._saved_as:
            return
        if progress[:2] != self._saved_as[:2]:
            self._callbacks.tell("on_checkpoint", self._first_step + self.done)
        table = self._run.table(self.state)
        self._checkpoints.save(self.state, self._record(), table.saved_bookmarks)
        self._saved_as = progress

    def _record_run(self) -> None:
        """Without that, a rerun after a kill would be another run, and be refused its `best`."""
        if self._checkpoints and not self._checkpoints.holds_run:
            self._save()

    def _record(self) -> Record:
        return Record(
            calls=[self._call(self._feed.saved())],
            is_evaluated=self._told_at == self.done,
            stop=self._requests.own.get("stop"),
            callbacks=self._states_before or self._callbacks.states(),
            metrics=self.history.names,
        )

    def _call(self, position: Position) -> Call:
        assert self._checkpoints is not None
        number = self._checkpoints.number
        return Call(position, self._first_step, self._evaluations, number, self._is_finished)

    def _wind_up(self, error: BaseException, was_finished: bool) -> None:
        """After an exception, tells the callbacks of the last steps, and keeps the position."""
        if self.state.is_lost or was_finished:
            return
        try:
            if not self._interrupt.is_insisted:
                with contextlib.suppress(Exception):  # The first error is the one to see.
                    self.history.fetch(everything=True, is_last=True)
                # A signal may have ended the processes that make the batches too.
                is_signalled = any(handler.is_due for handler in self._signals)
                is_alone = self._requests.group.size == 1
                if is_alone and (is_signalled or isinstance(error, KeyboardInterrupt)):
                    self._save()
        finally:
            self._hand_over(is_cut_short=True)
        if isinstance(error, KeyboardInterrupt):
            self._requests.forget(self._interrupt.request)

    def _hand_over(self, is_cut_short: bool) -> None:
        """Puts in the state which call is the next for it."""
        state, checkpoints = self.state, self._checkpoints
        own = following = Lineage.of(state.run)
        if own.batches is not None:
            following = own._replace(call=0, batches=None)
        if checkpoints and is_cut_short:
            following = own._replace(call=checkpoints.number, batches=self.done)
        elif checkpoints and (self._options.resume or following.call):
            following = own._replace(call=checkpoints.number + 1, batches=None)
        if following != own:
            self.state = state.replace(run=following.array(state.step))
            state.succession.pass_to(self.state)
        state.succession.unfinished = None
        if checkpoints and is_cut_short:
            records = checkpoints.records(self._record())
            state.succession.unfinished = Unfinished(checkpoints.path, records)

    def _see(self, metrics: dict[str, Any], is_last: bool) -> None:
        self._seen += 1
        if self._callbacks:
            stopper = self._callbacks.tell("on_step", self._first_step + self._seen, dict(metrics))
            self._request_stop(self._seen + _STEPS_TO_STOP, stopper)
        self._wasted.see(metrics, self._seen, is_last)

    def _request_stop(self, step: int, stopper: str | None) -> None:
        if stopper is not None:
            own = self._requests.own
            own["stop"] = min([step, stopper], own.get("stop", [step, stopper]))


def _is_number(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biufV"
