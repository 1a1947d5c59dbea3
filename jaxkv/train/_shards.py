"""The sharded leaves of a trainer's state."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkv.optim._current import current
from jaxkv.store._layout import RowLayout, ShardedTable
from jaxkv.train._checkpoint_placement import gather, place
from jaxkv.train._checkpoint_protocol import HostLeaf, Portable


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
        stored = gather(self.stored)
        if self.lists_rows:
            return self.layout.ids(stored[: self.layout.num_rows])
        return self.layout.collect(stored)

    def from_host(self, table: np.ndarray) -> Self:
        """These shards with other contents. Each device is sent its own part and no more."""
        if self.stored.sharding is None:
            raise ValueError(
                f"The template does not say which devices hold the table {self.table}. Give its "
                "ShapeDtypeStructs a `sharding`, or use a state from `Trainer.init`."
            )
        layout = self.layout
        stored = layout.pad(layout.places(table)) if self.lists_rows else layout.deal(table)
        return dataclasses.replace(self, stored=place(stored, self.stored))

    def to_portable(self) -> Any:
        return _WholeTable(self)

    def from_portable(self, tree: Any) -> Self:
        return tree


class _WholeTable(HostLeaf):
    def __init__(self, shards: Shards) -> None:
        self._shards = shards

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shards.shape

    @property
    def dtype(self) -> Any:
        return self._shards.stored.dtype

    def to_host(self) -> np.ndarray:
        return self._shards.to_host()

    def from_host(self, saved: np.ndarray) -> Shards:
        return self._shards.from_host(saved)


def is_shards(node: Any) -> bool:
    """An `is_leaf` that keeps tree functions out of `Shards`."""
    return isinstance(node, Shards)


def map_shards(function: Any, tree: Any) -> Any:
    """Applies `function` to the `Shards` in a tree, and leaves all else."""
    return jax.tree.map(lambda x: function(x) if is_shards(x) else x, tree, is_leaf=is_shards)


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
