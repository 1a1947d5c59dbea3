"""From gradients to the next state. All of this runs inside `jit`."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh

from jaxkv.optim._apply import apply_updates
from jaxkv.optim._conditional import update_if
from jaxkv.optim._final import CATCHES_UP, ROUNDED, checked_update
from jaxkv.optim._finite import all_finite
from jaxkv.optim._trees import check_gradient, gradient_leaves, is_gradient_leaf, map_gradients
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.sparse._rows import sum_dtype
from jaxkv.store._compression import Compression
from jaxkv.store._layout import replicated, split
from jaxkv.store._reduce import sum_over_axis
from jaxkv.train._gradients import Outcome
from jaxkv.train._id_order import needing_id_order
from jaxkv.train._placement import shardings_of
from jaxkv.train._shards import as_stored, is_shards, like_shards
from jaxkv.train._state import TrainState

_NO_STEP = 2**32 - 1  # Folded into a key, it gives one that no step is handed.


def divided(grads: Any, divisor: Any) -> Any:
    """Divides gradients in float32 or wider, where small ones cannot underflow."""
    return map_gradients(lambda grad: grad.astype(sum_dtype(grad.dtype)) / divisor, grads)


def sum_over_devices(
    state: TrainState,
    stacked: Any,
    finite: Any,
    compression: Compression | None,
    uncompressed: Collection[Any],
    mesh: Mesh,
) -> tuple[TrainState, Any, jax.Array]:
    """Sums one gradient from each device, in float32 or wider.

    Returns:
        The state, the sums, and whether they are finite and `finite` holds. Only then do the
        residuals change.
    """
    (axis,) = mesh.axis_names
    before, after = dict(state.residuals or {}), {}

    def on_each_device(function: Any, out_specs: Any) -> Any:
        specs = split(mesh).spec
        return jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=out_specs, check_vma=False
        )

    def exact_sum(grad: Any) -> Any:
        return sum_over_axis(jax.tree.map(lambda x: x[0], grad), axis)

    def exchange(grad: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        assert compression is not None
        total, residual = compression.allreduce(grad[0], residual[0], axis)
        return total, residual[None]

    def total(path: Any, grad: Any) -> Any:
        name = jax.tree_util.keystr(path)
        if compression is None or is_row_sparse(grad) or name in uncompressed:
            return on_each_device(exact_sum, replicated(mesh).spec)(grad)
        old = before.setdefault(name, jnp.zeros(grad.shape, jnp.float32))
        out_specs = replicated(mesh).spec, split(mesh).spec
        grad, after[name] = on_each_device(exchange, out_specs)(grad, old)
        return grad

    grads = jax.tree.map_with_path(total, stacked, is_leaf=is_row_sparse)
    finite &= all_finite(grads)  # What is not finite on one device stays so through compression.
    residuals = before | {name: jnp.where(finite, after[name], before[name]) for name in after}
    return state.replace(residuals=None if compression is None else residuals), grads, finite


def step_weights(
    state: TrainState,
    grads: Any,
    finite: jax.Array,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
) -> TrainState:
    """Applies the optimizer if `finite`."""
    row_ids, in_id_order = {}, needing_id_order(optimizer, state.stored_params, grads)

    def as_stored_gradient(path: Any, grad: Any, weight: Any) -> Any:
        if grad is None:
            return None
        name = jax.tree_util.keystr(path)
        like = jax.ShapeDtypeStruct(weight.shape, as_stored(weight).dtype)
        check_gradient(name, grad, like)
        if is_shards(weight) and name not in in_id_order:
            row_ids[name] = weight.layout.ids
            grad = weight.layout.stored_gradient(grad)
        if mesh.size == 1:
            return grad
        # Left split, rows would be added to a table of zeros on each device and the tables summed.
        by_row = is_shards(weight) and not is_row_sparse(grad)
        return lax.with_sharding_constraint(grad, split(mesh) if by_row else replicated(mesh))

    grads = jax.tree.map_with_path(
        as_stored_gradient, grads, state.stored_params, is_leaf=is_gradient_leaf
    )
    stored = state.stored_params, state.stored_opt_state
    params, opt_state = as_stored(stored, in_id_order)
    layouts = {"row_ids": row_ids} if row_ids else {}
    update = functools.partial(optax.with_extra_args_support(optimizer).update, **layouts)
    try:
        updates, opt_state = update_if(
            finite, lambda s: checked_update(update, grads, s, params), opt_state
        )
    except (TypeError, ValueError) as error:
        is_refusal = error.args[:1] in ((ROUNDED,), (CATCHES_UP,))
        if any(map(is_row_sparse, gradient_leaves(grads))) and not is_refusal:
            error.add_note(
                "Some gradients are sparse, which stock optax optimizers cannot take. If this is "
                "one, use its namesake such as `jaxkv.adam`, `jaxkv.lazy`, or sparse=False."
            )
        raise
    params, opt_state = like_shards(
        (apply_updates(params, updates), opt_state), stored, in_id_order
    )
    return state.replace(stored_params=params, stored_opt_state=opt_state)


def record(state: TrainState, outcome: Outcome) -> tuple[TrainState, dict[str, Any]]:
    """Moves on all that a step changes besides the weights and the count, and gives its metrics."""
    finite = outcome.finite
    state = state.replace(
        model_state=jax.tree.map(
            lambda new, old: lax.select(finite, new, old), outcome.model_state, state.model_state
        ),
        loss_scale=None if state.loss_scale is None else state.loss_scale.adjust(finite),
    )
    if state.key is not None:
        # A skipped step is not counted. With the same key, a draw that gave NaN would recur.
        other = jax.random.fold_in(state.key, jnp.uint32(_NO_STEP))
        state = state.replace(key=lax.select(finite, state.key, other))
    return state, {**outcome.metrics, "skipped": ~finite}


def finished(state: TrainState, finite: jax.Array, mesh: Mesh) -> TrainState:
    """Counts the step, and keeps each array where it was, so that it is updated in place."""
    state = state.replace(step=jnp.where(finite, optax.safe_increment(state.step), state.step))
    if mesh.size == 1:
        return state
    residuals = jax.tree.map(lambda _: split(mesh), state.residuals)
    return lax.with_sharding_constraint(
        state, shardings_of(state, mesh).replace(residuals=residuals)
    )
