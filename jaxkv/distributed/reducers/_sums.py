"""Sums of dense and row-sparse values, over a list or over a mapped axis."""

import functools
import operator
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import PyTree, widen
from jaxkv.sparse import (
    RowSparse,
    as_flat,
    concatenate,
    entries,
    in_shape,
    is_row_sparse,
    no_entries,
)

Value = jax.Array | RowSparse


def allreduce(tree: PyTree, axis_name: Hashable, mean: bool = False) -> PyTree:
    """Sums a tree of dense and `RowSparse` values over an axis of `pmap` or `shard_map`.

    Dense floats are summed in float32 or wider, and rounded once. A `RowSparse` travels as rows:
    the result lists every device's entries, so the cost follows the batch and not the table.

    Args:
        tree: Each device's own values. None passes through.
        axis_name: The name of the mapped axis, or a tuple of names.
        mean: Whether to divide by the number of devices.

    Returns:
        A tree of the same kinds and float types, equal on all devices.

    Examples:
        >>> total = jax.vmap(lambda x: allreduce(x, "i"), axis_name="i")
        >>> total(jnp.array([1.0, 2.0])).tolist()
        [3.0, 3.0]
    """

    def reduce(leaf: Value) -> Value:
        if getattr(leaf, "dtype", None) == jax.dtypes.float0:  # An integer's gradient.
            return leaf
        leaf = leaf if is_row_sparse(leaf) else jnp.asarray(leaf)
        total = sum_over_axis(leaf, axis_name)
        if mean:
            total = total / lax.axis_size(axis_name)
        return total.astype(leaf.dtype) if jnp.issubdtype(leaf.dtype, jnp.inexact) else total

    return jax.tree.map(reduce, tree, is_leaf=is_row_sparse)


def sum_over_axis(value: Value, axis_name: Hashable) -> Value:
    """The sum of one value over an axis. A dense sum is left in float32 or wider."""
    if not isinstance(value, RowSparse):
        return lax.psum(widen(value), axis_name)
    if entries(flat := as_flat(value))[0].size == 0:
        return in_shape(no_entries(flat.shape, value.dtype), value.shape)
    # Gathering the leaves as they are keeps the count of entries that is stored with each id.
    return jax.tree.map(lambda leaf: gather_over_axis(leaf, axis_name), value)


def sum_list(values: Sequence[Value]) -> Value:
    """The sum of values of one shape: rows if all are sparse, else dense in float32 or wider."""
    dense = [widen(jnp.asarray(value)) for value in values if not isinstance(value, RowSparse)]
    sparse = [value for value in values if isinstance(value, RowSparse)]
    return functools.reduce(operator.add, dense + ([concatenate(sparse)] if sparse else []))


def gather_over_axis(array: jax.Array, axis_name: Hashable) -> jax.Array:
    """Joins all devices' arrays along their first axis, into a value typed as replicated."""
    if not _varying_axes(lax.axis_index(axis_name)):  # Nothing here tracks what is replicated.
        return lax.all_gather(array, axis_name, tiled=True)
    if shared := replicated_axes(array, axis_name):
        array = lax.pcast(array, shared, to="varying")
    return lax.all_gather(array, axis_name, tiled=True, to="invarying")


def replicated_axes(array: jax.Array, axis_name: Hashable) -> tuple[Hashable, ...]:
    """The parts of `axis_name` over which `shard_map` knows `array` to be the same."""
    return tuple(sorted(_varying_axes(lax.axis_index(axis_name)) - _varying_axes(array), key=str))


def _varying_axes(array: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(array).manual_axis_type.varying
