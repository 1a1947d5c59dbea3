"""An array that is split over the devices of a mesh by rows."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxkv.checkpoint import ChunkedLeaf
from jaxkv.common import map_nodes
from jaxkv.distributed import (
    all_gather,
    assemble,
    chunk_bounds,
    constrained,
    joined,
    placed_like,
    replicated,
    split,
    to_host,
)
from jaxkv.sparse import TableView, Unordered, as_array, rows_of, type_of

from ._layout import RowLayout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shards(ChunkedLeaf):
    """A table, or a part of its optimizer state, as `layout` stores it.

    Attributes:
        stored: The shards, one after another.
        layout: Where each row is.
        table: The name of the parameter that this belongs to.
        lists_rows: Whether `stored` is a list of places in the table, and not itself by row.
    """

    stored: Any
    layout: RowLayout = dataclasses.field(metadata={"static": True})
    table: str = dataclasses.field(metadata={"static": True})
    lists_rows: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The shape of the table itself."""
        return (self.layout.num_rows, *self.stored.shape[1:])

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return self.stored.dtype

    def storing(self, stored: Any) -> Self:
        return dataclasses.replace(self, stored=stored)

    def by_id(self) -> Any:
        """The array that an unsharded run would have."""
        if self.lists_rows:
            return self.layout.ids(self.stored[: self.layout.num_rows])
        return self.layout.from_stored(self.stored)

    def from_ids(self, array: Any) -> Self:
        """The inverse of `by_id`, for other contents."""
        layout = self.layout
        stored = layout.pad(layout.places(array)) if self.lists_rows else layout.to_stored(array)
        return self.storing(stored)

    def chunks(self) -> Iterator[np.ndarray]:
        """The table, a few rows at a time. If it is split over workers, all must read them."""
        layout = self.layout
        if self.lists_rows:
            yield self.storing(to_host(self.stored)).by_id()
            return
        own = self._own_shards()
        for bounds in chunk_bounds(self, layout.num_shards):
            blocks = [shard[layout.rows_between(number, *bounds)] for number, shard in own.items()]
            if len(own) < layout.num_shards:
                by_worker = all_gather(joined(), f"reading the table {self.table}", {}, blocks)
                blocks = [block for blocks in by_worker for block in blocks]
            yield layout.interleaved(blocks)

    def from_chunks(self, chunks: Iterable[np.ndarray]) -> Self:
        """These shards with other first rows. A worker keeps its devices' rows and no more."""
        layout, like = self.layout, self.stored
        if like.sharding is None:
            raise ValueError(
                f"The template does not say which devices hold the table {self.table}. Give its "
                "ShapeDtypeStructs a `sharding`, or use a state from `Trainer.init`."
            )
        if self.lists_rows:
            return self.storing(placed_like(self.from_ids(np.concatenate([*chunks])).stored, like))
        indices = like.sharding.addressable_devices_indices_map(like.shape).values()
        shape = (layout.shard_rows, *like.shape[1:])
        own, start = {self._number(index): np.zeros(shape, like.dtype) for index in indices}, 0
        for chunk in chunks:
            for number, shard in own.items():
                rows = layout.rows_between(number, start, start + len(chunk))
                shard[rows] = layout.block(chunk, number, start)
            start += len(chunk)
        if start < layout.num_rows:
            for number, old in self._own_shards().items():
                kept = slice(len(layout.ids_of(number, start)), None)
                own[number][kept] = old[kept]
        return self.storing(assemble(like.shape, like.sharding, lambda i: own.pop(self._number(i))))

    def _number(self, index: Any) -> int:
        return (index[0].start or 0) // self.layout.shard_rows

    def _own_shards(self) -> dict[int, np.ndarray]:
        """The shards that this worker holds, by their numbers and in that order."""
        stored = self.stored
        if isinstance(stored, jax.ShapeDtypeStruct):
            raise ValueError(
                f"The table {self.table} is a ShapeDtypeStruct, and has no rows to give."
            )
        if not isinstance(stored, jax.Array) or stored.is_fully_replicated:  # The caller moved it.
            return dict(enumerate(np.split(np.asarray(stored), self.layout.num_shards)))
        shards = {self._number(shard.index): shard.data for shard in stored.addressable_shards}
        return {number: np.asarray(shards[number]) for number in sorted(shards)}


class ShardsView(TableView):
    """Serves lookups from a stored array, inside `jit`. Only ids and their rows travel."""

    is_remote = True

    def __init__(self, stored: jax.Array | TableView, layout: RowLayout, mesh: Mesh) -> None:
        self._stored, self._layout, self._everywhere = stored, layout, replicated(mesh)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        stored = type_of(self._stored)
        return jax.ShapeDtypeStruct((self._layout.num_rows, *stored.shape[1:]), stored.dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        # If the ids stayed split, XLA could choose to move the table to them.
        places = constrained(self._layout.places(ids), self._everywhere)
        return constrained(rows_of(self._stored, places), self._everywhere)

    def whole(self) -> jax.Array:
        return self._layout.from_stored(as_array(self._stored))

    def unordered(self) -> Unordered:
        layout = self._layout

        def ordered(array: jax.Array, axis: int) -> jax.Array:
            return jnp.moveaxis(layout.from_stored(jnp.moveaxis(array, axis, 0)), 0, axis)

        ids = layout.ids(jnp.arange(layout.stored_rows, dtype=jnp.int32))
        return Unordered(as_array(self._stored), ids, ordered)


def is_shards(node: Any) -> bool:
    """An `is_leaf` that keeps tree functions out of `Shards`."""
    return isinstance(node, Shards)


def map_shards(function: Any, tree: Any) -> Any:
    """Applies `function` to the `Shards` in a tree, and leaves all else."""
    return map_nodes(Shards, function, tree)


def as_stored(tree: Any) -> Any:
    """The tree with the stored array of each `Shards` in its place."""
    return map_shards(lambda shards: shards.stored, tree)


def table_types(tree: Any) -> Any:
    """The shapes and dtypes of a tree's arrays, with a `Shards` as the table that it is."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree, is_leaf=is_shards)


def shardings_of(tree: Any, mesh: Mesh) -> Any:
    """The sharding that each array of a tree should have."""

    def sharding(node: Any) -> Any:
        return node.storing(split(mesh)) if is_shards(node) else replicated(mesh)

    return jax.tree.map(sharding, tree, is_leaf=is_shards)


def layouts_of(params: Any) -> dict[str, RowLayout]:
    """The layout of each sharded parameter, by name."""
    return {x.table: x.layout for x in jax.tree.leaves(params, is_shards) if is_shards(x)}
