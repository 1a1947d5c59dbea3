"""The kernels that visit each distinct row once, and do with it what a traced function says."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ._calls import (
    MERGE_BYTES,
    Call,
    as_flags,
    as_numbers,
    call_together,
    checked_width,
    flat_ids,
    is_stored,
    source_of,
)
from ._expressions import Expression, Translator
from ._switch import Declined, note
from ._visitor import Store, Table, Visitor


class Bags(NamedTuple):
    """Entries that may share rows: entry `i` is `values[sources[i]] * factors[i]`."""

    values: jax.Array
    sources: jax.Array | None = None
    factors: jax.Array | None = None


class Merged(NamedTuple):
    """A result that lists the merged rows. Padding has zeros, or as an id the number of rows."""

    output: int = 0


class Put(NamedTuple):
    """A result that replaces the rows of one of the tables, in place."""

    output: int = 0
    table: int = 0


class Add(NamedTuple):
    """A result that is added to the rows of one of the tables, in place."""

    output: int = 0
    table: int = 0


class Visit(NamedTuple):
    """Sums a table's entries by id, and calls a function on each distinct row.

    Attributes:
        num_rows: The rows of each table.
        ids: The id of each entry.
        entries: Their values.
        tables: The arrays whose rows the function reads or writes. Stacked tables have them along
            two axes, since XLA copies what is reshaped for a kernel inside a `cond`.
        uses: The results, each made from an output of the function. None gives None.
        program: The traced function of `constants`, the merged ids, their sums, and the rows of
            each table, in blocks of `min(len(ids), num_rows)` rows. By default it gives the sums.
        constants: Its first arguments.
        sums: Whether the entries of one id are summed. Otherwise the last one counts.
    """

    num_rows: int
    ids: jax.Array
    entries: Bags
    tables: Sequence[jax.Array]
    uses: Sequence[Merged | Put | Add | None]
    program: Any = None
    constants: Sequence[Any] = ()
    sums: bool = True


def visit(visit: Visit) -> jax.Array:
    """The result of a visit that has one."""
    [[result]] = call_together([_call_for(visit)])
    return result


def visit_those_that_can(name: str, visits: Sequence[Visit]) -> list[list[Any] | None]:
    """The results of each visit, or None if it declines. If all do, so does this."""
    calls: dict[int, Call] = {}
    reasons = []
    for index, visit in enumerate(visits):
        try:
            calls |= {index: _call_for(visit)} if any(visit.uses) else {}
        except Declined as reason:
            reasons.append(str(reason))
            note(name, str(reason))
    if reasons and not calls:
        raise Declined(reasons[0])
    results = dict(zip(calls, map(iter, call_together(list(calls.values()))), strict=True))
    return [
        [use and next(results[index]) for use in visit.uses] if index in results else None
        for index, visit in enumerate(visits)
    ]


def _row_shape(table: jax.Array, num_rows: int) -> tuple[int, ...]:
    for axes in 1, 2:
        if math.prod(table.shape[:axes]) == num_rows:
            return table.shape[axes:]
    raise Declined("the table's state has other rows")


def _call_for(visit: Visit) -> Call:
    values, sources, factors = visit.entries
    width = checked_width(values.shape[1:], visit.ids, values, *visit.tables)
    if not visit.num_rows:
        raise Declined("the table is empty")
    translator = Translator(min(visit.ids.size, visit.num_rows), values.shape[1:])

    def rows_of(table: jax.Array) -> Expression:
        varies = translator.varies((translator.size, *_row_shape(table, visit.num_rows)))
        load = (
            "load_one({source} + id)"
            if varies == "by row"
            else "load({source} + id * kWidth, chunk)"
        )
        return Expression(load, table.dtype.name, varies, source=Table(table))

    ids = Expression("splat_bits(uint32_t(id))", "int32", "by row")
    sums = Expression("sums[chunk]", "float32", "by column")
    sums = sums if width > 1 else Expression("sums[0]", "float32", "by row")
    rows = [rows_of(table) for table in visit.tables]
    uses = [use for use in visit.uses if use is not None]
    outputs: list[Any] = [
        (sums, jax.ShapeDtypeStruct((translator.size, *values.shape[1:]), jnp.float32))
    ]
    if visit.program is not None:
        results = translator.results(visit.program, [*visit.constants, ids, sums, *rows])
        outputs = list(zip(results, visit.program.out_avals, strict=True))

    operands = [None, flat_ids(visit.ids, visit.num_rows), *jax.tree.leaves(visit.entries)]
    stores: list[Store] = []
    visitor, types, aliases = Visitor(operands, visit.num_rows), [], {}
    for use in uses:
        output, like = outputs[use.output]
        value, index = translator.expression(output, like), "place"
        if not isinstance(use, Merged):
            like, index = visit.tables[use.table], "id"
            aliases[visitor.position(like)] = len(stores)
        elif not is_stored(like.dtype) and value is not ids:
            raise Declined(f"the rule gives {like.dtype}")
        if isinstance(use, Add):
            value = Expression(
                "{0} + {1}", "float32", rows[use.table].varies, (rows[use.table], value)
            )
        row = like.shape[1:] if isinstance(use, Merged) else _row_shape(like, visit.num_rows)
        is_wide = translator.varies((translator.size, *row)) == "by column"
        stores.append(Store(value, like.dtype.name, is_wide, index))
        types.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
    body = visitor.source(stores)
    operands[0] = as_numbers(*visitor.numbers)
    options = as_flags(sources is not None, factors is not None, visit.sums)
    function = f"visit<{values.dtype.name}, {options}, Visitor>"
    cost = MERGE_BYTES + width * values.dtype.itemsize + visitor.bytes_per_row
    lists = as_flags(any(isinstance(use, Merged) for use in uses))
    kernel = f"{len(operands)}, {len(stores)}, {cost}, true, {lists}, {function}"
    return Call(source_of("visit.h", width, kernel, body), operands, types, aliases)
