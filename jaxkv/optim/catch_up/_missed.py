"""The steps that some rows have missed, and how far those move their weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import ordering
from jaxkv.optim.step import Slots
from jaxkv.sparse import per_row

from ._history import History, spans_of, without_series
from ._span import Span

_Progress = tuple[Span, jax.Array, Any]  # The steps so far, their drift, and the number left.


class Missed(NamedTuple):
    """The last steps of a history, for each of some rows.

    Attributes:
        spans: What those steps do, up to the first cut.
        left: How many of them come after that. None if the rule's spans are never cut.
    """

    spans: Span
    left: jax.Array | None

    def emptied(self) -> "Missed":
        """No steps, in the same shapes."""
        return Missed(self.spans.emptied(), jax.tree.map(jnp.zeros_like, self.left))

    def taken(self, history: History, weight: jax.Array, slots: Slots) -> tuple[jax.Array, Slots]:
        """How far the rows move, and their new slots."""
        spans, drift = self.spans, self.spans.drifted(weight, slots)
        if self.left is not None:
            spans, drift, _ = _past_cuts(history, slots, (without_series(spans), drift, self.left))
        change = per_row(spans.shrink, weight) * weight + drift
        return change.astype(weight.dtype), spans.new_slots(weight, slots)


@jax.jit  # Outside `jit`, the loop would be compiled anew at every call.
def _past_cuts(history: History, slots: Slots, start: _Progress) -> _Progress:
    """Adds the spans that follow cuts. The loop takes a turn for each, and so usually none."""

    def carry_on(progress: _Progress) -> _Progress:
        spans, drift, left = progress
        later, still_left = spans_of(history, left)
        drift += per_row(later.shrink, drift).astype(drift.dtype) * drift
        drift += later.drifted(drift, spans.new_slots(drift, slots))
        return spans.then(later), drift, still_left

    return lax.while_loop(lambda progress: _any_steps_left(progress[2]), carry_on, start)


@jax.named_scope(ordering.KEEPS_ROWS_APART)
@jax.jit
def _any_steps_left(left: jax.Array) -> jax.Array:
    """Whether any row has steps left to take.

    This does not mix rows, since a further turn of the loop adds nothing to a row that is done.
    """
    return jnp.any(left > 0)
