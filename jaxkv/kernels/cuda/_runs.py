"""Sorting the entries of all tables at once, and merging their ids. See `native/runs.h`."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.kernels.core import (
    IDS,
    WORDS,
    Declined,
    Signature,
    attempt,
    checked_width,
    is_listed_by_id,
)

from ._launches import CudaKernel, Module, Share, joined, plan_launches, starts_of, within_limits
from ._targets import Target

SORTED = WORDS, IDS  # The keys and the items.
NUMBERS = 7  # How many settings `Runs.numbers` gives for each table.


class TableIds(NamedTuple):
    """One table's part of a sort.

    Attributes:
        ids: A vector of int32.
        num_rows: The rows of the table.
        num_values: The rows of values that the entries share.
        items: What the sort moves with each id. By default its position.
    """

    ids: jax.Array
    num_rows: int
    num_values: int = 0
    items: jax.Array | None = None

    @property
    def size(self) -> tuple[int, int]:
        """How many entries it has, and how many sort keys it takes up, with one for padding."""
        return len(self.ids), self.num_rows + 1


class Runs(NamedTuple):
    """The sorted entries of one launch's tables, which start at `begin` in `keys` and `items`.

    A key is an id plus its table's item of `first_keys`. The entries of one key form a run.
    """

    keys: jax.Array
    items: jax.Array
    begin: int
    id_lists: Sequence[TableIds]
    first_keys: Sequence[int]

    @property
    def num_entries(self) -> int:
        return sum(len(table.ids) for table in self.id_lists)

    def numbers(self, first_tiles: Sequence[int] = ()) -> list[list[int]]:
        """The settings of each table, in the order of `TableNumber` in `native/runs.h`."""
        firsts = starts_of(len(table.ids) for table in self.id_lists)
        each = zip(
            self.id_lists, firsts, self.first_keys, first_tiles or [0] * len(firsts), strict=False
        )
        return [
            [self.begin + first, first, len(own.ids), key, own.num_rows, own.num_values, tile]
            for own, first, key, tile in each
        ]

    def shares(self, groups: Callable[[int], int], numbers: Sequence[list[int]]) -> list[Share]:
        """Each table's share of a launch. `groups` maps its count of entries to groups of lanes."""
        pairs = zip(self.id_lists, numbers, strict=True)
        return [Share(groups(len(table.ids)), own) for table, own in pairs]


def sorted_together(launches: Sequence[Sequence[TableIds]]) -> list[Runs]:
    """The runs of each launch. All share one sort, unless their keys would not fit in 32 bits."""
    found = []
    for part in within_limits(launches, lambda own: np.sum([x.size for x in own], 0).tolist()):
        id_lists = [table for own in part for table in own]
        keys, _, _, _, first_keys = as_listed(id_lists)
        items = [lax.iota(jnp.int32, len(x.ids)) if x.items is None else x.items for x in id_lists]
        keys, in_order = lax.sort_key_val(keys, joined(items, "int32"), is_stable=True)
        begins = starts_of(len(table.ids) for table in id_lists)
        for own, first in zip(part, starts_of(map(len, part)), strict=False):
            found.append(Runs(keys, in_order, begins[first], own, first_keys[first:]))
    return found


def as_listed(id_lists: Sequence[TableIds]) -> Runs:
    """The keys in the order of the ids, with no items. That is enough if no row is listed twice."""
    first_keys = starts_of(table.num_rows + 1 for table in id_lists)
    ids = joined([table.ids for table in id_lists], "int32").astype(jnp.uint32)
    # The keys are computed after joining. Table by table, one fusion would need too many operands.
    ends = np.cumsum([len(table.ids) for table in id_lists[:-1]], dtype=np.int32)
    tables = jnp.searchsorted(ends, lax.iota(jnp.int32, len(ids)), "right", method="scan_unrolled")
    bounds = np.array([[table.num_rows for table in id_lists], first_keys[:-1]], np.uint32)
    num_rows, first_key = (jnp.take(own, tables, mode="clip") for own in bounds)
    keys = lax.min(ids, num_rows) + first_key
    return Runs(keys, joined([], "int32"), 0, id_lists, first_keys)


def merge(
    target: Target, lists: Sequence[tuple[jax.Array, int]]
) -> list[list[jax.Array] | Declined]:
    def table(ids: jax.Array, num_rows: int) -> TableIds:
        checked_width((), num_rows, ids)
        return TableIds(ids, num_rows)

    kernel = CudaKernel(
        "merge", "write_merge", Signature(SORTED), Signature((), (IDS, IDS)), NUMBERS
    )
    module = Module("merge.h", 1, (kernel,))
    results: list[Any] = [attempt(table, *own) for own in lists]
    launches = list(plan_launches(target, results, type, lambda _: module, attrgetter("size")))
    each = sorted_together([[results[index] for index in members] for _, members in launches])
    for (loaded, members), runs in zip(launches, each, strict=True):
        sizes = [
            size
            for ids, num_rows, *_ in runs.id_lists
            for size in ((num_rows, 1) if is_listed_by_id(ids, num_rows) else (len(ids),) * 2)
        ]
        types = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes]
        shares = runs.shares(lambda count: count, runs.numbers())
        made = iter(loaded.launch("merge", shares, runs[:2], types))
        for index in members:
            results[index] = [next(made), next(made)]
    return results
