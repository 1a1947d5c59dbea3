"""The kernels that are the same for every rule. Each raises `Declined` for what it cannot do."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._calls import (
    MERGE_BYTES,
    Call,
    as_flags,
    as_numbers,
    call_together,
    checked_width,
    flat_ids,
    source_of,
)

LOOKING_UP, MERGING = "looking up rows", "finding repeated ids"


def look_up(
    table: jax.Array,
    ids: jax.Array,
    fill: Any = None,
    factors: jax.Array | None = None,
    pools: bool = False,
) -> jax.Array:
    """The rows `ids`; or if it `pools`, their float32 sums over the last axis, times `factors`.

    An id out of range reads `fill`, or if that is None the nearest row.
    """
    width, dtype = checked_width(table.shape[1:], ids, table), table.dtype.name
    operands = [
        as_numbers(len(table), np.float32(0 if fill is None else fill).view(np.uint32)),
        flat_ids(ids, len(table)),
    ]
    operands += [table] if factors is None else [table, factors.reshape(-1)]
    result = "float32" if pools else dtype
    shape = ids.shape[:-1] if pools else ids.shape
    options = as_flags(fill is not None, pools, factors is not None)
    cost = max(width * table.dtype.itemsize, 64) * (1 if pools else 2)
    kernel = f"{len(operands)}, 1, {cost}, false, false, look_up<{dtype}, {result}, {options}>"
    like = jax.ShapeDtypeStruct((math.prod(shape), *table.shape[1:]), result)
    [[rows]] = call_together([Call(source_of("lookup.h", width, kernel), operands, [like], {})])
    return rows.reshape(shape + table.shape[1:])


def merge(ids: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """The ids of the merged list, and each entry's place in it."""
    checked_width((), ids)
    source = source_of("merge.h", 1, f"2, 2, {MERGE_BYTES // 4}, true, true, write_merge")
    types = [
        jax.ShapeDtypeStruct((size,), jnp.int32) for size in (min(len(ids), num_rows), len(ids))
    ]
    [[merged, places]] = call_together([Call(source, [as_numbers(num_rows), ids], types, {})])
    return merged, ids if num_rows <= len(ids) else places
