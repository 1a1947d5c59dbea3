"""Calls of the kernels that look rows up and that merge ids. Neither depends on a rule."""

import math

import jax
import jax.numpy as jnp

from jaxkv.core import AnyArray, ordering
from jaxkv.kernels.core import (
    FLOATS,
    IDS,
    WORDS,
    Lookup,
    array_of,
    as_flags,
    checked_width,
    flat_ids,
    pitch_of,
)

from ._calls import MERGE_BYTES, Call, CpuKernel, as_numbers


def call_to_look_up(lookup: Lookup) -> Call:
    table, ids, num_rows = lookup.table, lookup.ids, lookup.num_rows
    width = checked_width(lookup.row_shape, num_rows, ids, table, lookup.type)
    operands: list[AnyArray] = [as_numbers(num_rows, lookup.fill_bits)]
    operands += [flat_ids(ids, num_rows), array_of(table)]
    declared = [WORDS, IDS, (table.dtype.name, array_of(table).ndim)]
    weighs, is_ragged = lookup.factors is not None, lookup.offsets is not None
    if lookup.factors is not None:
        operands.append(lookup.factors.reshape(-1))
        declared.append(FLOATS)
    if lookup.offsets is not None:
        operands.append(flat_ids(lookup.offsets, ids.size))
        declared.append(IDS)
    if lookup.appendix is not None:
        operands.append(lookup.appendix)
        declared.append((table.dtype.name, lookup.appendix.ndim))
    # An operand of its own: XLA would wake threads to join it to the numbers.
    operands.append(as_numbers(0) if lookup.after is None else ordering.word_after(lookup.after))
    declared.append(WORDS)
    rows = jax.ShapeDtypeStruct(
        (math.prod(lookup.bags_shape), *lookup.row_shape), lookup.type.dtype
    )
    fills, has_appendix = lookup.fill is not None, lookup.appendix is not None
    options = as_flags(fills, lookup.pools, weighs, is_ragged, has_appendix)
    function = f"look_up<{table.dtype.name}, {rows.dtype.name}, {pitch_of(table)}, {options}>"
    cost = max(width * table.dtype.itemsize, 64) * (1 if lookup.pools else 2)
    kernel = CpuKernel("lookup.h", function, declared, [(rows.dtype.name, rows.ndim)], width, cost)
    return Call(kernel, operands, [rows], tables=[2] * (num_rows > ids.size))


def call_to_merge(ids: jax.Array, num_rows: int) -> Call:
    checked_width((), num_rows, ids)
    kernel = CpuKernel("merge.h", "write_merge", [WORDS, IDS], [IDS, IDS])
    kernel = kernel._replace(bytes_per_id=MERGE_BYTES // 4, entries="kMerged", lists=True)
    sizes = min(len(ids), num_rows), len(ids)
    types = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes]
    return Call(kernel, [as_numbers(num_rows), ids], types)
