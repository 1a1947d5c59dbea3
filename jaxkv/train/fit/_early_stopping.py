"""Ending a `fit` that has stopped improving, and keeping its best state."""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxkv.core import NON_NEGATIVE, PyTree, check_choice, check_count, check_number
from jaxkv.io.checkpoint import checked_location, group_of, save_noted
from jaxkv.io.storage import Location
from jaxkv.train.state import Lineage, TrainState

from ._callbacks import Callback
from ._ownership import Saved


class FitContext(NamedTuple):
    """What `EarlyStopping` must know of a `fit` to keep the best state beside its checkpoint.

    Attributes:
        record_run: Saves at `checkpoint`, unless this run has been saved there.
    """

    evaluates: bool = True
    checkpoint: Location | None = None
    overwrites: bool = False
    record_run: Callable[[], None] | None = None


class EarlyStopping(Callback):
    """Ends a `fit` after `patience` evaluations in a row without a new best.

    It keeps its count through a resume, and over calls of `fit` that continue one run. Once it has
    stopped a run, later calls with it take no step.

    Args:
        metric: An entry of what `evaluate` returns, or `"value"` if that is a number.
        patience: How many evaluations may fail to improve. NaN and infinity never improve.
        mode: `"min"` if lower is better, and `"max"` if higher is.
        best: A path or URL at which to `save` the state at each new best. What is there is replaced
            only by a better state of the same run, unless `fit` has `overwrite=True`.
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
        self._location: Location | None = None  # Of `best`, during a `fit`.
        self.best_value: float | None = None
        self.best_step: int | None = None
        self._waited = self._trained = 0
        self._run: Any = None
        self._context, self._is_earlier_best_own = FitContext(), False

    @property
    def stopped(self) -> bool:
        """Whether its patience has run out."""
        return self._waited >= self._patience

    def on_start(self, state: TrainState) -> bool:
        is_other = self._run not in (None, Lineage.of(state.run).identity)
        if is_other or int(state.step) < self._trained:
            self.best_value, self.best_step, self._waited, self._trained = None, None, 0, 0
        return self.stopped

    def on_evaluation(self, step: int, results: dict[str, PyTree], state: TrainState) -> bool:
        metric = self._goal[0]
        if metric not in results or np.size(results[metric]) != 1:
            raise ValueError(
                f"EarlyStopping needs one number named {metric!r} from `evaluate`, which returned "
                f"{results}. Name one of its entries."
            )
        value = float(np.asarray(results[metric]).item())
        if math.isfinite(value) and self._gain(value, self.best_value) > self._min_delta:
            self._keep(state, value)
            self.best_value, self.best_step, self._waited = value, step, 0
        else:
            self._waited += 1
        self._trained = int(state.step)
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

    def _join_fit(self, context: FitContext, state: TrainState) -> None:
        """Called before the first step, with the state that is trained."""
        self._context, self._run = context, Lineage.of(state.run).identity
        if (saved := self._saved(state)) and not Lineage.of(state.run).is_recorded:
            # Older checkpoints record no run. Their script goes on with the best that it has
            # found, or that it will find again.
            self._is_earlier_best_own = self.best_value is not None or saved.step > int(state.step)
        self._value_of(saved, state)

    def _leave_fit(self) -> None:
        """Called however the `fit` ends."""
        self._context, self._location = FitContext(), None

    def _check_fit(self, context: FitContext) -> None:
        """Refuses a `fit` that it cannot serve."""
        if not context.evaluates:
            raise ValueError("EarlyStopping watches evaluations. Pass `evaluate` to `fit`.")
        self._location = None
        best, checkpoint = self._best_location(), context.checkpoint
        if best and checkpoint and best.overlaps(checkpoint):
            raise ValueError(
                f"`best` is {best} and `checkpoint` is {checkpoint}, so one would replace or hold "
                "the other. Give each a directory of its own, as in run/best and run/latest."
            )
        self._location = best

    def _gain(self, value: float, best: float | None) -> float:
        return (
            math.inf if best is None else best - value if self._goal[1] == "min" else value - best
        )

    def _keep(self, state: TrainState, value: float) -> None:
        """Saves the state if it beats the saved one, which a resumed run may not have reached."""
        if (best := self._best_location()) is None:
            return
        if self._gain(value, self._value_of(self._saved(state), state)) > 0:
            if self._context.record_run:
                self._context.record_run()
            save_noted(best, state, lambda: {"best": {"goal": self._goal, "value": value}})

    def _saved(self, state: TrainState) -> Saved | None:
        best = self._best_location()
        return Saved.at(best, group_of(state, restores=False)) if best else None

    def _best_location(self) -> Location | None:
        if self._location or self._best is None:
            return self._location
        return checked_location(self._best)

    def _value_of(self, saved: Saved | None, state: TrainState) -> float | None:
        """The saved best value, or None if any state may replace it. Refuses another run's."""
        if saved is None:
            return None
        noted = saved.notes.get("best", {})
        if saved.is_of_run(state) and noted.get("goal") == self._goal:
            return noted["value"]
        is_earlier = not noted and saved.lineage is not None and not saved.lineage.is_recorded
        if (is_earlier and self._is_earlier_best_own) or self._context.overwrites:
            return None
        whose = (
            f"is not the best by {self._goal[0]!r}"
            if saved.is_of_run(state)
            else saved.whose(state)
        )
        raise ValueError(
            f"The checkpoint at {self._best_location()} {whose}, so EarlyStopping would lose it. "
            "To keep it, give `best` another path; to replace it, pass overwrite=True to `fit`."
        )
