"""Measuring what a table's rows are like, and blanking those that no id owns.

Each is one pass over the table, in chunks, before the first step that uses it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core import PyTree, Shaped, by_name
from jaxkv.sparse import MAX_ROWS
from jaxkv.tables import DeviceTable

_SAMPLES, _CHUNK = 4096, 2**18  # Rows, and elements.


class RowRange(NamedTuple):
    """Some consecutive rows of a table, with the ids of a sample or with the row to give them."""

    start: Any
    stop: Any
    detail: Any

    @classmethod
    def sampled(cls, start: int, stop: int, num_rows: int) -> "RowRange":
        ids = np.linspace(start, stop, min(num_rows, _SAMPLES), endpoint=False)
        return cls(np.int32(start), np.int32(stop), ids.astype(np.int32))


def measured(table: DeviceTable, spans: Mapping[str, RowRange]) -> tuple[DeviceTable, Any]:
    """The table as it is, and for each span its sample and whether all its rows are the same."""

    def of(name: str, span: RowRange) -> tuple[jax.Array, jax.Array]:
        sample = table.stored_rows(name, span.detail)[0]

        def compare(ids: jax.Array, is_constant: jax.Array) -> jax.Array:
            rows = table.stored_rows(name, jnp.minimum(ids, span.stop - 1))[0]
            return is_constant & jnp.all(rows == sample[:1])

        return sample, _in_chunks(by_name(table.types)[name], span, compare, jnp.asarray(True))

    return table, {name: of(name, span) for name, span in spans.items()}


def blanked(table: DeviceTable, spans: Mapping[str, RowRange]) -> tuple[DeviceTable, None]:
    """The table with each span's rows, and their optimizer state, started from its one row."""
    for name, span in spans.items():

        def reset(
            ids: jax.Array, table: DeviceTable, name: str = name, span: RowRange = span
        ) -> DeviceTable:
            rows = lax.broadcast(jnp.asarray(span.detail), ids.shape)
            return table.reset(name, jnp.where(ids < span.stop, ids, MAX_ROWS), rows)

        table = _in_chunks(by_name(table.types)[name], span, reset, table)
    return table, None


def _in_chunks(
    like: Shaped, span: RowRange, function: Callable[[jax.Array, Any], Any], carry: PyTree
) -> PyTree:
    size = min(like.shape[0], max(1, _CHUNK // max(1, math.prod(like.shape[1:]))))

    def turn(chunk: jax.Array, carry: PyTree) -> PyTree:
        return function(span.start + chunk * size + lax.iota(jnp.int32, size), carry)

    return lax.fori_loop(jnp.int32(0), -((span.start - span.stop) // size), turn, carry)
