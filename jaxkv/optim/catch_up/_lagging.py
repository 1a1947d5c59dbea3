"""One leaf whose absent rows lag: reading it, settling it and stepping it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import sparse
from jaxkv.core import ordering, widen
from jaxkv.optim.step import (
    Block,
    BlockGradient,
    Context,
    PendingRows,
    round_to_nearest,
    rounds,
    shared_step,
    step_leaf,
)
from jaxkv.sparse import Gradient, RowSparse, take_rows

from ._history import LONGEST_LAG, History
from ._missed import take_missed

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

    def steps_missed(self, history: History) -> jax.Array:
        """How many steps each row has missed."""
        lags = jnp.minimum(history.now - self.last_step, self.at_most)
        # The sweep leaves no real row at 0 for so long; these are a layout's padding.
        return jnp.where((self.last_step == 0) & (lags > LONGEST_LAG), 0, lags)


class LaggingLeaf(NamedTuple):
    """A leaf that is about to be stepped, with its gradient or None."""

    context: Context
    grad: Any
    leaf: Block
    lag: Lag


_Stepped = tuple[Gradient, Block, Lag, jax.Array]
_RowState = tuple[Block, jax.Array]  # A leaf without its weight, and the last step of each row.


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

    def caught_up(*block: Any) -> tuple[jax.Array, _RowState]:
        rows, last_step = block[-1]
        return _caught_up(rows, lag._replace(last_step=last_step), history)[1].weight, block[-1]

    tables = leaf, lag.last_step
    return sparse.visit_ids(ids, leaf.weight.shape, tables, caught_up, "catching rows up")[0]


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


def step_lagging(leaves: Sequence[LaggingLeaf], history: History) -> list[_Stepped]:
    """Steps leaves. `history` does not have this step yet. Like tables share a call of a kernel.

    Returns:
        Each leaf's update, new state and lag, and a zero that depends on its reads of `history`.
    """
    steps = {}
    for i, own in enumerate(leaves):
        if sparse.is_stacked(own.grad):
            sparse.refuse_undeclared(own.grad, 'sparse_mode="catch_up"')
        if isinstance(own.grad, RowSparse) and not rounds.is_pending(own.grad):
            # The swept rows join the step with the zero gradient that they have anyway.
            grad = sparse.with_zero_rows(own.grad, _sweep(own.lag, history))
            steps[i] = _row_step(own, history, grad, _row_state(own))
    stepped = dict(zip(steps, sparse.step_rows([*steps.values()]), strict=True))

    def result(i: int, own: LaggingLeaf) -> _Stepped:
        if not isinstance(own.grad, RowSparse):
            return _step_whole(*own, history)
        (update, read), (state, last_step) = stepped.get(i) or _step_in_rounds(own, history)
        lag = Lag(last_step, jnp.minimum(own.lag.at_most, LONGEST_LAG) + 1)
        zero = ordering.after(jnp.uint32(0), read)
        return update, state._replace(weight=own.leaf.weight), lag, zero

    return [result(*pair) for pair in enumerate(leaves)]


def _step_whole(context: Context, grad: Any, leaf: Block, lag: Lag, history: History) -> _Stepped:
    # None leaves a leaf out of the step, so it must not catch up on it later.
    new = settle_leaf(leaf, lag, history)
    update = widen(new.weight) - widen(leaf.weight)
    if grad is not None:
        change, new = step_leaf(context, grad, new)
        update += change
    cleared = lag._replace(at_most=jnp.zeros_like(lag.at_most))
    return update, new._replace(weight=leaf.weight), cleared, ordering.after(jnp.uint32(0), update)


def _step_in_rounds(own: LaggingLeaf, history: History) -> tuple[Any, _RowState]:
    grad: PendingRows = own.grad
    step_for = functools.partial(_row_step, own, history)
    grad = grad.including(_sweep(own.lag, history))
    update, state, read = rounds.step_in_rounds(step_for, grad, _row_state(own))
    return (update, read), state


def _row_state(own: LaggingLeaf) -> _RowState:
    return own.leaf._replace(weight=None), own.lag.last_step


def _row_step(
    own: LaggingLeaf, history: History, grad: RowSparse, state: _RowState
) -> sparse.RowStep:
    """The step that brings the listed rows up to date, and then steps them by the rule.

    Beside its update it gives a list that depends on its reads of `history`.
    """
    by_entry = own.context.options.decay_per == "entry"
    counts = jnp.maximum(sparse.merged_counts(grad), 1) if by_entry else None

    def step(
        ids: jax.Array, sums: jax.Array, weight: jax.Array, old: _RowState
    ) -> tuple[tuple[jax.Array, jax.Array], _RowState]:
        lag = own.lag._replace(last_step=old[1])
        owed, new = _caught_up(old[0]._replace(weight=weight), lag, history)
        rows = BlockGradient(sums.astype(owed.dtype), ids, ids < grad.shape[0], counts)
        change, new = shared_step(own.context, rows, new, own.leaf.exact_weight)
        # The gradient depends on the reads that the loss made, so the writes follow those too.
        now = jnp.broadcast_to(ordering.after(history.now + 1, rows.sums, owed), ids.shape)
        return (owed + change, now), (new._replace(weight=None), now)

    return sparse.RowStep(grad, own.leaf.weight, state, step)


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
    return _caught_up(leaf, lag, history)[1]


def _caught_up(block: Block, lag: Lag, history: History) -> tuple[jax.Array, Block]:
    """Returns what the missed steps add to the stored weight, and the block after them."""
    weight = block.exact_weight()
    lags = lag.steps_missed(history)
    change, slots = take_missed(history, lags, lag.at_most > 0, weight, block.slots)
    if block.master is None:
        return change, Block(weight + change, None, slots)
    stored = round_to_nearest(weight + change, block.weight.dtype)
    new = Block(stored.astype(block.weight.dtype), weight + change, slots)
    return stored - widen(block.weight), new
