"""The graph of a visit: what it does with one row, and where it stores the results."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.core import Shaped

from ._calls import checked_width, is_stored
from ._lines import KernelTable, array_of, pitch_of
from ._nodes import Node
from ._switch import Declined
from ._translator import Translator
from ._work import Add, Merged, Visit


class Store(NamedTuple):
    """One result of a visit.

    `value` is written at the row's id in `table`, or, if that is None, at the row's place in a
    merged list. `is_wide` says whether it has a number for each column, and not one for the row.
    """

    value: Node
    type: jax.ShapeDtypeStruct
    is_wide: bool
    table: KernelTable | None

    @property
    def offset(self) -> str:
        """The C++ for how far into its result a row is written."""
        if self.table is None:
            return "place * kWidth" if self.is_wide else "place"
        return f"id * {pitch_of(self.table)}" if self.is_wide else "id"


class RowGraph(NamedTuple):
    """What a visit does with one row of `width` numbers."""

    width: int
    stores: list[Store]

    @property
    def lists(self) -> bool:
        """Whether a result is a merged list."""
        return any(store.table is None for store in self.stores)


def row_graph(visit: Visit) -> RowGraph:
    """The graph of a visit. Raises `Declined` if its function is not one of single rows."""
    values, num_rows = visit.entries.values, visit.num_rows
    width = checked_width(values.shape[1:], num_rows, visit.ids, values)
    translator = Translator(visit.size, values.shape[1:])

    def rows_of(table: KernelTable) -> Node:
        varies = translator.varies((visit.size, *_row_shape(table, num_rows)))
        _check_type(table.dtype.name, varies, "the rows are")
        return Node("table", table.dtype.name, varies, source=table)

    ids = Node("id", "int32", "by row")
    sums = Node("sums", "float32", "by column" if width > 1 else "by row")
    rows = [rows_of(table) for table in visit.tables]
    outputs: list[Any] = [ids, sums]
    types = [jax.ShapeDtypeStruct((visit.size,), jnp.int32)]
    types += [jax.ShapeDtypeStruct((visit.size, *values.shape[1:]), jnp.float32)]
    if visit.program is not None:
        listed = [translator.node(x, x) for x in visit.listed]
        counts = [Node("count", "int32", "by row")] * visit.counts_entries
        inputs = [*visit.constants, *listed, ids, sums, *counts, *rows]
        outputs = translator.results(visit.program, inputs)
        types = visit.program.out_avals

    stores = []
    for use in visit.uses:
        like: Shaped = types[use.output]
        table = None
        value = translator.node(outputs[use.output], like)
        if isinstance(use, Merged):
            varies = translator.varies(like.shape)
            _check_type(like.dtype.name, varies, "the rule gives")
        else:
            old = rows[use.table]
            like, table, varies = array_of(old.source), old.source, old.varies
            value = Node("add", "float32", varies, (old, value)) if isinstance(use, Add) else value
        if value.dtype != like.dtype and not (is_stored(value.dtype) and is_stored(like.dtype)):
            raise Declined(f"the rule gives {value.dtype} for rows of {like.dtype}")
        own = jax.ShapeDtypeStruct(like.shape, like.dtype)
        stores.append(Store(value, own, varies == "by column", table))
    return RowGraph(width, stores)


def _check_type(dtype: str, varies: str, subject: str) -> None:
    """Kernels read and write rows of floats, and a single 32-bit integer for each row."""
    if not is_stored(dtype) and (dtype not in ("int32", "uint32") or varies != "by row"):
        raise Declined(f"{subject} {dtype}")


def _row_shape(table: KernelTable, num_rows: int) -> tuple[int, ...]:
    for axes in 1, 2:
        if math.prod(table.shape[:axes]) == num_rows:
            return table.shape[axes:]
    raise Declined("the table's state has other rows")
