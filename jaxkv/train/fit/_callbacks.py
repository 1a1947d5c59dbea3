"""What watches a `fit`, and may end it."""

import collections
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxkv.checkpoint import checked_path, save
from jaxkv.common import NON_NEGATIVE, check_choice, check_count, check_number


class Callback:
    """Watches a `fit`. Override what you need, and return True from a method to end the `fit`.

    A `step` counts on from the `state.step` that the call began with, by one for each batch. So it
    keeps rising through several calls, and through a resume.
    """

    def on_start(self, state: Any) -> bool | None:
        """Called with the state that `fit` was given, before `set_state`."""
        return None

    def on_step(self, step: int, metrics: dict[str, Any]) -> bool | None:
        """Called for each step, in order, with its metrics as NumPy values.

        That is a few steps later, so that the device need not wait. True ends the `fit` four steps
        after `step`, or at an evaluation or a checkpoint that is due before that.
        """
        return None

    def on_evaluation(self, step: int, results: dict[str, Any], state: Any) -> bool | None:
        """Called with what `evaluate` returned, and the state that it was given."""
        return None

    def on_checkpoint(self, step: int) -> None:
        """Called before `fit` saves. The process may end after that, so flush any log here."""

    def get_state(self) -> Any:
        """What a checkpoint should keep for this callback, as JSON values."""
        return None

    def set_state(self, saved: Any) -> None:
        """Takes what `get_state` returned, when a run is resumed."""

    def stays_stopped(self) -> bool:
        """Whether a run that this callback has ended takes no more steps when it is resumed."""
        return True


class EarlyStopping(Callback):
    """Ends a `fit` after `patience` evaluations in a row without a new best.

    It keeps its count through a resume, and over calls of `fit` that continue one run. Once it has
    stopped a run, later calls with it take no step.

    Args:
        metric: An entry of what `evaluate` returns, or `"value"` if that is a number.
        patience: How many evaluations may fail to improve. NaN and infinity never improve.
        mode: `"min"` if lower is better, and `"max"` if higher is.
        best: A path at which to `save` the state at each new best.
        min_delta: By how much a new best must beat the last.

    Attributes:
        best_value: The best result so far, or None.
        best_step: The step at which it was found.
    """

    def __init__(
        self,
        metric: str = "value",
        patience: int = 3,
        mode: str = "min",
        best: str | os.PathLike[str] | None = None,
        *,
        min_delta: float = 0.0,
    ) -> None:
        check_count("patience", patience, least=1)
        check_choice("mode", mode, ("min", "max"))
        check_number("min_delta", min_delta, NON_NEGATIVE)
        if not isinstance(best, str | os.PathLike | None):
            raise TypeError(f"best must be a path for the best checkpoint, but got {best!r}.")
        self._goal, self._patience, self._min_delta = [metric, mode], patience, min_delta
        self._best = best
        self.best_value: float | None = None
        self.best_step: int | None = None
        self._waited = self._trained = 0

    @property
    def stopped(self) -> bool:
        """Whether its patience has run out."""
        return self._waited >= self._patience

    def on_start(self, state: Any) -> bool:
        if int(state.step) < self._trained:  # This is another run.
            self.best_value, self.best_step, self._waited, self._trained = None, None, 0, 0
        return self.stopped

    def on_evaluation(self, step: int, results: dict[str, Any], state: Any) -> bool:
        metric, mode = self._goal
        if metric not in results or np.size(results[metric]) != 1:
            raise ValueError(
                f"EarlyStopping needs one number named {metric!r} from `evaluate`, which returned "
                f"{results}. Name one of its entries."
            )
        value, best = float(np.asarray(results[metric]).item()), self.best_value
        gain = math.inf if best is None else best - value if mode == "min" else value - best
        self._waited, self._trained = self._waited + 1, int(state.step)
        if math.isfinite(value) and gain > self._min_delta:
            if self._best is not None:
                save(self._best, state)
            self.best_value, self.best_step, self._waited = value, step, 0
        return self.stopped

    def get_state(self) -> Any:
        best = {"best_value": self.best_value, "best_step": self.best_step}
        return {"goal": self._goal, **best, "waited": self._waited, "trained": self._trained}

    def set_state(self, saved: Any) -> None:
        if saved["goal"] == self._goal:
            self.best_value, self.best_step = saved["best_value"], saved["best_step"]
            self._waited, self._trained = saved["waited"], saved["trained"]

    def stays_stopped(self) -> bool:
        return self.stopped


class _OnStep(Callback):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def on_step(self, step: int, metrics: dict[str, Any]) -> Any:
        return self._function(step, metrics)


class Callbacks:
    """Those of one `fit`. A checkpoint knows each by its class or function, and by their order."""

    def __init__(self, given: Any, evaluates: bool, checkpoint: Path | None) -> None:
        if not isinstance(given, Iterable | None):
            raise TypeError(f"callbacks must be a list, but got {given!r}. Put it in one.")
        self._named: dict[str, Callback] = {}
        counts: collections.Counter[str] = collections.Counter()
        for callback in given or ():
            _check(callback, evaluates, checkpoint)
            name = getattr(callback, "__name__", type(callback).__name__)
            counts[name] += 1
            own = callback if isinstance(callback, Callback) else _OnStep(callback)
            self._named[f"{name} {counts[name]}"] = own

    def __bool__(self) -> bool:
        return bool(self._named)

    def tell(self, event: str, *arguments: Any) -> str | None:
        """Calls a method of each. Returns the name of the first that asks for the end."""
        stopper = None
        for name, callback in self._named.items():
            answer = getattr(callback, event)(*arguments)
            # Not any true value: a function that only logs may return what its last call did.
            is_flag = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
            stopper = stopper or (name if is_flag and answer else None)
        return stopper

    def states(self) -> dict[str, Any]:
        """Copies, of JSON values."""
        states = {name: callback.get_state() for name, callback in self._named.items()}
        return json.loads(json.dumps(states, default=_as_json))  # type: ignore[no-any-return]

    def set_states(self, states: Mapping[str, Any]) -> None:
        for name, callback in self._named.items():
            if states.get(name) is not None:
                callback.set_state(states[name])

    def stays_stopped(self, name: str) -> bool:
        return name in self._named and self._named[name].stays_stopped()


def _check(callback: Any, evaluates: bool, checkpoint: Path | None) -> None:
    if isinstance(callback, type) or not (isinstance(callback, Callback) or callable(callback)):
        raise TypeError(
            "A callback must be an instance of `jaxkv.Callback`, or a function of (step, metrics), "
            f"but got {callback!r}."
        )
    if isinstance(callback, EarlyStopping):
        if not evaluates:
            raise ValueError("EarlyStopping watches evaluations. Pass `evaluate` to `fit`.")
        best = None if callback._best is None else checked_path(callback._best)
        if (
            best
            and checkpoint
            and (best.is_relative_to(checkpoint) or checkpoint.is_relative_to(best))
        ):
            raise ValueError(
                f"`best` is {best} and `checkpoint` is {checkpoint}, so one would replace or hold "
                "the other. Give each a directory of its own, as in run/best and run/latest."
            )


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"A callback's get_state returned {value!r}, which a checkpoint cannot keep. Return "
        "numbers, strings, lists and dicts."
    )
