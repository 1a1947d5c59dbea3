"""An array whose rows are split over the devices of a mesh, or packed into lines, or both."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxkv.core import PyTree, Shaped, map_nodes
from jaxkv.distributed import replicated, split
from jaxkv.distributed.streams import ArrayStream, Box, DeviceStream, HostStream, to_host
from jaxkv.tables import RowLayout

from ._packing import Packed, Packing, in_form
from ._pieces import ShardStream


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shards(ArrayStream):
    """A table, or a part of its optimizer state, as `layout` stores it.

    Attributes:
        stored: The shards, one after another. Every device has a copy if there is only one.
        layout: Where each row is.
        table: The name of the parameter that this belongs to.
        packing: How a shard's rows lie in the lines of `stored`, if they are packed.
    """

    stored: Any
    layout: RowLayout = dataclasses.field(metadata={"static": True})
    table: str = dataclasses.field(metadata={"static": True})
    packing: Packing | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def planned(cls, like: Shaped, table: str, mesh: Mesh, is_split: bool, is_packed: bool) -> Any:
        """The abstract form of an array. It is plain if it is neither split nor packed."""
        layout = RowLayout(like.shape[0], mesh.size if is_split else 1)
        packing = Packing((layout.shard_rows, *like.shape[1:])) if is_packed else None
        shape = (layout.stored_rows, *like.shape[1:])
        shape = packing.lines_shape(layout.num_shards) if packing else shape
        sharding = (split if is_split else replicated)(mesh)
        stored = jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)
        return cls(stored, layout, table, packing) if is_split or is_packed else stored

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The shape of the table itself."""
        like = self.packing.shard_shape if self.packing else self.stored.shape
        return (self.layout.num_rows, *like[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    @property
    def is_split(self) -> bool:
        return self.layout.num_shards > 1

    def storing(self, stored: Any) -> Self:
        return dataclasses.replace(self, stored=stored)

    def opened(self) -> Any:
        """What an optimizer works on: the rows at their places, perhaps as a `Packed`."""
        return Packed(self.stored, self.packing) if self.packing else self.stored

    def closed(self, array: Any) -> Self:
        """The inverse of `opened`, for other contents that may or may not be packed."""
        array = in_form(self.packing, array)
        return self.storing(array.lines if self.packing else array)

    def by_place(self) -> jax.Array:
        """`opened`, but never packed."""
        return in_form(None, self.opened())

    def by_id(self) -> jax.Array:
        """The array that a plain run would have."""
        return self.layout.from_stored(self.by_place())

    def from_ids(self, array: Any) -> Self:
        """The inverse of `by_id`, for other contents."""
        return self.closed(self.layout.to_stored(in_form(None, array)))

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        return self._stream().read(pieces)

    def shares(self, pieces: Sequence[Box], workers: int) -> list[Sequence[Box]]:
        return self._stream().shares(pieces, workers)

    def read_share(self, shares: Sequence[Sequence[Box]], rank: int) -> Iterator[np.ndarray]:
        return self._stream().read_share(shares, rank)

    def filled(self, source: ArrayStream) -> Self:
        """A worker keeps its own devices' rows and no more."""
        self._check_placed()
        return self.storing(self._stream().filled(source))

    def _stream(self) -> ArrayStream:
        return ShardStream(self.stored, self.shape, self.layout, self.packing)

    def _check_placed(self) -> None:
        if getattr(self.stored, "sharding", None) is None:
            raise ValueError(
                f"The template does not say which devices hold the table {self.table}. Make it "
                "with `Trainer.template`, or give its ShapeDtypeStructs a `sharding`."
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ListLengths(Shards):
    """The number of rows that `accumulate` has listed, which each shard counts for itself.

    It is saved as their sum. `restore` counts them anew.
    """

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return ()

    def opened(self) -> jax.Array:
        return self.stored[0] if len(self.stored) == 1 else self.stored

    def closed(self, array: Any) -> Self:
        return self.storing(jnp.broadcast_to(array, self.stored.shape))

    def by_id(self) -> jax.Array:
        return self.stored.sum(dtype=self.dtype)

    def from_ids(self, array: Any) -> Self:
        return self.closed(array)

    def filled(self, source: ArrayStream) -> Self:
        self._check_placed()
        zeros = HostStream(np.zeros(self.stored.shape, self.dtype))
        return self.storing(DeviceStream(self.stored).filled(zeros))

    def _stream(self) -> ArrayStream:
        return HostStream(to_host(self.stored).sum(dtype=self.dtype))


def is_shards(node: object) -> bool:
    """An `is_leaf` that keeps tree functions out of `Shards`."""
    return isinstance(node, Shards)


def is_split(node: Any) -> bool:
    return is_shards(node) and node.is_split


def map_shards(function: Callable[[Shards], Any], tree: PyTree) -> PyTree:
    """Applies `function` to the `Shards` in a tree, and leaves all else."""
    return map_nodes(Shards, function, tree)


def opened(tree: PyTree) -> PyTree:
    """The tree with each `Shards` opened."""
    return map_shards(lambda shards: shards.opened(), tree)


def closed(like: PyTree, tree: PyTree) -> PyTree:
    """The inverse of `opened`, for a tree of other contents."""

    def close(old: Any, new: Any) -> Any:
        return old.closed(new) if is_shards(old) else in_form(None, new)

    return jax.tree.map(close, like, tree, is_leaf=is_shards)


def table_types(tree: PyTree) -> PyTree:
    """The shapes and dtypes of a tree's arrays, with a `Shards` as the table that it is."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree, is_leaf=is_shards)


def shardings_of(tree: PyTree, mesh: Mesh) -> PyTree:
    """The sharding that each array of a tree should have."""

    def sharding(node: Any) -> NamedSharding | Shards:
        own = split(mesh) if is_split(node) else replicated(mesh)
        return node.storing(own) if is_shards(node) else own

    return jax.tree.map(sharding, tree, is_leaf=is_shards)


def specs_of(tree: PyTree, mesh: Mesh) -> PyTree:
    """The same for `shard_map`."""
    return jax.tree.map(lambda sharding: sharding.spec, shardings_of(tree, mesh))


def layouts_of(params: PyTree) -> dict[str, RowLayout]:
    """The layout of each split parameter, by name."""
    return {x.table: x.layout for x in jax.tree.leaves(params, is_shards) if is_split(x)}
