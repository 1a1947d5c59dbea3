"""Skipping steps whose gradients are not finite."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxkv.optim._factory import factory
from jaxkv.optim._settings import check_count, check_transformation
from jaxkv.optim._trees import gradient_leaves, is_trainable
from jaxkv.sparse._ids import is_traced
from jaxkv.sparse._row_sparse import entries, is_row_sparse
from jaxkv.sparse._rows import widen


def all_finite(grads: Any) -> jax.Array:
    """Whether a tree of gradients holds no NaN and no infinity. Padding does not count."""
    finite = jnp.asarray(True)
    for leaf in gradient_leaves(grads):
        if is_row_sparse(leaf):
            ids, values = entries(leaf)
            finite &= jnp.all(_finite_rows(values) | (ids == leaf.shape[0]))
        else:
            finite &= jnp.all(jnp.isfinite(leaf))
    return finite


def _finite_rows(values: jax.Array) -> jax.Array:
    """Whether each row is finite. On a CPU, a product is far quicker than reducing booleans."""
    width = math.prod(values.shape[1:])
    rows = values.reshape(len(values), width).astype(jnp.result_type(widen(values), float))
    # Small enough that finite numbers cannot add up to infinity.
    weights = jnp.full(width, 2.0 ** -(width.bit_length() + 1), rows.dtype)
    return jnp.isfinite(jnp.matmul(rows, weights, precision="highest"))


def update_if(
    condition: jax.Array, update: Callable[[Any], tuple[Any, Any]], state: Any
) -> tuple[Any, Any]:
    """`update(state)` if `condition` holds; otherwise updates that change nothing, and `state`.

    This is a `cond`, since XLA would copy every table of the state to serve a `where`.
    """

    def keeping_types(state: Any) -> tuple[Any, Any]:
        updates, new_state = update(state)
        return updates, jax.tree.map(_typed_like, new_state, state)

    if not is_traced(condition):  # Outside `jit`, a `cond` would be compiled anew at every call.
        updates, new_state = keeping_types(state)
        return (updates, new_state) if condition else (jax.tree.map(jnp.zeros_like, updates), state)
    traced = jax.jit(keeping_types)  # Both branches call it, and share one trace.

    def step(state: Any) -> tuple[Any, Any]:
        updates, new_state = traced(state)
        return _vary_like(updates, updates, condition), _vary_like(new_state, state, condition)

    def rest(state: Any) -> tuple[Any, Any]:
        updates, new_state = traced(state)  # Only their types are used, so XLA drops the work.
        zeros = jax.tree.map(jnp.zeros_like, updates)
        return _vary_like(zeros, updates, condition), _vary_like(state, new_state, condition)

    return lax.cond(condition, step, rest, state)


def _typed_like(new: Any, old: Any) -> Any:
    """Undoes the widening of a stock optimizer's narrow state by a float32 gradient."""
    is_widened = is_trainable(old) and jnp.result_type(new) != jnp.result_type(old)
    return jnp.asarray(new, jnp.result_type(old)) if is_widened else new


def _vary_like(tree: Any, like: Any, condition: jax.Array) -> Any:
    """Inside `shard_map`, both branches of a `cond` must vary over the same devices."""

    def axes(x: Any) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    def vary(x: Any, other: Any) -> Any:
        missing = (axes(other) | axes(condition)) - axes(x)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(vary, tree, like)


@factory
def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int
) -> optax.GradientTransformation:
    """Skips steps whose gradients hold a NaN or an infinity, as `optax.apply_if_finite` does.

    A skipped step changes neither the weights nor `inner`'s state, and copies no table. Under
    `vmap`, JAX turns the choice into a `where`, which is correct but costs the whole table.

    Args:
        inner: The optimizer.
        max_consecutive_errors: After this many skipped steps in a row, the next is applied anyway.
    """
    check_transformation("inner", inner)
    if not isinstance(max_consecutive_errors, jax.Array):
        check_count("max_consecutive_errors", max_consecutive_errors, least=0)
    inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> optax.ApplyIfFiniteState:
        return optax.ApplyIfFiniteState(
            jnp.int32(0), jnp.asarray(True), jnp.int32(0), inner.init(params)
        )

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        finite = all_finite(grads)
        in_a_row = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        total = jnp.where(
            finite, state.total_notfinite, optax.safe_increment(state.total_notfinite)
        )
        updates, inner_state = update_if(
            finite | (in_a_row > max_consecutive_errors),
            lambda inner_state: inner.update(grads, inner_state, params, **extra),
            state.inner_state,
        )
        return updates, optax.ApplyIfFiniteState(in_a_row, finite, total, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
