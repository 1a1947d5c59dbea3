"""Applying sparse gradients with any Keras optimizer, by running its own step on the rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import keras

from jaxkv.optim.on_rows import MixesRowsError, RowPlan, TracedStep
from jaxkv.optim.step import update_if
from jaxkv.sparse import is_row_sparse, is_stacked

from ._backlog import Backlog, Lag, batches_per_step, ends_window, with_averages_caught_up
from ._costs import Costs
from ._optimizer import Optimizer, mark_sparse, refuse_if_it_needs_entries, what_needs_arrays
from ._private import Arrays, Owner, State

# Why a step needs a whole table, each with its remedy.
_CONSTRAINT = "Keras applies its constraint to every row. Bound the rows after the lookup instead"
_STACK = "gradient_accumulation_steps cannot list the rows of stacked tables. Keep them apart"
_MIXING = "{} needs every row, for {}. Give it another, with keras.optimizers.MultiOptimizer"
_OVERWRITE = "ema_overwrite_frequency overwrites every row. Leave that option out"


def apply_gradients(
    model: keras.Model,
    owners: Sequence[Owner],
    costs: Costs,
    grads: Sequence[Any],
    state: State,
    backlog: Backlog,
) -> tuple[Arrays, Arrays, Backlog]:
    """Returns the next weights, state of the optimizer, and backlog."""
    optimizer, grads = model.optimizer, list(grads)

    def make_dense(leaf: int, cause: str) -> None:
        costs.report(leaf, cause)
        grads[leaf] = grads[leaf].todense()

    for leaf, variable in enumerate(model.trainable_variables):
        mark_sparse(owners[leaf].optimizer)
        if is_row_sparse(grads[leaf]) and variable.constraint is not None:
            make_dense(leaf, _CONSTRAINT)
        elif is_stacked(grads[leaf]) and leaf in backlog.windows:
            make_dense(leaf, _STACK)
    if not (obstacle := what_needs_arrays(optimizer)):
        weights, opt_state = optimizer.stateless_apply(state.optimizer, grads, state.weights)
        return weights, opt_state, backlog

    dense_step = functools.partial(_dense_step, optimizer, owners)
    step, plans = TracedStep(dense_step, state.weights, (state.optimizer, backlog.lags)), {}
    for leaf in (leaf for leaf, grad in enumerate(grads) if is_row_sparse(grad)):
        refuse_if_it_needs_entries(owners[leaf].optimizer, obstacle)
        try:
            plans[leaf] = _plan(step, leaf, grads[leaf], owners[leaf])
        except MixesRowsError as error:
            make_dense(leaf, _MIXING.format(type(owners[leaf].optimizer).__name__, error))
    weights, opt_state, backlog = _run(step, plans, grads, owners, state.optimizer, backlog)

    for leaf in sorted(plans.keys() & backlog.lags):
        owner, lag = owners[leaf], backlog.lags[leaf]
        if (every := owner.optimizer.ema_overwrite_frequency) and (place := owner.average):
            costs.report(leaf, _OVERWRITE, f"One step in {every}")
            before, after = state.optimizer[owner.iterations], opt_state[owner.iterations]
            is_due = (after > before) & ((before // batches_per_step(owner) + 1) % every == 0)
            overwrite = functools.partial(_overwritten, lag, after)
            _, both = update_if(is_due, overwrite, (weights[leaf], opt_state[place]))
            weights[leaf], opt_state[place] = both
    return weights, opt_state, backlog


def _dense_step(
    optimizer: keras.Optimizer, owners: Sequence[Owner], grads: Arrays, weights: Arrays, state: Any
) -> Any:
    """Keras's own step, from averages that have caught up."""
    opt_state, lags = state
    opt_state = with_averages_caught_up(owners, weights, opt_state, lags)
    weights, opt_state = optimizer.stateless_apply(opt_state, grads, weights)
    lags = {leaf: lag.right_at(opt_state[owners[leaf].iterations]) for leaf, lag in lags.items()}
    return weights, (opt_state, lags)


def _plan(step: TracedStep, leaf: int, grad: Any, owner: Owner) -> RowPlan:
    # The norms of LAMB, and of jaxkv's rules, are documented to cover the touched rows.
    has_partial_totals = type(owner.optimizer) in (keras.optimizers.Lamb, Optimizer)
    return step.plan(leaf, grad, owner.accumulator, has_partial_totals)


def _run(
    step: TracedStep,
    plans: dict[int, RowPlan],
    grads: list[Any],
    owners: Sequence[Owner],
    before: Arrays,
    backlog: Backlog,
) -> tuple[Arrays, Arrays, Backlog]:
    """Steps the batch's rows, and at the end of a window those of its earlier batches too."""
    windows = {leaf: window.including(grads[leaf]) for leaf, window in backlog.windows.items()}
    ends = {leaf: ends_window(owners[leaf], before) for leaf in windows}
    earlier = {
        leaf: windows[leaf].earlier(ends[leaf], len(grads[leaf].indices))
        for leaf in windows.keys() & plans
    }
    weights, (after, lags) = step.run(grads, plans, earlier)
    for leaf, window in windows.items():
        count = owners[leaf].iterations  # It stays if loss scaling skips the batch.
        windows[leaf] = window.emptied_if(ends[leaf] & (after[count] > before[count]))
    return weights, after, Backlog(lags, windows)


def _overwritten(lag: Lag, count: jax.Array, both: Any) -> Any:
    """A weight and its average, both set to the average. No gap is left, so the lag may stay."""
    average = lag.caught_up(both[0], both[1], count)
    return None, (average, average)
