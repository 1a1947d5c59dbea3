"""Reading and writing whole rows by id. Ids are in the internal form of `_ids`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv import kernels
from jaxkv.common import LARGE_TABLE, is_key

from ._cpu_loops import vectorized_gather


def per_row(column: jax.Array, like: jax.Array) -> jax.Array:
    """Appends axes to `column`, which has one value a row, so that it broadcasts to `like`."""
    return column.reshape(column.shape + (1,) * (like.ndim - column.ndim))


def as_table(array: Any, num_rows: int) -> Any:
    """A table as it is, or stacked tables that have so many rows in all as one table."""
    return array if len(array) == num_rows else array.reshape(num_rows, *array.shape[2:])


def take_rows(table: jax.Array, ids: jax.Array, vectorized: bool = False) -> jax.Array:
    """Reads rows. Padding reads the last row, which costs less than filling in zeros.

    `vectorized` is for the rows that an optimizer steps, whose gather XLA would leave scalar.
    """
    if table.shape[0] == 0:
        return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
    table, ids = jnp.asarray(table), jnp.asarray(ids)

    def take(table: jax.Array, ids: jax.Array) -> jax.Array:
        if ids.shape == (1,) and table.size >= LARGE_TABLE:
            # XLA makes a slice of one row, and may read that again after the table is written.
            return take(table, jnp.append(ids, 0))[:1]
        rows = table.at[ids].get(mode="clip", wrap_negative_indices=False)
        return vectorized_gather(rows, table.shape[1:]) if vectorized else rows

    if not kernels.is_stored(table.dtype):
        return take(table, ids)
    return kernels.run(kernels.LOOKING_UP, take, kernels.look_up, table, ids, is_lookup=True)


def put_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Overwrites rows, each listed at most once. Padding writes nothing."""
    table, ids = jnp.asarray(table), jnp.asarray(ids)

    def put(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return table.at[ids].set(rows.astype(table.dtype), mode="drop", wrap_negative_indices=False)

    def natively(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        bags, uses = kernels.Bags(rows), [kernels.Put()]
        return kernels.visit(kernels.Visit(len(table), ids, bags, [table], uses, sums=False))

    if not kernels.is_stored(table.dtype) or rows.shape != (ids.size, *table.shape[1:]):
        return put(table, ids, rows)
    return kernels.run("writing rows", put, natively, table, ids, rows, is_write=True)


def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Adds to rows in the table's own type. Padding adds nothing."""
    at = jnp.asarray(table).at[ids]
    return at.add(rows.astype(table.dtype), mode="drop", wrap_negative_indices=False)


@jax.jit
def zero_after(result: jax.Array) -> jax.Array:
    """A uint32 zero that XLA takes to depend on `result`.

    XLA copies an array unless what is written to it depends on all that was read from it.
    JAX 0.10 drops `lax.optimization_barrier` before it decides that.
    """
    first = result.ravel()[:1]
    return jnp.any(jnp.isnan(first) & (first == 0)).astype(jnp.uint32)


def after(ids: jax.Array, results: Sequence[Any]) -> jax.Array:
    """The same int32 ids, which XLA takes to depend on every number in `results`."""
    results = [x for x in results if isinstance(x, jax.core.Tracer)]
    return ids + _zero_after_all(
        [x for x in results if not is_key(x) and x.dtype != jax.dtypes.float0]
    )


@jax.jit
def _zero_after_all(results: list[jax.Array]) -> jax.Array:
    floats = (jnp.real(x).astype(jnp.float32) for x in results)
    return jnp.int32(sum(jnp.any(jnp.isnan(x) & (x == 0)).astype(jnp.int32) for x in floats))


def replace_rows(table: jax.Array, ids: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """`put_rows` for rows that were read as `old`.

    XLA copies the table unless what is written to it depends on what was read from it.
    """
    return put_rows(table, ids, jnp.where(per_row(ids < len(table), new), new, old))
