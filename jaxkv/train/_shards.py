"""The sharded leaves of a trainer's state."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkv.optim._current import current
from jaxkv.optim._trees import map_nodes
from jaxkv.store._layout import RowLayout, ShardedTable, chunk_bounds
from jaxkv.store.sync import _collectives as sync
from jaxkv.store.sync._job import joined
from jaxkv.train._checkpoint_placement import assemble, gather, place
from jaxkv.train._checkpoint_protocol import ChunkedLeaf, Portable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shards(Portable):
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
    def shape(self) -> tuple[int, ...]:
        """The shape of the table itself."""
        return (self.layout.num_rows, *self.stored.shape[1:])

    def to_host(self) -> np.ndarray:
        """The table, in the order of its ids."""
        table, start = np.empty(self.shape, self.stored.dtype), 0
        for chunk in self.chunks():
            table[start : start + len(chunk)] = chunk
            start += len(chunk)
        return table

    def from_host(self, table: np.ndarray) -> Self:
        """These shards with other contents."""
        return self.from_chunks([table])

    def chunks(self) -> Iterator[np.ndarray]:
        """The table, a few rows at a time. If it is split over workers, all must read them."""
        layout, count = self.layout, self.layout.num_shards
        if self.lists_rows:
            yield layout.ids(gather(self.stored)[: layout.num_rows])
            return
        own = self._own_shards()
        for start, stop in chunk_bounds(jax.ShapeDtypeStruct(self.shape, self.stored.dtype), count):
            blocks = [shard[start // count : -(-stop // count)] for shard in own.values()]
            if len(own) < count:
                by_worker = sync.gather(joined(), f"reading the table {self.table}", {}, blocks)
                blocks = [block for blocks in by_worker for block in blocks]
            yield np.stack(blocks, axis=1).reshape(-1, *self.shape[1:])[: stop - start]

    def from_chunks(self, chunks: Iterable[np.ndarray]) -> Self:
        """These shards with other first rows. A worker keeps its devices' rows and no more."""
        layout, count, like = self.layout, self.layout.num_shards, self.stored
        if like.sharding is None:
            raise ValueError(
                f"The template does not say which devices hold the table {self.table}. Give its "
                "ShapeDtypeStructs a `sharding`, or use a state from `Trainer.init`."
            )
        if self.lists_rows:
            places = layout.places(np.concatenate(list(chunks)))
            padded = np.pad(places, (0, layout.stored_rows - len(places)))
            return dataclasses.replace(self, stored=place(padded, like))
        indices = like.sharding.addressable_devices_indices_map(like.shape).values()
        shape = (layout.shard_rows, *like.shape[1:])
        own, start = {self._number(index): np.zeros(shape, like.dtype) for index in indices}, 0
        for chunk in chunks:
            for number, shard in own.items():
                rows, first = (
                    chunk[(number - start) % count :: count],
                    len(range(number, start, count)),
                )
                shard[first : first + len(rows)] = rows
            start += len(chunk)
        if start < layout.num_rows:
            for number, old in self._own_shards().items():
                kept = slice(len(range(number, start, count)), None)
                own[number][kept] = old[kept]
        stored = assemble(like.shape, like.sharding, lambda index: own.pop(self._number(index)))
        return dataclasses.replace(self, stored=stored)

    def to_portable(self) -> Any:
        return _WholeTable(self)

    def from_portable(self, tree: Any) -> Self:
        return tree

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


class _WholeTable(ChunkedLeaf):
    def __init__(self, shards: Shards) -> None:
        self._shards = shards

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shards.shape

    @property
    def dtype(self) -> Any:
        return self._shards.stored.dtype

    def chunks(self) -> Iterator[np.ndarray]:
        return self._shards.chunks()

    def from_chunks(self, chunks: Iterable[np.ndarray]) -> Shards:
        return self._shards.from_chunks(chunks)


def is_shards(node: Any) -> bool:
    """An `is_leaf` that keeps tree functions out of `Shards`."""
    return isinstance(node, Shards)


def map_shards(function: Any, tree: Any) -> Any:
    """Applies `function` to the `Shards` in a tree, and leaves all else."""
    return map_nodes(Shards, function, tree)


def as_stored(tree: Any, in_id_order: Collection[str] = ()) -> Any:
    """The plain arrays that an optimizer works on: as stored, but for the tables named."""

    def plain(shards: Shards) -> Any:
        is_collected = shards.table in in_id_order and not shards.lists_rows
        return shards.layout.collect(shards.stored) if is_collected else shards.stored

    return map_shards(plain, tree)


def as_views(params: Any, opt_state: Any, mesh: Mesh) -> Any:
    """The tree that serves a function's lookups, with up-to-date rows."""

    def view(like: Any, stored: Any) -> Any:
        return ShardedTable(stored, like.layout, mesh) if is_shards(like) else stored

    return jax.tree.map(view, params, current(*as_stored((params, opt_state))), is_leaf=is_shards)


def like_shards(plain: Any, like: Any, in_id_order: Collection[str] = ()) -> Any:
    """The inverse of `as_stored(like, in_id_order)`, for new contents."""

    def store(shards: Shards) -> Shards:
        is_collected = shards.table in in_id_order and not shards.lists_rows
        return (
            dataclasses.replace(shards, stored=shards.layout.deal(shards.stored))
            if is_collected
            else shards
        )

    return map_shards(store, jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(plain)))
