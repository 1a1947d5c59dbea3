"""The launch that looks up the rows and bags of all tables of one width. See `native/lookup.h`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core import ordering
from jaxkv.kernels.core import (
    FLOATS,
    IDS,
    Declined,
    Lookup,
    Signature,
    array_of,
    as_flags,
    attempt,
    checked_width,
    flat_ids,
    pitch_of,
)

from ._launches import CudaKernel, Loaded, Module, Share, joined, plan_launches, starts_of
from ._targets import Target

_SHARED = IDS, FLOATS, IDS
_SINGLE, _EVEN, _RAGGED = range(3)
_TABLE_NUMBERS = 8
# A bag has one group, so with fewer and longer ones most of a GPU would wait for a few warps.
_FEW_BAGS, _LONG_BAG = 512, 256


def look_up(target: Target, lookups: Sequence[Lookup]) -> list[jax.Array | Declined]:
    results: list[Any] = [attempt(_checked, lookup) for lookup in lookups]
    launches = plan_launches(
        target, results, _kind, _module, lambda x: (max(x.ids.size, _count_bags(x)), 0)
    )
    for loaded, members in launches:
        made = _launch(target, loaded, [lookups[index] for index in members])
        for index, rows in zip(members, made, strict=True):
            results[index] = rows
    return results


def _checked(lookup: Lookup) -> Lookup:
    checked_width(lookup.row_shape, lookup.num_rows, lookup.ids, lookup.table, lookup.type)
    if lookup.appendix is not None:
        raise Declined("the table is in two arrays")
    if (bags := _count_bags(lookup)) < _FEW_BAGS and lookup.ids.size > bags * _LONG_BAG:
        raise Declined("the bags are few and long")
    return lookup


def _kind(lookup: Lookup) -> tuple[int, str, tuple[str, int], tuple[str, int]]:
    """Its width, its pitch, and the types of its table and its result."""
    table = lookup.table.dtype.name, array_of(lookup.table).ndim
    result = lookup.type.dtype.name, 1 + len(lookup.row_shape)
    return math.prod(lookup.row_shape), pitch_of(lookup.table), table, result


def _count_bags(lookup: Lookup) -> int:
    return math.prod(lookup.bags_shape)


def _weigh(lookups: Sequence[Lookup]) -> bool:
    return any(lookup.factors is not None for lookup in lookups)


def _module(lookups: Sequence[Lookup]) -> Module:
    width, pitch, table, result = _kind(lookups[0])
    function = f"look_up<{table[0]}, {pitch}, {as_flags(_weigh(lookups))}>"
    types = Signature(_SHARED, (table,)), Signature((), (result,))
    return Module("lookup.h", width, (CudaKernel("look_up", function, *types, _TABLE_NUMBERS),))


def _launch(target: Target, loaded: Loaded, lookups: Sequence[Lookup]) -> list[jax.Array]:
    ids = [flat_ids(x.ids, x.num_rows) for x in lookups]
    factors = [
        jnp.ones(x.ids.size, jnp.float32) if x.factors is None else x.factors
        for x in (lookups if _weigh(lookups) else ())
    ]
    offsets: list[jax.Array] = []
    shares = []
    for x, first_id in zip(lookups, starts_of(map(len, ids)), strict=False):
        groups = bags = _count_bags(x)
        if x.offsets is not None:
            layout = _RAGGED, sum(map(len, offsets))
            offsets.append(flat_ids(x.offsets, x.ids.size))
        elif bags == x.ids.size and x.factors is None and x.type.dtype == x.table.dtype:
            layout, groups = (_SINGLE, 1), -(-bags // loaded.module.in_flight)
        else:
            layout = _EVEN, x.ids.shape[-1]
        fill = x.fill is not None, x.fill_bits
        shares.append(Share(groups, [bags, first_id, x.ids.size, x.num_rows, *layout, *fill]))
    if target.platform == "cpu":  # On a GPU, `reads_late` keeps the table in place.
        awaited = [x.after for x in lookups if x.after is not None]
        ids += [ordering.word_after(x).view(jnp.int32) for x in awaited]
    operands = [joined(ids, "int32"), joined(factors, "float32"), joined(offsets, "int32")]
    operands += [array_of(x.table) for x in lookups]
    types = [jax.ShapeDtypeStruct((_count_bags(x), *x.row_shape), x.type.dtype) for x in lookups]
    tables = [len(_SHARED) + i for i, x in enumerate(lookups) if x.num_rows > x.ids.size]
    return loaded.launch("look_up", shares, operands, types, tables=tables)
