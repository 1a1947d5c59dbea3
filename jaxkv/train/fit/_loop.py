"""The loop itself."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from jaxkv.checkpoint import checked_path
from jaxkv.common import check_count, warn
from jaxkv.distributed import ProcessGroup
from jaxkv.optim.state import Unapplied

from ._callbacks import Callbacks
from ._checkpoints import Call, Checkpoints, Record
from ._feed import Feed
from ._history import History, progress_bar
from ._requests import Requests
from ._signals import Interrupts, Termination
from ._wasted_steps import WastedSteps

_STEPS_IN_FLIGHT = 32  # Far enough ahead to keep a device busy, and near enough to bound memory.
# A callback's request takes effect so many steps later, whatever the timing and the placement.
_STEPS_TO_STOP = 4


@dataclasses.dataclass(frozen=True)
class Run:
    """What the loop needs of a trainer.

    Attributes:
        prefetched: Takes a state and the batches, which it may read one ahead.
    """

    step: Callable[[Any, Any], tuple[Any, dict[str, Any]]]
    unapplied: Callable[[Any], Unapplied]
    prefetched: Callable[[Any, Iterator[Any]], Iterator[Any]]
    group: ProcessGroup
    requests: Requests


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `Trainer.fit`."""

    steps: int | None
    progress: bool
    evaluate: Callable[[Any], Any] | None
    evaluate_every: int | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None
    resume: bool
    callbacks: Any

    def __post_init__(self) -> None:
        evaluate, path = self.evaluate, self.checkpoint
        _check_task(
            "evaluate", evaluate, self.evaluate_every, callable(evaluate), "a function of the state"
        )
        _check_task(
            "checkpoint", path, self.checkpoint_every, isinstance(path, str | os.PathLike), "a path"
        )
        if self.steps is not None:
            check_count("steps", self.steps, least=0)
        if not isinstance(self.resume, bool | np.bool_) or (self.resume and path is None):
            raise ValueError("To resume, pass resume=True and the path as `checkpoint`.")


def fit(run: Run, state: Any, batches: Iterable[Any], options: Options) -> tuple[Any, Any]:
    """See `Trainer.fit`."""
    if isinstance(batches, Mapping) or hasattr(batches, "columns") or inspect.isroutine(batches):
        raise TypeError(
            f"fit takes an iterable of batches, but got one {type(batches).__name__}. Pass a list "
            "of batches or a generator, or call `step` with a single batch."
        )
    loop = _Loop(run, state, batches, options)
    try:
        return loop.run()
    except BaseException as error:
        if not loop.state.is_consumed:  # Otherwise a collective failed half way.
            vars(error)["state"] = loop.state
            error.add_note(
                f"The state after {loop.done} steps of this `fit` is this exception's `.state`."
            )
        raise


class _Loop:
    def __init__(self, run: Run, state: Any, batches: Iterable[Any], options: Options) -> None:
        self._run, self.state, self._options, self._requests = run, state, options, run.requests
        path = None if options.checkpoint is None else checked_path(options.checkpoint)
        self._callbacks = Callbacks(options.callbacks, options.evaluate is not None, path)
        self._checkpoints = (
            None
            if path is None
            else Checkpoints(path, options.resume, run.group, run.requests.group)
        )
        self._feed, self._is_iterator = (
            Feed(batches, path is not None),
            isinstance(batches, Iterator),
        )
        limits = [len(batches) if isinstance(batches, Sized) else None, options.steps]
        self._total = min((x for x in limits if x is not None), default=None)
        lag = _STEPS_TO_STOP - 1 if self._callbacks else _STEPS_IN_FLIGHT
        self._history, self._seen = History(self._see, lag), 0
        # The positions at which each was last done. Callbacks may have been told before a resume.
        self._saved_at = self._evaluated_at = self._told_at = -1
        self._first_step, self._evaluations = int(state.step), list[Any]()

    @property
    def done(self) -> int:
        return self._feed.position.batches

    def run(self) -> tuple[Any, dict[str, Any]]:
        was_finished = self._start()
        self._seen, self._wasted = self.done, WastedSteps(self.state, self._run.unapplied)
        shown = self._options.progress and self._run.group.leads()
        termination = Termination(self._requests)
        with (
            termination if self._checkpoints else contextlib.nullcontext(),
            Interrupts(self._requests) as interrupts,
            progress_bar(self.done, self._total, shown) as bar,
        ):
            is_whole, start = False, self.done
            with contextlib.suppress(KeyboardInterrupt), self._noting_failure():
                if not was_finished:
                    self._take_steps(interrupts, termination, bar)
                    self._run_tasks(at_end=True)
                is_whole = True
            interrupts.ignore()  # The last steps may take a while, and are all that is left.
            arrays = self._history.as_arrays()
            self._history.show_loss(bar)
            self._wasted.conclude(self.state)
            if self._checkpoints and self._checkpoints.resumes:
                self._checkpoints.end(self.state, self._record(), is_whole, self.done > start)
            is_empty = not self.done and self._options.steps != 0 and not self._is_stopped()
            if is_whole and is_empty and self._is_iterator and not was_finished:
                warn("`fit` took no step: the iterator gave no batches. Make one for each epoch.")
            return self.state, arrays

    def _start(self) -> bool:
        """Resumes if asked to. Returns whether an earlier run has finished this call."""
        requests, callbacks, checkpoints = self._requests, self._callbacks, self._checkpoints
        requests.forget()
        requests.own |= {"callbacks": True} if callbacks else {}
        if stopper := callbacks.tell("on_start", self.state):
            self._told_at, requests.own["stop"] = 0, [0, stopper]
            requests.share("the start of `fit`")
        if not checkpoints:
            return False
        callbacks.states()  # One that cannot be saved must fail now.
        if not checkpoints.resumes:
            first = filter(None, [self._options.checkpoint_every, self._total])
            checkpoints.look_for_later(self.state, min(first, default=None))
            return False
        self.state, record = checkpoints.resumed(self.state)
        number = len(checkpoints.earlier)
        was_finished = record is not None and number < len(record.calls) - 1
        if record is not None:
            position, self._first_step, self._evaluations = record.calls[number]
            callbacks.set_states(record.callbacks)
            (self._feed.finish_at if was_finished else self._feed.seek)(position)
            for evaluation in self._evaluations if was_finished else ():
                self._history.add_evaluation(*evaluation)  # Its state is gone.
            self._history.names = record.metrics
            self._saved_at = self.done if checkpoints.is_on_disk else -1
            self._told_at = self.done if record.is_evaluated else -1
            if record.stop and callbacks.stays_stopped(record.stop[1]):
                requests.own["stop"] = record.stop
        requests.share("resume")
        return was_finished

    def _take_steps(self, interrupts: Interrupts, termination: Termination, bar: Any) -> None:
        steps = self._options.steps
        count = 0 if self._is_stopped() else steps and max(steps - self.done, 0)
        for batch in self._run.prefetched(self.state, self._feed.take(count, termination)):
            # Between the old state's donation and this assignment there is no valid state.
            with interrupts.held_back():
                self.state, metrics = self._run.step(self.state, batch)
                self._feed.advance()
                self._history.add(metrics)
            self._history.fetch()
            self._wasted.look_at(self.state, self.done)
            if bar.update():
                self._history.show_loss(bar)
            self._run_tasks(at_end=False)
            if self._checkpoints and self._requests.agreed("terminate"):
                self._save()
                termination.pass_on()
            if self._is_stopped():
                break

    def _run_tasks(self, at_end: bool) -> None:
        options, done, has_callbacks = self._options, self.done, self._requests.agreed("callbacks")
        saves, evaluates = (
            task is not None and (at_end or (every is not None and done % every == 0))
            for task, every in [
                (options.checkpoint, options.checkpoint_every),
                (options.evaluate, options.evaluate_every),
            ]
        )
        if not (saves or evaluates):
            return
        saves = saves and (at_end or self._requests.group.size > 1 or self._run.group.leads())
        # Unless the checkpoint must know of the evaluation, a failed one need not cost it.
        if saves and not (has_callbacks or options.resume):
            self._save()
        self._history.fetch(everything=bool(self._callbacks), is_last=at_end)
        if evaluates and self._evaluated_at != done:
            self._evaluate()
        if has_callbacks:
            if stop := self._requests.own.get("stop"):
                self._requests.own["stop"] = [min(stop[0], done), stop[1]]
            self._requests.share(f"the callbacks after step {done}")
        if saves:
            self._save()

    def _evaluate(self) -> None:
        assert self._options.evaluate is not None
        results = self._history.add_evaluation(self.done, self._options.evaluate(self.state))
        self._evaluated_at = self.done
        own = {str(name): x.item() for name, x in results.items() if _is_number(x)}
        self._evaluations = [x for x in self._evaluations if x[0] != self.done] + [[self.done, own]]
        if self._requests.group.size > 1 and self._requests.agreed("callbacks"):
            # All must decide alike, and a best state is saved together.
            first = self._requests.group.together("an evaluation", lambda: own)[0]
            results |= {name: np.array(value) for name, value in first.items()}
        if self._told_at != self.done:
            stopper = self._callbacks.tell(
                "on_evaluation", self._first_step + self.done, results, self.state
            )
            self._told_at = self.done
            self._request_stop(self.done, stopper)

    def _save(self) -> None:
        if self._checkpoints and self._saved_at != self.done:
            self._history.fetch(everything=bool(self._callbacks))
            self._callbacks.tell("on_checkpoint", self._first_step + self.done)
            self._checkpoints.save(self.state, self._record())
            self._saved_at = self.done

    def _record(self) -> Record:
        assert self._checkpoints is not None
        call = Call(self._feed.saved(), self._first_step, self._evaluations)
        return Record(
            calls=[*self._checkpoints.earlier, call],
            is_evaluated=self._told_at == self.done,
            stop=self._requests.own.get("stop"),
            callbacks=self._callbacks.states(),
            metrics=self._history.names,
        )

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._checkpoints and not self.state.is_consumed:
                # SIGTERM may have ended the processes that make the batches too.
                if self._requests.group.size == 1 and self._requests.agreed("terminate"):
                    self._save()
                if self._checkpoints.resumes:
                    self._checkpoints.end(self.state, self._record(), False, True)
            raise

    def _see(self, metrics: dict[str, Any], is_last: bool) -> None:
        self._seen += 1
        self._wasted.see(metrics, self._seen, is_last)
        if self._callbacks:
            stopper = self._callbacks.tell("on_step", self._first_step + self._seen, dict(metrics))
            self._request_stop(self._seen + _STEPS_TO_STOP, stopper)

    def _request_stop(self, step: int, stopper: str | None) -> None:
        if stopper is not None:
            own = self._requests.own
            own["stop"] = min([step, stopper], own.get("stop", [step, stopper]))

    def _is_stopped(self) -> bool:
        stop = self._requests.agreed("stop")
        return stop is not None and stop[0] <= self.done


def _is_number(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biufV"


def _check_task(name: str, task: Any, every: int | None, is_valid: bool, expected: str) -> None:
    if task is not None and not is_valid:
        raise TypeError(f"{name} must be {expected}, but got {task!r}.")
    if every is not None:
        check_count(f"{name}_every", every, least=1)
        if task is None:
            raise ValueError(f"{name}_every was given without {name}. Pass both.")
