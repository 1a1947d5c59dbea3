"""One leaf whose absent rows lag: reading it, settling it and stepping it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import ordering, widen
from jaxkv.optim.step import (
    Block,
    BlockGradient,
    Context,
    PendingRows,
    read_block,
    round_to_nearest,
    rounds,
    shared_step,
    step_leaf,
    write_rows,
)
from jaxkv.sparse import (
    Gradient,
    RowSparse,
    entries,
    entry_counts,
    is_stacked,
    merge,
    put_rows,
    refuse_undeclared,
    take_rows,
)

from ._history import LONGEST_LAG, History, spans_of
from ._missed import Missed

# Every row is stepped at least this often. The other half of the history is a margin for rows
# that a restore moves to other places.
SWEEP_STEPS = LONGEST_LAG // 2
_CANDIDATES = 64


class Lag(NamedTuple):
    """How far the rows of one leaf are behind.

    Attributes:
        last_step: For each row, the history's step at which it was last listed, as uint32.
        at_most: The steps since the whole leaf was up to date. No row lags by more.
    """

    last_step: jax.Array
    at_most: jax.Array

    def missed(self, last_step: jax.Array, history: History) -> Missed:
        """The steps missed by the rows whose `last_step` is given."""
        lags = jnp.minimum(history.now - last_step, self.at_most)
        # The sweep leaves no real row at 0 for so long; these are a layout's padding.
        lags = jnp.where((last_step == 0) & (lags > LONGEST_LAG), 0, lags)
        return Missed(*spans_of(history, lags))


def no_lag(weight: jax.Array) -> Lag:
    """The lag of a new leaf."""
    return Lag(jnp.zeros(jnp.shape(weight)[:1], jnp.uint32), jnp.uint32(0))


def checked_lag(lag: Lag) -> Lag:
    """Refuses what `nnx.Optimizer` makes of a lag when it stores a step's result."""
    if not isinstance(lag, Lag):
        raise TypeError(
            'sparse_mode="catch_up" does not work with nnx.Optimizer, or anything else that '
            "changes the types in its state. Use jaxkv.Trainer, which also brings rows up to date "
            'as the model reads them, or sparse_mode="dense".'
        )
    return lag


@jax.jit
def current_rows(leaf: Block, lag: Lag, history: History, ids: jax.Array) -> jax.Array:
    """Some rows of the weight, up to date."""

    def caught_up() -> jax.Array:
        missed = lag.missed(take_rows(lag.last_step, ids), history)
        return _caught_up(read_block(leaf, ids), missed, history)[1].weight

    # A `cond` also keeps XLA from reading the state anew for each use of the rows, which would
    # make it copy the state for the step's writes.
    return lax.cond(lag.at_most == 0, lambda: take_rows(leaf.weight, ids), caught_up)


@jax.jit
def current_whole(leaf: Block, lag: Lag, history: History) -> jax.Array:
    """The whole weight, up to date."""
    return lax.cond(
        lag.at_most == 0, lambda: leaf.weight, lambda: _all_caught_up(leaf, lag, history).weight
    )


@jax.jit
def settle_leaf(leaf: Block, lag: Lag, history: History) -> Block:
    """The whole leaf, up to date. One that only gets dense gradients never has work to do."""
    return lax.cond(lag.at_most == 0, lambda: leaf, lambda: _all_caught_up(leaf, lag, history))


def step_lagging(
    context: Context, grad: Any, leaf: Block, lag: Lag, history: History
) -> tuple[Gradient, Block, Lag, jax.Array]:
    """Steps a leaf. `history` does not have this step yet.

    Returns:
        The leaf's update, new state and lag, and a zero that depends on its reads of `history`.
    """
    if is_stacked(grad):
        refuse_undeclared(grad, 'sparse_mode="catch_up"')
    if isinstance(grad, RowSparse):
        return _step_rows(context, grad, leaf, lag, history)
    # None leaves a leaf out of the step, so it must not catch up on it later.
    new = settle_leaf(leaf, lag, history)
    update = widen(new.weight) - widen(leaf.weight)
    if grad is not None:
        change, new = step_leaf(context, grad, new)
        update += change
    cleared = lag._replace(at_most=jnp.zeros_like(lag.at_most))
    return update, new._replace(weight=leaf.weight), cleared, ordering.after(jnp.uint32(0), update)


def _step_rows(
    context: Context, grad: RowSparse, leaf: Block, lag: Lag, history: History
) -> tuple[RowSparse, Block, Lag, jax.Array]:
    # The swept rows join the step with the zero gradient that they have anyway.
    swept = _sweep(lag, history)
    if isinstance(grad, PendingRows):
        grad, swept = grad.including(swept), swept[:0]

    def step(
        grad: RowSparse, carry: tuple[Block, jax.Array, jax.Array]
    ) -> tuple[RowSparse, tuple[Block, jax.Array, jax.Array]]:
        state, last_step, zero = carry
        block = state._replace(weight=leaf.weight)
        ids, values = entries(grad)
        plan = merge(jnp.concatenate([ids, swept]), grad.shape[0])
        plan = plan._replace(segments=plan.segments[: len(ids)])
        by_entry = context.options.decay_per == "entry"
        counts = jnp.maximum(plan.sum(entry_counts(grad)), 1) if by_entry else None
        old = read_block(block, plan.ids)
        missed = _missed_by_rows(lag._replace(last_step=last_step), history, plan.ids)
        owed, new = _caught_up(old, missed, history)
        sums = plan.sum(values).astype(owed.dtype)
        rows = BlockGradient(sums, plan.ids, plan.ids < grad.shape[0], counts)
        change, new = shared_step(context, rows, new, leaf.exact_weight)
        # The gradient depends on the reads that the loss made, so the writes follow those too.
        zero = ordering.after(zero, missed.spans.shrink, rows.sums, owed)
        last_step = put_rows(last_step, plan.ids, jnp.full(plan.ids.shape, history.now + 1 + zero))
        state = write_rows(block, plan.ids, old, new)._replace(weight=None)
        return RowSparse(plan.ids, owed + change, grad.shape), (state, last_step, zero)

    start = leaf._replace(weight=None), lag.last_step, jnp.uint32(0)
    update, (state, last_step, zero) = rounds.map_rows(step, grad, start)
    at_most = jnp.minimum(lag.at_most, LONGEST_LAG) + 1
    return update, state._replace(weight=leaf.weight), Lag(last_step, at_most), zero


def _missed_by_rows(lag: Lag, history: History, ids: jax.Array) -> Missed:
    """The steps that some rows missed. The `cond` makes all its reads one operation to wait for."""

    def read() -> Missed:
        return lag.missed(take_rows(lag.last_step, ids), history)

    return lax.cond(lag.at_most == 0, lambda: read().emptied(), read)


def _sweep(lag: Lag, history: History) -> jax.Array:
    """The few rows to step besides those listed, so that none outlives the history.

    Groups of rows take turns, and each gives the row that lags most. Unlike a fixed order, that
    soon finds an old row wherever a change of layout has put it.
    """
    num_rows = len(lag.last_step)
    turn = (history.now % (SWEEP_STEPS // _CANDIDATES)).astype(jnp.int32)
    starts = jnp.arange(0, num_rows, SWEEP_STEPS, dtype=jnp.int32) + turn * _CANDIDATES
    ids = starts[:, None] + jnp.arange(_CANDIDATES, dtype=jnp.int32)[None]
    ages = jnp.where(ids < num_rows, history.now - take_rows(lag.last_step, ids), 0)
    return jnp.minimum(starts + jnp.argmax(ages, axis=1).astype(jnp.int32), num_rows)


def _all_caught_up(leaf: Block, lag: Lag, history: History) -> Block:
    return _caught_up(leaf, lag.missed(lag.last_step, history), history)[1]


def _caught_up(block: Block, missed: Missed, history: History) -> tuple[jax.Array, Block]:
    """Returns what the missed steps add to the stored weight, and the block after them."""
    weight = block.exact_weight()
    change, slots = missed.taken(history, weight, block.slots)
    if block.master is None:
        return change, Block(weight + change, None, slots)
    stored = round_to_nearest(weight + change, block.weight.dtype)
    new = Block(stored.astype(block.weight.dtype), weight + change, slots)
    return stored - widen(block.weight), new
