"""Telling the caller of `fit` about batches that changed no weight."""

import collections
from collections.abc import Mapping

import numpy as np

from jaxkv.core import PyTree, warn
from jaxkv.train.state import TrainState

_FIRST_LOOK, _LONGEST_GAP = 32, 1024  # Steps. A look at the optimizer's state waits for the device.
_MOST_SKIPPED, _WINDOW = 1000, 10_000  # A run that skips more is not training on its data.

_BAD_LOSS = (
    "the loss was not finite. Look for an id past the end of a table, which reads NaN in "
    "`jnp.take`, Flax's `Embed` and `jaxkv.lookup`; for a NaN in the batch; or for too high a rate"
)
_BAD_GRADIENT = (
    "the gradient was not finite, though the loss was. Look for a root, a norm or a logarithm of "
    "zero, or for a NaN that `where` hides; with float16, use a `DynamicLossScale`"
)
_BAD_SCALE = (
    "the gradient was not finite, though the loss scale kept falling. Start from a lower "
    "`loss_scale`, or look for a root, a norm or a logarithm of zero"
)
_DROPPED = (
    "the gradient was not finite by the time it reached `apply_if_finite`. Look for an overflow or "
    "a division by zero in the transformations before it"
)


class WastedSteps:
    """Warns of the first skipped step, and of the counts at the end. Very many are an error."""

    def __init__(self, state: TrainState) -> None:
        self._dropped_before = state.table.unapplied().dropped
        scale = state.loss_scale
        self._least_scale = None if scale is None else float(scale.min_loss_scale)
        self._num_seen = self._routine_in_a_row = self._num_skipped = 0
        self._first_cause: str | None = None
        self._has_told_of_dropped = False
        self._skipped: collections.deque[int] = collections.deque(maxlen=_MOST_SKIPPED)

    def see(self, metrics: Mapping[str, PyTree], number: int, is_last: bool) -> None:
        """Takes the metrics of each step in turn. `is_last` says that `conclude` follows now."""
        self._num_seen += 1
        if not metrics["skipped"]:
            self._routine_in_a_row = 0
            return
        is_finite = np.isfinite(metrics["loss"])
        if is_finite and self._least_scale and metrics["loss_scale"] > self._least_scale:
            self._routine_in_a_row += 1  # This is how a loss scale finds its size.
            return
        self._num_skipped += 1
        self._skipped.append(number)
        cause = _BAD_GRADIENT if is_finite else _BAD_LOSS
        if len(self._skipped) == _MOST_SKIPPED and (span := number - self._skipped[0]) < _WINDOW:
            self._skipped.clear()
            raise FloatingPointError(
                f"`fit` skipped {_MOST_SKIPPED} of the {span + 1} batches up to its number "
                f"{number}; the last because {cause}."
            )
        if self._first_cause is None:
            self._first_cause = cause
            if not is_last:
                warn(f"`fit` skipped its batch number {number}, because {cause}.")

    def look_at(self, state: TrainState, done: int) -> None:
        """Looks now and then for steps that the optimizer has dropped."""
        is_time = done % _LONGEST_GAP == 0 or (done >= _FIRST_LOOK and done.bit_count() == 1)
        if is_time and not self._has_told_of_dropped and (count := self._num_dropped(state)):
            self._has_told_of_dropped = True
            warn(f"The optimizer dropped {count} of the first {done} steps, because {_DROPPED}.")

    def conclude(self, state: TrainState) -> None:
        """Gives the counts, once the metrics of all steps have been seen."""
        total, problems = self._num_seen, []
        if count := self._num_skipped:
            cause = self._first_cause
            problems.append(f"`fit` skipped {count} of {total} steps; at first because {cause}.")
        elif 2 * (count := self._routine_in_a_row) > total:
            problems.append(
                f"`fit` skipped the last {count} of {total} steps, because {_BAD_SCALE}."
            )
        if count := self._num_dropped(state):
            problems.append(f"The optimizer dropped {count} of {total} steps, because {_DROPPED}.")
        if total and (count := state.table.unapplied().gathered):
            problems.append(
                f"The last {count} gradients were accumulated but not applied. They stay in the "
                "state, for the next `fit` to finish; to leave none, give it a multiple of `every` "
                "batches."
            )
        if problems:
            warn(" ".join(problems))

    def _num_dropped(self, state: TrainState) -> int:
        return state.table.unapplied().dropped - self._dropped_before
