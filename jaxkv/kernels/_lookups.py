"""The operation that looks rows up, and pools bags of them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import LARGE_TABLE
from jaxkv.kernels import reference
from jaxkv.kernels.core import Backend, Declined, Lookup, array_of, is_stored

from ._primitive import Operation

LOOKING_UP, POOLING = "looking up rows", "pooling bags"


def _natively(backend: Backend, lookups: Sequence[Lookup]) -> list[jax.Array | Declined]:
    return [
        rows if isinstance(rows, Declined) else rows.reshape(lookup.type.shape)
        for lookup, rows in zip(lookups, backend.look_up(lookups), strict=True)
    ]


def _with_own_gather(lookup: Lookup) -> Lookup:
    """Offers a kernel the same lookup in plain JAX, to wait for.

    A program may compute its loss a second time, outside `jaxkv.grad`. Nothing else orders that
    read before the step's write.
    """
    if lookup.as_written is None or lookup.table.size < LARGE_TABLE or not lookup.ids.size:
        return lookup
    rows = lookup.as_written(lookup.table, *lookup.indices)
    # Several devices each wait for a number of their own ids.
    return dataclasses.replace(lookup, after=rows[(..., *[0] * len(lookup.row_shape))])


look_up: Operation[Lookup, jax.Array] = Operation(
    name=lambda lookup: POOLING if lookup.pools else LOOKING_UP,
    types=lambda lookup: lookup.type,
    reference=lambda lookups: list(map(reference.look_up, lookups)),
    native=lambda backend, lookups, _: _natively(backend, list(map(_with_own_gather, lookups))),
    table=lambda lookup: array_of(lookup.table),
    only_reads=True,
)
look_up_unordered = dataclasses.replace(
    look_up, native=lambda backend, lookups, _: _natively(backend, lookups), is_unordered=True
)
"""`look_up` for rows on which no later write to their table need depend."""


def take_rows(
    table: jax.Array | np.ndarray, ids: jax.Array | np.ndarray, vectorized: bool = False
) -> jax.Array:
    """Reads rows. Padding reads the nearest row, which costs less than filling in zeros.

    `vectorized` helps XLA to emit vector code for the gather on a CPU. Optimizers' steps use it.
    """
    if table.shape[0] == 0:
        return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
    lookup = Lookup(jnp.asarray(table), jnp.asarray(ids), is_vectorized=vectorized)
    return look_up([lookup])[0] if is_stored(table.dtype) else reference.look_up(lookup)
