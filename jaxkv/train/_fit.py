"""The training loop."""

import collections
import contextlib
import itertools
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxkv.optim._settings import check_count
from jaxkv.train._checkpoint import save

_STEPS_IN_FLIGHT = 32  # Far enough ahead to keep a device busy, and near enough to bound memory.


def fit(
    step: Callable[[Any, Any], tuple[Any, dict[str, Any]]],
    state: Any,
    batches: Iterable[Any],
    steps: int | None,
    progress: bool,
    evaluate: Callable[[Any], Any] | None,
    evaluate_every: int | None,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_every: int | None,
) -> tuple[Any, dict[str, Any]]:
    """See `Trainer.fit`."""
    _check_interval("evaluate", evaluate, evaluate_every)
    _check_interval("checkpoint", checkpoint, checkpoint_every)
    if isinstance(batches, Mapping) or hasattr(batches, "columns"):
        raise TypeError(
            f"fit takes an iterable of batches, but got one {type(batches).__name__}. "
            "Cut it into a list of batches, or call `step`."
        )
    total = len(batches) if isinstance(batches, Sized) else None
    if steps is not None:
        check_count("steps", steps, least=0)
        total = steps if total is None else min(steps, total)
    history, done = _History(), 0

    def run_due_tasks(at_end: bool) -> None:
        def is_due(every: int | None) -> bool:
            on_interval = every is not None and done > 0 and done % every == 0
            return on_interval != at_end

        if checkpoint is not None and is_due(checkpoint_every):
            save(checkpoint, state)
        if evaluate is not None and is_due(evaluate_every):
            history.add_evaluation(done, evaluate(state))

    try:
        with _progress_bar(total, progress) as bar, _Interrupts() as interrupts:
            for batch in itertools.islice(batches, steps):
                # Between the old state's donation and this assignment there is no valid state.
                with interrupts.held_back():
                    state, metrics = step(state, batch)
                    history.add(metrics)
                    done += 1
                if bar.update() and history.finished:
                    bar.set_postfix(loss=f"{history.finished[-1]['loss']:.4g}", refresh=False)
                run_due_tasks(at_end=False)
            run_due_tasks(at_end=True)
    except KeyboardInterrupt:
        pass
    except BaseException as error:
        vars(error)["state"] = state
        error.add_note(f"The state after {done} steps of this `fit` is this exception's `.state`.")
        raise
    return state, history.as_arrays()


class _History:
    """Metrics, which leave the device only once their step is long done."""

    def __init__(self) -> None:
        self.finished: list[dict[str, Any]] = []
        self._in_flight: collections.deque[dict[str, Any]] = collections.deque()
        self._evaluations: list[dict[str, Any]] = []

    def add(self, metrics: dict[str, Any]) -> None:
        self._in_flight.append(metrics)
        if len(self._in_flight) > _STEPS_IN_FLIGHT:
            self.finished.append(jax.tree.map(np.array, self._in_flight.popleft()))

    def add_evaluation(self, step: int, result: Any) -> None:
        named = result if isinstance(result, Mapping) else {"value": result}
        self._evaluations.append(jax.tree.map(np.array, {**named, "step": step}))

    def as_arrays(self) -> dict[str, Any]:
        steps = [*self.finished, *self._in_flight]
        empty = {"loss": np.zeros(0, np.float32), "skipped": np.zeros(0, bool)}
        history = jax.tree.map(_stack, *steps) if steps else empty
        if self._evaluations:
            history["evaluation"] = jax.tree.map(_stack, *self._evaluations)
        return history


class _Interrupts:
    """Lets Ctrl-C through at any time but inside `held_back`."""

    def __init__(self) -> None:
        self._holding = False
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

    def _handle(self, *arguments: Any) -> None:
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


def _check_interval(name: str, task: Any, every: int | None) -> None:
    if every is not None:
        check_count(f"{name}_every", every, least=1)
        if task is None:
            raise ValueError(f"{name}_every was given without {name}. Pass both.")
