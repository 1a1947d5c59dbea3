"""The norm of a tree of gradients, and clipping by it."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import optax

from jaxkv.core import PyTree, sum_dtype, widen
from jaxkv.core.tracing import trusted, untrusted
from jaxkv.optim.core import factory
from jaxkv.optim.settings import Number
from jaxkv.optim.step import rounds, safe_divide, safe_sqrt
from jaxkv.sparse import (
    TOTALS,
    Gradient,
    RowSparse,
    RowStep,
    as_flat,
    gradient_leaves,
    is_owners_own,
    is_row_sparse,
    map_gradients,
    over_owners,
    visit_rows,
)

MEASURING = "measuring rows"
"""What `explain_kernels` calls a pass that only sums over rows."""


@trusted
def global_norm(updates: PyTree) -> jax.Array:
    """The Euclidean norm of all the gradients, with repeats summed first, in float32 or wider.

    Examples:
        >>> from jaxkv import RowSparse
        >>> float(global_norm(RowSparse([1, 1], [3.0, 4.0], shape=(5,))))
        7.0
    """
    totals = [jnp.zeros((), jnp.float32)] * 2  # Of what every device has, and of its own rows.
    leaves = list(map(as_flat, gradient_leaves(updates)))
    plain = (x for x in leaves if is_row_sparse(x) and not rounds.is_pending(x))
    by_row = iter(_squares_by_row(plain))
    for leaf in leaves:
        if rounds.is_pending(leaf):
            start = jnp.zeros((), jax.eval_shape(_squares, jnp.zeros((), leaf.dtype)).dtype)
            own = rounds.fold_rows(lambda x, own: own + _total(*_squares_by_row([x])), leaf, start)
        else:
            own = _total(next(by_row) if is_row_sparse(leaf) else _squares(leaf))
        totals[is_owners_own(own)] += own
    return safe_sqrt(totals[0] + over_owners(totals[1]))


def _squares_by_row(lists: Iterable[RowSparse]) -> list[jax.Array]:
    """For each list, the sum of squares of each merged row. A kernel stores no such row."""

    def squares(ids: jax.Array, sums: jax.Array, *_: None) -> tuple[jax.Array, None]:
        return jnp.sum(_squares(sums), axis=tuple(range(1, sums.ndim))), None

    steps = [RowStep(rows, None, None, squares) for rows in lists]
    return [own for own, _ in visit_rows(steps, MEASURING)]


def _squares(values: jax.Array) -> jax.Array:
    return (jnp.abs(widen(values)) * 1.0) ** 2  # Integers would wrap.


@jax.named_scope(TOTALS)
def _total(values: jax.Array) -> jax.Array:
    with untrusted():
        return jnp.sum(values)


@factory
def clip_by_global_norm(max_norm: Number) -> optax.GradientTransformation:
    """Scales all gradients alike so that their `global_norm` is at most `max_norm`.

    Narrow gradients come out as float32, since scaling them down could underflow. Placed before
    an optimizer, this sees gradients that are still multiplied by its `loss_scale`.
    """
    if max_norm is None:
        raise TypeError("max_norm must be a number of 0 or more, but got None.")

    @trusted
    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        norm = global_norm(updates)
        scale = jnp.where(norm <= max_norm, 1, safe_divide(max_norm, norm))

        def clip(leaf: Gradient) -> Gradient:
            dtype = sum_dtype(jnp.result_type(leaf.dtype, float))
            return leaf.astype(dtype) * scale.astype(dtype)

        return map_gradients(clip, updates), state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)
