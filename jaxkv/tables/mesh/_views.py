"""Serving a loss's lookups from split or packed tables, inside `jit`."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxkv import kernels
from jaxkv.core import Deal, PyTree, by_name, is_table_like, warn
from jaxkv.core.tracing import if_computed
from jaxkv.distributed import on_each_device, split
from jaxkv.optim.catch_up import current, lags
from jaxkv.sparse import Request, TableView, Unordered, as_array
from jaxkv.tables import LookupTarget, call_on_stored

from . import _exchange
from ._dealing import flattened
from ._packing import in_form
from ._shards import Shards, is_shards, map_shards, opened, specs_of


def views_of(params: PyTree, opt_state: PyTree, mesh: Mesh) -> PyTree:
    """A tree like the parameters, with a view for each that is not a plain, up-to-date array."""
    arrays = params, opt_state if lags(opt_state) else None

    def view(like: Any, by_place: Any) -> Any:
        return ShardsView(like, by_place, arrays, mesh) if is_shards(like) else by_place

    # Whatever is unpacked here is dead code, unless the loss reads it whole.
    state = map_shards(lambda shards: shards.by_place(), arrays[1])
    unpacked = current(map_shards(_by_place, params), state)
    return jax.tree.map(view, params, unpacked, is_leaf=is_shards)


def _by_place(shards: Shards) -> jax.Array:
    """`shards.by_place()`, with a warning if the program really unpacks a large table."""
    is_stack = len(shards.shape) > 2 and is_table_like(shards.shape, axis=1)
    if not (shards.packing and (is_table_like(shards.shape) or is_stack)):
        return shards.by_place()
    message = (
        f"Each call will unpack a copy of params{shards.table}, since it reads every row. For many "
        "such calls, take `trainer.params(state)` once and use that, or pass pack=False."
    )
    return if_computed(shards.by_place(), lambda: warn(message))


@dataclasses.dataclass(frozen=True, eq=False)
class ShardsView(TableView):
    """One table among a model's `arrays`. `by_place` is the same, unpacked and in stored order."""

    shards: Shards
    by_place: Any
    arrays: PyTree
    mesh: Mesh
    is_flat: bool = False

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.shards.is_split

    @property
    def pools(self) -> bool:  # type: ignore[override]
        return not (self.is_remote or self.is_flat or lags(self.arrays[1]))

    @property
    def source(self) -> LookupTarget:
        return LookupTarget(self.shards.table, self.is_flat)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.source.shape(self.shards), self.shards.dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        if self.is_remote:
            return self.rows_of_each([Request(self, ids)])[0]
        return _read(self.arrays, {self.source: ids})[self.source]

    def pooled(self, lookup: kernels.Lookup) -> jax.Array:
        def pool(table: jax.Array) -> jax.Array:
            return kernels.look_up([dataclasses.replace(lookup, table=table, as_written=None)])[0]

        return call_on_stored(pool, self.shards.opened())

    def whole(self) -> jax.Array:
        return self.shards.layout.from_stored(as_array(self.by_place)).reshape(self.type.shape)

    def flattened(self) -> TableView | jax.Array:
        """For `Trainer.apply`, which may meet a stack before a step has made one table of it."""
        if self.shards.packing and lags(self.arrays[1]):  # Such a field catches up as a whole.
            return super().flattened()
        return dataclasses.replace(self, is_flat=True)

    def unordered(self) -> Unordered | None:
        layout = self.shards.layout

        def ordered(array: jax.Array, axis: int) -> jax.Array:
            return jnp.moveaxis(layout.from_stored(jnp.moveaxis(array, axis, 0)), 0, axis)

        ids = layout.ids(jnp.arange(layout.stored_rows, dtype=jnp.int32))
        return Unordered(as_array(self.by_place), ids, ordered, layout) if self.is_remote else None

    @classmethod
    def rows_of_each(cls, requests: Sequence[Request]) -> list[jax.Array]:
        views: list[Any] = [request.view for request in requests]
        mesh, arrays, names = views[0].mesh, views[0].arrays, [view.source for view in views]
        deals = [Deal.of(ids.shape, mesh.size) for _, ids in requests]
        dealt = [deal.dealt(ids, -1) for deal, (_, ids) in zip(deals, requests, strict=True)]

        each = split(mesh).spec
        specs = specs_of(arrays, mesh), each
        pull = on_each_device(functools.partial(_pulled, names), mesh, specs, each)
        return [deal.undealt(rows) for deal, rows in zip(deals, pull(arrays, dealt), strict=True)]


def _pulled(
    names: Sequence[LookupTarget], arrays: PyTree, ids: Sequence[jax.Array]
) -> list[jax.Array]:
    """Pulls one device's rows for several lookups. Lookups of one table are merged first."""
    by_table: dict[LookupTarget, list[jax.Array]] = collections.defaultdict(list)
    starts = []
    for name, own in zip(names, ids, strict=True):
        starts.append(sum(earlier.size for earlier in by_table[name]))
        by_table[name].append(own)
    flat = {name: flattened(own) for name, own in by_table.items()}
    tables = by_name(arrays[0], is_shards)
    layouts = {x: x.layout(tables[x.name].layout, tables[x.name]) for x in by_table}
    rows = _exchange.pull(flat, layouts, lambda asked: _read(arrays, asked))
    return [
        rows[name][start : start + own.size].reshape(own.shape + rows[name].shape[1:])
        for name, own, start in zip(names, ids, starts, strict=True)
    ]


def _read(
    arrays: PyTree, places: Mapping[LookupTarget, jax.Array]
) -> dict[LookupTarget, jax.Array]:
    def read(arrays: PyTree) -> dict[LookupTarget, jax.Array]:
        tables = by_name(current(*arrays))
        return {x: x.rows_in(tables[x.name], own) for x, own in places.items() if x not in found}

    stored = by_name(arrays[0], is_shards)
    found = {
        source: stored[source.name].opened().rows_of_stack(own)
        for source, own in places.items()
        if source.is_flat and stored[source.name].packing
    }
    return found | {x: in_form(None, y) for x, y in call_on_stored(read, opened(arrays)).items()}
