"""Skipping steps whose gradients are not finite."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.core import PyTree, check_count, map_nodes, widen
from jaxkv.core.tracing import trusted
from jaxkv.optim.analysis import checked_update
from jaxkv.optim.core import factory
from jaxkv.optim.settings import check_transformation
from jaxkv.optim.step import PendingRows, rounds, update_if
from jaxkv.sparse import (
    TOTALS,
    FinalArray,
    RowSparse,
    as_flat,
    gradient_leaves,
    is_row_sparse,
    listed,
    over_owners,
    parts_of,
    provenance_of,
    refuse_final,
    with_provenance,
)


@trusted
def all_finite(grads: PyTree) -> jax.Array:
    """Whether a tree of gradients holds no NaN and no infinity. Padding does not count."""
    finite, flags = jnp.asarray(True), []
    for leaf in map(as_flat, gradient_leaves(grads)):
        if rounds.is_pending(leaf):
            finite = rounds.fold_rows(lambda rows, ok: ok & _finite_entries(rows), leaf, finite)
        elif is_row_sparse(leaf):
            flags += _flags_of(leaf)
        else:
            with jax.named_scope(TOTALS):
                finite &= jnp.all(jnp.isfinite(leaf))
    return over_owners(finite & _all_of(flags))


def _all_of(flags: list[jax.Array]) -> jax.Array:
    """Whether all flags are true.

    Arrays of one shape are combined first, since on a mesh each reduction is a collective.
    """
    by_shape: dict[tuple[int, ...], Any] = {}
    for own in flags:
        by_shape[own.shape] = own & by_shape.get(own.shape, True)
    return functools.reduce(operator.and_, map(jnp.all, by_shape.values()), jnp.asarray(True))


def _finite_entries(rows: RowSparse) -> jax.Array:
    return _all_of(_flags_of(rows))


def _flags_of(rows: RowSparse) -> list[jax.Array]:
    """For each entry, whether it is finite or padding."""
    ids, (values, sources, factors) = listed(rows)
    if sources is None and factors is None:
        flags = [(x.ids, _finite_rows(x.values, x.ids.ndim)) for x in parts_of(rows)]
    elif factors is None:
        flags = [(ids, _finite_rows(values)[sources])]
    else:  # A bag's row stays finite if its largest number does.
        largest = jnp.max(jnp.abs(values), axis=tuple(range(1, values.ndim)), initial=0)
        flags = [(ids, _finite_rows(values)[sources] & jnp.isfinite(largest[sources] * factors))]
    return [finite | (ids < 0) | (ids >= rows.shape[0]) for ids, finite in flags]


def _finite_rows(values: jax.Array, num_axes: int = 1) -> jax.Array:
    """Whether each row is finite. On a CPU, a product is far quicker than reducing booleans."""
    width = math.prod(values.shape[num_axes:])
    rows = values.reshape(*values.shape[:num_axes], width)
    rows = rows.astype(jnp.result_type(widen(values), float))
    # Small enough that finite numbers cannot add up to infinity.
    weights = jnp.full(width, 2.0 ** -(width.bit_length() + 1), rows.dtype)
    return jnp.isfinite(jnp.tensordot(rows, weights, 1, precision="highest"))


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

    def init(params: PyTree) -> optax.ApplyIfFiniteState:
        return optax.ApplyIfFiniteState(
            jnp.int32(0), jnp.asarray(True), jnp.int32(0), inner.init(params)
        )

    @trusted
    def update(
        grads: PyTree, state: optax.ApplyIfFiniteState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        inner_update = functools.partial(inner.update, **extra)
        for grad in jax.tree.leaves(grads, lambda node: isinstance(node, FinalArray)):
            refuse_final(grad)  # The optimizer that made it would keep the step that is skipped.
        grads, finite = _with_finiteness(grads)
        in_a_row = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        total = state.total_notfinite
        total = jnp.where(finite, total, optax.safe_increment(total))

        @trusted
        def step(carried: tuple[PyTree, PyTree]) -> tuple[PyTree, tuple[PyTree, PyTree]]:
            inner_state, traced = carried
            updates, inner_state, used = rounds.update_in_place(
                lambda grads: checked_update(inner_update, grads, inner_state, params),
                _with_pending(grads, traced),
            )
            return updates, (inner_state, _pending_among(used))

        # Accumulated rows pass through as state does, since their update is written over them.
        updates, (inner_state, _) = update_if(
            finite | (in_a_row > max_consecutive_errors),
            step,
            (state.inner_state, _pending_among(grads)),
        )
        return updates, optax.ApplyIfFiniteState(in_a_row, finite, total, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _with_finiteness(grads: PyTree) -> tuple[PyTree, jax.Array]:
    """Writes accumulated rows back as it reads them, or XLA would copy them for the `cond`."""
    pending = _pending_among(grads)
    finite = all_finite(_with_pending(grads, [None] * len(pending)))
    for i, rows in enumerate(pending):
        new, finite = rounds.map_rows(lambda x, ok: (x, ok & _finite_entries(x)), rows, finite)
        pending[i] = with_provenance(new, provenance_of(rows))
    return _with_pending(grads, pending), over_owners(finite)


def _pending_among(grads: PyTree) -> list[Any]:
    return list(filter(rounds.is_pending, jax.tree.leaves(grads, is_row_sparse)))


def _with_pending(grads: PyTree, others: list[Any]) -> PyTree:
    """`grads` with `others` in place of `_pending_among(grads)`."""
    rest = iter(others)
    return map_nodes(PendingRows, lambda _: next(rest), grads)
