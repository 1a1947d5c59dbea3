"""An optimizer's whole step in one call, for the tables of a `Trainer` and of a store."""

import functools
from collections.abc import Callable, Mapping

import jax
import optax

from jaxkv.core import PyTree, holds
from jaxkv.core.tracing import jaxprs
from jaxkv.kernels import may_apply
from jaxkv.optim.analysis import checked_update, is_empty, update_as_arrays, with_arrays_if_needed
from jaxkv.optim.step import Pending, apply_updates, update_if


def fused_apply(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    grads: PyTree,
    condition: jax.Array | bool = True,
    row_ids: Mapping[str, Callable[[jax.Array], jax.Array]] | None = None,
) -> tuple[PyTree, PyTree]:
    """Returns the next parameters and state, or the same ones unless `condition` holds.

    The update never leaves this function. So one kernel steps like tables and writes their weights
    without writing the update out, and any sums that it cannot make share one more call.

    Args:
        optimizer: Any optax transformation.
        params: The weights.
        state: The optimizer's state.
        grads: A tree like `params`, in which None is no gradient.
        condition: Whether to take the step.
        row_ids: For each leaf whose rows are not stored at their ids, the map from places to ids.
    """
    extra = {"row_ids": row_ids} if row_ids else {}
    update = functools.partial(update_as_arrays, optimizer, **extra)

    def updated(params: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        step = functools.partial(checked_update, update, state=state, params=params)
        return with_arrays_if_needed(step, grads, [is_empty])

    def applied(params: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        updates, state = updated(params, state)
        return apply_updates(params, updates), state

    # Accumulated rows are added in a loop, for which XLA would copy the weights inside a `cond`.
    if not may_apply() or holds(state, Pending):
        updates, state = update_if(condition, functools.partial(updated, params), state)
        return apply_updates(params, updates), state
    # JAX does not remove dead code from every program, and the kernel must know that the update is.
    step = functools.partial(jaxprs.call_without_dead_code, applied)
    return update_if(condition, lambda both: (None, step(*both)), (params, state))[1]
