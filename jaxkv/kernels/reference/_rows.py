"""Reading and writing whole rows by id."""

import math

import jax
import jax.numpy as jnp

from jaxkv.core import LARGE_TABLE
from jaxkv.kernels.core import Lookup

from ._cpu_loops import vectorized_gather
from ._scatter import scatter_add, segments_of


def per_row(column: jax.Array, like: jax.Array) -> jax.Array:
    """Appends axes to `column`, which has one value a row, so that it broadcasts to `like`."""
    return column.reshape(column.shape + (1,) * (like.ndim - column.ndim))


def as_table(array: jax.Array, num_rows: int) -> jax.Array:
    """Flattens the two row axes of a stack of `num_rows` rows in all. A table is unchanged."""
    return array if len(array) == num_rows else array.reshape(num_rows, *array.shape[2:])


def look_up(lookup: Lookup) -> jax.Array:
    if lookup.as_written is not None:
        rows = lookup.as_written(lookup.table, *lookup.indices)
    elif lookup.appendix is not None:
        table, ids = jnp.asarray(lookup.table), lookup.ids
        further = take_rows(lookup.appendix, ids - len(table), lookup.fill)
        is_own = per_row(ids < len(table), further)
        rows = jnp.where(is_own, take_rows(table, ids, lookup.fill), further)
    else:
        table = jnp.asarray(lookup.table).reshape(lookup.num_rows, *lookup.row_shape)
        rows = take_rows(table, lookup.ids, lookup.fill)
    rows = vectorized_gather(rows, lookup.row_shape) if lookup.is_vectorized else rows
    if not lookup.pools:
        return rows
    rows = rows.astype(jnp.float32)
    rows = rows if lookup.factors is None else rows * per_row(lookup.factors, rows)
    if lookup.offsets is None:
        return jnp.sum(rows, axis=lookup.ids.ndim - 1)
    zeros = jnp.zeros(lookup.type.shape, jnp.float32)
    return scatter_add(zeros, segments_of(lookup.offsets, len(rows)), rows, lookup.offsets)


def take_rows(table: jax.Array, ids: jax.Array, fill: float | None = None) -> jax.Array:
    """An id out of range reads `fill`, or if that is None the nearest row."""
    if ids.shape == (1,) and math.prod(table.shape) >= LARGE_TABLE:
        # XLA makes a slice of one row, and may read that again after the table is written.
        return take_rows(table, jnp.append(ids, 0), fill)[:1]
    mode = "clip" if fill is None else "fill"
    return table.at[ids].get(mode=mode, fill_value=fill, wrap_negative_indices=False)


def put_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[ids].set(rows.astype(table.dtype), mode="drop", wrap_negative_indices=False)
