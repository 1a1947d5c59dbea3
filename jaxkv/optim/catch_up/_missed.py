"""Taking the steps that some rows have missed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import ordering, widen
from jaxkv.optim.step import Slots
from jaxkv.sparse import per_row

from ._history import History, spans_of

_Progress = tuple[jax.Array, Slots, Any]  # The weight's change, the slots, and the steps left.


@jax.jit  # Outside `jit`, the loop would be compiled anew at every call.
def take_missed(
    history: History, lags: jax.Array, may_lag: jax.Array, weight: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    """How far the last `lags` steps of a history move each row, and the rows' new slots.

    All reads of the history are in one loop or branch, which a later write can wait for. That also
    keeps XLA from reading the slots anew for each use, for which it would copy their tables.
    """

    def take_span(progress: _Progress) -> _Progress:
        change, slots, lags = progress
        (spans, left), moved = spans_of(history, lags), weight + change
        more = per_row(spans.shrink, moved) * moved + spans.drifted(moved, slots)
        new = change + more.astype(change.dtype), spans.new_slots(moved, slots)
        change, slots = jax.tree.map(
            lambda x, old: jnp.where(per_row(lags > 0, x), x, old), new, (change, slots)
        )
        return change, slots, left

    start = jnp.zeros_like(weight), jax.tree.map(widen, slots), lags
    if history.cuts is None:
        change, new = lax.cond(may_lag, lambda: take_span(start)[:2], lambda: start[:2])
    else:  # A row that lags takes one turn, and one more for each cut.
        change, new, _ = lax.while_loop(lambda own: _any_steps_left(own[2]), take_span, start)
    return change, {name: new[name].astype(slot.dtype) for name, slot in slots.items()}


def _any_steps_left(left: jax.Array) -> jax.Array:
    """Whether any row has steps left to take.

    This does not mix rows, since a further turn of the loop adds nothing to a row that is done.
    """
    with jax.named_scope(ordering.KEEPS_ROWS_APART):
        return jnp.any(left > 0)
