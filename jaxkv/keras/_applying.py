"""Applying sparse gradients with any Keras optimizer, by running its own step on the rows."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras

from jaxkv.core import LARGE_TABLE, warn
from jaxkv.optim.on_rows import MixesRowsError, RowPlan, TracedStep
from jaxkv.optim.step import update_if
from jaxkv.sparse import is_row_sparse, is_stacked

from ._backlog import Arrays, Backlog, all_caught_up, batches_per_step, caught_up, ends_window
from ._optimizer import Optimizer, mark_sparse, refuse_if_it_needs_rows, takes_rows
from ._private import Owner, owners_of

# Why a step needs a whole table, each with its remedy.
_CONSTRAINT = "Keras applies its constraint to every row. Bound the rows after the lookup instead"
_STACK = "gradient_accumulation_steps cannot list the rows of stacked tables. Keep them apart"
_MIXING = "{} needs every row, for {}. Give it another, with keras.optimizers.MultiOptimizer"
_OVERWRITE = "ema_overwrite_frequency overwrites every row. Leave that option out"


class _Costs(NamedTuple):
    """Tells of whole-table work, as the argument `sparse` asks."""

    variables: list[keras.Variable]
    choices: Mapping[str, bool]

    def report(self, leaf: int, cause: str, when: str = "Each step") -> None:
        variable = self.variables[leaf]
        cost = f"{when} will cost the whole table {variable.path!r}, since {cause}"
        if self.choices.get(variable.path):
            raise ValueError(f"sparse=True cannot be met. {cost}.")
        if math.prod(variable.shape) >= LARGE_TABLE:
            choice = {variable.path: False}
            warn(f"{cost}, or pass sparse={choice} to jaxkv.keras.sparse for Keras's dense step.")


def apply_gradients(
    model: keras.Model,
    choices: Mapping[str, bool],
    grads: list[Any],
    weights: Arrays,
    values: Arrays,
    backlog: Backlog,
) -> tuple[Arrays, Arrays, Backlog]:
    """Returns the next weights, values of the optimizer's variables, and backlog."""
    optimizer, costs = model.optimizer, _Costs(model.trainable_variables, choices)
    owners, grads = owners_of(optimizer), list(grads)

    def make_dense(leaf: int, cause: str) -> None:
        costs.report(leaf, cause)
        grads[leaf] = grads[leaf].todense()

    for leaf, variable in enumerate(costs.variables):
        mark_sparse(owners[leaf].optimizer)
        if is_row_sparse(grads[leaf]) and variable.constraint is not None:
            make_dense(leaf, _CONSTRAINT)
        elif is_stacked(grads[leaf]) and backlog.windows[leaf] is not None:
            make_dense(leaf, _STACK)
    if takes_rows(optimizer):
        weights, values = optimizer.stateless_apply(values, grads, weights)
        return weights, values, backlog

    dense_step = functools.partial(_dense_step, optimizer, owners)
    step, plans = TracedStep(dense_step, weights, (values, backlog.averaged_at)), {}
    for leaf in (leaf for leaf, grad in enumerate(grads) if is_row_sparse(grad)):
        try:
            plans[leaf] = _plan(step, leaf, grads[leaf], owners[leaf])
        except MixesRowsError as error:
            make_dense(leaf, _MIXING.format(type(owners[leaf].optimizer).__name__, error))

    windows = {i: x.including(grads[i]) for i, x in enumerate(backlog.windows) if x is not None}
    earlier = {
        i: x.earlier(ends_window(owners[i], values[owners[i].iterations]), len(grads[i].indices))
        for i, x in windows.items()
        if i in plans
    }
    weights, (new, averaged_at) = step.run(grads, plans, earlier)

    for leaf, owner in enumerate(owners):
        count, taken = values[owner.iterations], new[owner.iterations]
        is_taken = taken > count  # Loss scaling skips a batch that is not finite.
        if leaf in windows:
            windows[leaf] = windows[leaf].emptied_if(is_taken & ends_window(owner, count))
        every = owner.optimizer.ema_overwrite_frequency
        if leaf in plans and (place := owner.average) is not None and every:
            costs.report(leaf, _OVERWRITE, f"One step in {every}")
            is_due = is_taken & ((count // batches_per_step(owner) + 1) % every == 0)
            overwrite = functools.partial(_overwritten, owner, averaged_at[leaf], taken)
            _, both = update_if(is_due, overwrite, (weights[leaf], new[place]))
            weights[leaf], new[place] = both
    return weights, new, Backlog(averaged_at, [windows.get(i) for i in range(len(owners))])


def _dense_step(
    optimizer: keras.Optimizer, owners: Sequence[Owner], grads: Arrays, weights: Arrays, state: Any
) -> Any:
    """Keras's own step, from averages that have caught up."""
    values, averaged_at = state
    values = all_caught_up(owners, weights, values, averaged_at)
    weights, values = optimizer.stateless_apply(values, grads, weights)
    pairs = zip(owners, averaged_at, strict=True)
    averaged_at = [x if x is None else jnp.maximum(x, values[own.iterations]) for own, x in pairs]
    return weights, (values, averaged_at)


def _plan(step: TracedStep, leaf: int, grad: Any, owner: Owner) -> RowPlan:
    refuse_if_it_needs_rows(owner.optimizer)
    zeros = [] if owner.accumulator is None else [owner.accumulator]
    # The norms of LAMB, and of jaxkv's rules, are documented to cover the touched rows.
    has_partial_totals = isinstance(owner.optimizer, keras.optimizers.Lamb | Optimizer)
    return step.plan(leaf, grad, zeros, has_partial_totals)


def _overwritten(owner: Owner, steps: jax.Array, count: jax.Array, old: Any) -> Any:
    """A weight and its average, both set to the average. No gap is left, so `steps` may stay."""
    average, _ = caught_up(owner, old[0], old[1], steps, count)
    return None, (average, average)
