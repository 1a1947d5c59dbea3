"""The training loop."""

import collections
import contextlib
import inspect
import itertools
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxkv.checkpoint import checked_path, save
from jaxkv.common import check_count, warn
from jaxkv.distributed import replicated
from jaxkv.tables import ExternalTable, Table

from ._batches import place_batch
from ._state import TrainState
from ._wasted_steps import WastedSteps
from ._workers import Workers

_STEPS_IN_FLIGHT = 32  # Far enough ahead to keep a device busy, and near enough to bound memory.


def fit(
    step: Callable[[Any, Any], tuple[Any, dict[str, Any]]],
    table_of: Callable[[TrainState], Table],
    workers: Workers,
    state: TrainState,
    batches: Iterable[Any],
    steps: int | None,
    progress: bool,
    evaluate: Callable[[Any], Any] | None,
    evaluate_every: int | None,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_every: int | None,
) -> tuple[Any, dict[str, Any]]:
    """See `Trainer.fit`."""
    _check_task("evaluate", evaluate, evaluate_every, callable(evaluate), "a function of the state")
    is_path = isinstance(checkpoint, str | os.PathLike)
    _check_task("checkpoint", checkpoint, checkpoint_every, is_path, "a path")
    if checkpoint is not None:
        checked_path(checkpoint)
    if isinstance(batches, Mapping) or hasattr(batches, "columns") or inspect.isroutine(batches):
        raise TypeError(
            f"fit takes an iterable of batches, but got one {type(batches).__name__}. Pass a list "
            "of batches or a generator, or call `step` with a single batch."
        )
    total = len(batches) if isinstance(batches, Sized) else None
    if steps is not None:
        check_count("steps", steps, least=0)
        total = steps if total is None else min(steps, total)
    wasted = WastedSteps(state, lambda state: table_of(state).unapplied())
    history, done = _History(wasted.see), 0

    saved_at = evaluated_at = None
    is_used_up = False

    def run_due_tasks(at_end: bool) -> None:
        nonlocal saved_at, evaluated_at

        def is_due(every: int | None, last: int | None) -> bool:
            return last != done and (at_end or (every is not None and done % every == 0))

        is_time_to_save = is_due(checkpoint_every, saved_at)
        if checkpoint is not None and is_time_to_save and (at_end or workers.saves_at_intervals()):
            save(checkpoint, state)
            saved_at = done
        if evaluate is not None and is_due(evaluate_every, evaluated_at):
            history.add_evaluation(done, evaluate(state))
            evaluated_at = done

    shows_progress = progress and workers.group.leads()
    fed: Iterator[Any] = itertools.islice(batches, steps)
    if isinstance(table := table_of(state), ExternalTable):
        # On the device a batch is a copy, and `step` leaves it the object that the table knows.
        placed = (place_batch(state.with_keys(batch), workers.mesh) for batch in fed)
        fed = table.feed(_kept(batch, workers.mesh) for batch in placed)
    del table  # It would keep the first state's arrays alive.
    workers.begin_fit()
    try:
        with (
            _Interrupts(workers.defers_interrupt) as interrupts,
            _progress_bar(total, shows_progress) as bar,
        ):
            with contextlib.suppress(KeyboardInterrupt):
                for batch in fed:
                    # Between the old state's donation and this assignment there is no valid state.
                    with interrupts.held_back():
                        state, metrics = step(state, batch)
                        done += 1
                        history.add(metrics)
                    wasted.look_at(state, done)
                    if bar.update():
                        _show_loss(bar, history)
                    run_due_tasks(at_end=False)
                is_used_up = done == 0 and steps != 0 and isinstance(batches, Iterator)
                run_due_tasks(at_end=True)
            interrupts.ignore()  # The last steps may take a while, and are all that is left.
            arrays = history.as_arrays()
            _show_loss(bar, history)
            wasted.conclude(state)
            if is_used_up:
                warn("`fit` took no step: the iterator gave no batches. Make one for each epoch.")
            return state, arrays
    except BaseException as error:
        if state.is_consumed:  # A collective failed half way.
            raise
        vars(error)["state"] = state
        error.add_note(f"The state after {done} steps of this `fit` is this exception's `.state`.")
        raise


def _kept(batch: Any, mesh: Any) -> Any:
    return jax.device_put(batch, replicated(mesh)) if mesh.size == 1 else batch


class _History:
    """Metrics, which leave the device only once their step is long done."""

    def __init__(self, see: Callable[..., None]) -> None:
        self._see = see
        self._finished: list[dict[str, Any]] = []
        self._in_flight: collections.deque[dict[str, Any]] = collections.deque()
        self._evaluations: list[dict[str, Any]] = []
        self.num_skipped = 0

    def add(self, metrics: dict[str, Any]) -> None:
        self._in_flight.append(metrics)
        if len(self._in_flight) > _STEPS_IN_FLIGHT:
            self._finish_oldest(is_last=False)

    def _finish_oldest(self, is_last: bool) -> None:
        self._finished.append(jax.tree.map(np.array, self._in_flight.popleft()))
        self.num_skipped += int(self._finished[-1]["skipped"])
        self._see(self._finished[-1], is_last)

    def latest_loss(self) -> float | None:
        """The loss of the last step that is done. This does not wait."""
        losses = (metrics["loss"] for metrics in reversed(self._in_flight))
        if (ready := next((loss for loss in losses if loss.is_ready()), None)) is not None:
            return float(ready)
        return float(self._finished[-1]["loss"]) if self._finished else None

    def add_evaluation(self, step: int, result: Any) -> None:
        named = result if isinstance(result, Mapping) else {"value": result}
        self._evaluations.append(jax.tree.map(np.array, {"step": step, **named}))

    def as_arrays(self) -> dict[str, Any]:
        while self._in_flight:
            self._finish_oldest(is_last=True)
        steps = self._finished
        empty = {"loss": np.zeros(0, np.float32), "skipped": np.zeros(0, bool)}
        history = jax.tree.map(_stack, *steps) if steps else empty
        if self._evaluations:
            history["evaluation"] = jax.tree.map(_stack, *self._evaluations)
        return history


class _Interrupts:
    """Lets Ctrl-C through at any time but inside `held_back` and after `ignore`."""

    def __init__(self, is_deferred: Callable[[], bool]) -> None:
        self._is_deferred, self._holding = is_deferred, False
        self._held: tuple[Any, ...] = ()
        self._usual: Any = None

    def __enter__(self) -> "_Interrupts":
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and callable(signal.getsignal(signal.SIGINT)):
            self._usual = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: Any) -> None:
        if self._usual:
            signal.signal(signal.SIGINT, self._usual)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        held, self._held = self._held, ()
        if held:
            self._usual(*held)

    def ignore(self) -> None:
        self._holding = True

    def _handle(self, *arguments: Any) -> None:
        if self._is_deferred():
            return
        if self._holding:
            self._held = arguments
        else:
            self._usual(*arguments)


def _stack(*values: Any) -> Any:
    arrays = [np.asarray(value) for value in values]
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays


def _progress_bar(total: int | None, shown: bool) -> Any:
    with warnings.catch_warnings():  # A notebook without widgets gets a text bar, which is fine.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    return tqdm(total=total, unit="step", disable=not shown)


def _show_loss(bar: Any, history: _History) -> None:
    if not bar.disable and (loss := history.latest_loss()) is not None:
        skipped = {"skipped": history.num_skipped} if history.num_skipped else {}
        bar.set_postfix(loss=f"{loss:.4g}", **skipped, refresh=False)


def _check_task(name: str, task: Any, every: int | None, is_valid: bool, expected: str) -> None:
    if task is not None and not is_valid:
        raise TypeError(f"{name} must be {expected}, but got {task!r}.")
    if every is not None:
        check_count(f"{name}_every", every, least=1)
        if task is None:
            raise ValueError(f"{name}_every was given without {name}. Pass both.")
