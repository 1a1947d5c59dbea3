"""The loop itself: its steps, and the ways in which it ends."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from jaxkv.core import PyTree
from jaxkv.train.state import TrainState

from ._history import progress_bar
from ._options import FitOptions
from ._records import Position
from ._signals import DeferredSignal, Interrupt, Termination
from ._tasks import Stepper, Tasks


def fit(
    stepper: Stepper, state: TrainState, batches: Iterable[PyTree], options: FitOptions
) -> tuple[TrainState, dict[str, PyTree]]:
    """See `Trainer.fit`."""
    if isinstance(batches, Mapping) or hasattr(batches, "columns") or inspect.isroutine(batches):
        raise TypeError(
            f"fit takes an iterable of batches, but got one {type(batches).__name__}. Pass a list "
            "of batches or a generator, or call `step` with a single batch."
        )
    tasks = Tasks(stepper, state, options)
    try:
        tasks.start(batches)
        _Loop(stepper, tasks, batches, options).run()
        return tasks.state, tasks.history.as_arrays()
    except BaseException as error:
        if not tasks.state.is_lost:
            vars(error)["state"] = tasks.state
            with contextlib.suppress(ValueError):  # Its entries may differ from step to step.
                vars(error)["history"] = tasks.history.as_arrays()
            error.add_note(
                f"The state at step {tasks.state.step} is this exception's `.state`. "
                "`trainer.recover` gives it too, from the state that `fit` was given."
            )
        raise
    finally:
        tasks.close()


class _Loop:
    """The loop of one `fit`. It is a table's `BatchStream`, and the signal handlers' `Phase`."""

    def __init__(
        self, stepper: Stepper, tasks: Tasks, batches: Iterable[PyTree], options: FitOptions
    ) -> None:
        self._stepper, self._tasks, self._feed, self._options = stepper, tasks, tasks.feed, options
        limits = [len(batches) if isinstance(batches, Sized) else None, options.steps]
        self._total = min((x for x in limits if x is not None), default=None)
        self._is_iterator, self._reads_ahead = isinstance(batches, Iterator), True
        self.batch: Any = None
        self._stepping: Any = None  # The state that the running step was given.

    def run(self) -> None:
        self._interrupt = Interrupt(self._stepper.requests, self)
        self._signals: list[DeferredSignal] = [self._interrupt]
        if self._options.checkpoint is not None:
            self._signals.insert(0, Termination(self._stepper.requests, self))
        try:
            with contextlib.ExitStack() as handlers:
                for handler in self._signals:
                    handlers.enter_context(handler)
                try:
                    if not self._tasks.is_passed:
                        self._train()
                    self._tasks.hand_over(is_cut_short=False)
                except BaseException as error:
                    self._wind_up(error)
                    raise
        finally:
            signals, self._signals = self._signals, []
            del self._interrupt  # A cycle would keep the state alive.
            for handler in signals:
                if handler.is_pending:
                    handler.pass_on()

    def peek(self) -> PyTree:
        """The next batch, unless the call may end before its step."""
        following = self._tasks.done + 1
        may_end = self._tasks.ends_at(following) or any(self._options.tasks_at(following))
        may_read = self._reads_ahead and not (may_end or self._is_signalled)
        return self._feed.peek() if may_read else None

    def bookmark(self) -> Any:
        """Where this worker is once the running step has been pushed."""
        done, is_stepping = self._tasks.done, self._stepping is not None
        is_at_end, first = self._feed.is_at_end and not is_stepping, self._feed.position.first
        return self._tasks.bookmark(Position(done + is_stepping, None, is_at_end, first))

    @property
    def awaits_batch(self) -> bool:
        return self._feed.is_waiting

    @property
    def is_evaluating(self) -> bool:
        return self._tasks.is_evaluating

    @property
    def is_whole(self) -> bool:
        return self._stepping is None or self.awaits_batch or self._stepping.is_untouched

    @property
    def _is_signalled(self) -> bool:
        return any(handler.is_due for handler in self._signals)

    def _train(self) -> None:
        tasks, shown = self._tasks, self._options.progress and self._stepper.group.leads()
        with progress_bar(tasks.done, self._total, shown) as bar:
            with tasks.state.table.fed_by(self):
                self._take_steps(bar)
                tasks.is_finished = True
            self._stepper.requests.share("the end of its batches")
            tasks.run_last()
            tasks.history.show_loss(bar)
        tasks.wasted.conclude(tasks.state)
        self._stepper.requests.share("the end of `fit`")
        self._answer_signals()

    def _take_steps(self, bar: Any) -> None:
        tasks = self._tasks
        while True:
            self._answer_signals()
            if tasks.done != self._total:  # There they are left to the end, to be done once.
                tasks.run_due()
                self._answer_signals()
            if tasks.ends_at(tasks.done) or self._is_empty():
                return
            self._step()
            try:
                tasks.history.fetch()
            except Exception:
                self._reads_ahead = False
                if self._feed.has_batch:  # It was read ahead, and the source may not give it again.
                    self._step()
                raise
            tasks.wasted.look_at(tasks.state, tasks.done)
            if bar.update():
                tasks.history.show_loss(bar)

    def _is_empty(self) -> bool:
        is_empty = self._feed.is_empty()
        if is_empty and self._is_iterator and not self._tasks.done:
            raise ValueError(
                "`fit` took no step, since the iterator gave no batches. A generator serves once, "
                "so make one for each epoch. If there may be no batches, pass a list."
            )
        return is_empty

    def _step(self) -> None:
        tasks = self._tasks
        self.batch, self._stepping = self._feed.take(), tasks.state
        try:
            tasks.state, metrics = self._stepper.step(tasks.state, self.batch)
            self._feed.advance()
            tasks.history.add(metrics)
        except BaseException:
            tasks.state = tasks.state.newest()
            raise
        finally:
            self.batch = self._stepping = None

    def _answer_signals(self) -> None:
        for handler in self._signals if self._stepper.requests.are_any else ():
            if handler.is_due and not self._feed.has_batch:
                self._tasks.save()
                handler.pass_on()

    def _wind_up(self, error: BaseException) -> None:
        """After an exception, tells the callbacks of the last steps, and keeps the position."""
        tasks, is_interrupt = self._tasks, isinstance(error, KeyboardInterrupt)
        if tasks.state.is_lost or tasks.is_passed:
            return
        try:
            if not self._interrupt.is_insisted:
                with contextlib.suppress(Exception):  # The first error is the one to see.
                    tasks.history.fetch(everything=True, is_last=True)
                # A signal may have ended the processes that make the batches too.
                if self._stepper.requests.group.size == 1 and (is_interrupt or self._is_signalled):
                    tasks.save()
        finally:
            tasks.hand_over(is_cut_short=True)
        if is_interrupt:
            self._stepper.requests.forget(self._interrupt.request)
