"""The operations that write rows to a table, and add rows to it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import is_narrow, ordering, widen
from jaxkv.kernels import reference
from jaxkv.kernels.core import Add, Backend, Declined, Put, Visit, is_stored
from jaxkv.kernels.reference import as_table

from ._lookups import take_rows
from ._merging import Entries, merge_and_sum
from ._primitive import Operation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Write:
    table: jax.Array
    entries: Entries


def put_rows(
    table: jax.Array | np.ndarray, ids: jax.Array | np.ndarray, rows: jax.Array
) -> jax.Array:
    """Overwrites rows, each listed at most once. Padding writes nothing."""
    return put_each([jnp.asarray(table)], jnp.asarray(ids), [rows])[0]


def put_each(
    tables: Sequence[jax.Array], ids: jax.Array, rows: Sequence[jax.Array]
) -> list[jax.Array]:
    """`put_rows` for the same ids of several tables. Like ones share one call of a kernel."""
    writes = [
        _Write(table, Entries(len(table), ids, own, is_distinct=True))
        if is_stored(table.dtype) and own.shape == (ids.size, *table.shape[1:])
        else None
        for table, own in zip(tables, rows, strict=True)
    ]
    together = iter(_put([write for write in writes if write]))
    return [
        next(together) if write else reference.put_rows(table, ids, own)
        for write, table, own in zip(writes, tables, rows, strict=True)
    ]


def replace_rows(table: jax.Array, ids: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """`put_rows` for rows that were read as `old`, so that XLA writes them after that read."""
    return put_rows(table, ids, ordering.replacing(old, new, ids < len(table)))


def add_entries(pairs: Sequence[tuple[jax.Array, Entries]]) -> list[jax.Array]:
    """Adds entries to each of some tables, and rounds each row once.

    A table may be a stack of tables, whose two row axes together have the entries' `num_rows`.
    """
    writes = [_Write(table, entries) for table, entries in pairs]
    together = iter(_add([write for write in writes if is_stored(write.table.dtype)]))
    return [next(together) if is_stored(x.table.dtype) else _added(x) for x in writes]


def add_rows(table: jax.Array | np.ndarray, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """`add_entries` for one table, a vector of ids and their rows."""
    return add_entries([(jnp.asarray(table), Entries(len(table), ids, rows))])[0]


def _added(write: _Write) -> jax.Array:
    entries, table = write.entries, as_table(write.table, write.entries.num_rows)
    if is_narrow(table.dtype):  # A scatter would round after every entry.
        [(plan, sums)] = merge_and_sum([entries])
        old = widen(take_rows(table, plan.ids))
        table = put_rows(table, plan.ids, old + sums.astype(old.dtype))
    else:
        given = entries.ids, entries.values
        table = reference.scatter_add(table, *given, is_distinct=entries.is_distinct)
    return table.reshape(write.table.shape)


def _visited(
    backend: Backend, writes: Sequence[_Write], use: Put | Add
) -> list[jax.Array | Declined]:
    visits = [
        Visit(x.num_rows, x.ids, x.shortest, [write.table], [use], is_distinct=x.is_distinct)
        for write in writes
        for x in [write.entries]
    ]
    return [x if isinstance(x, Declined) else x[0] for x in backend.visit(visits)]


def _type_of_table(write: _Write) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(write.table.shape, write.table.dtype)


_put: Operation[_Write, jax.Array] = Operation(
    name=lambda _: "writing rows",
    types=_type_of_table,
    reference=lambda writes: [
        reference.put_rows(x.table, x.entries.ids, x.entries.values) for x in writes
    ],
    native=lambda backend, writes, _: _visited(backend, writes, Put(1, 0)),
    table=lambda write: write.table,  # XLA would copy a reshaped one for a kernel.
)
_add: Operation[_Write, jax.Array] = Operation(
    name=lambda _: "adding rows",
    types=_type_of_table,
    reference=lambda writes: list(map(_added, writes)),
    native=lambda backend, writes, _: _visited(backend, writes, Add(1, 0)),
)
