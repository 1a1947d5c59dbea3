"""Tables split over devices by rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.sparse._row_sparse import RowSparse, entries, from_merged, listings
from jaxkv.sparse._rows import take_rows
from jaxkv.sparse._view import TableView


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def split(mesh: Mesh) -> NamedSharding:
    """One block of the first axis on each device."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """Deals rows out like cards: row `r` lives on shard `r % num_shards`.

    Blocks of neighbouring rows would give one device all the frequent ids of a sorted vocabulary.
    The *stored* array is the shards one after another, each padded with zeros to the same size.
    """

    num_rows: int
    num_shards: int

    @property
    def shard_rows(self) -> int:
        """The number of rows in each shard."""
        return -(-self.num_rows // self.num_shards)

    @property
    def stored_rows(self) -> int:
        """The number of rows in the stored array."""
        return self.shard_rows * self.num_shards

    def places(self, ids: Any) -> Any:
        """Where the rows `ids` are in the stored array."""
        return ids % self.num_shards * self.shard_rows + ids // self.num_shards

    def ids(self, places: Any) -> Any:
        """The inverse of `places`."""
        return places % self.shard_rows * self.num_shards + places // self.shard_rows

    def pad(self, table: jax.Array) -> jax.Array:
        """Appends zeros up to `stored_rows`."""
        return jnp.pad(table, [(0, self.stored_rows - self.num_rows)] + [(0, 0)] * (table.ndim - 1))

    def stored_gradient(self, grad: Any) -> Any:
        """Turns a gradient of the table into one of the stored array."""
        shape = (self.stored_rows, *grad.shape[1:])
        if not isinstance(grad, RowSparse):
            dealt = self.pad(grad).reshape(self.shard_rows, self.num_shards, *shape[1:])
            return dealt.swapaxes(0, 1).reshape(shape)
        ids, values = entries(grad)
        places = jnp.where(ids < self.num_rows, self.places(ids), self.stored_rows)
        return from_merged(places, values, listings(grad), shape)

    def to_host(self, stored: jax.Array) -> np.ndarray:
        """Assembles the table in the host's memory."""
        table = np.empty((self.stored_rows, *stored.shape[1:]), stored.dtype)
        for shard in stored.addressable_shards:
            table[self._shard_at(shard.index) :: self.num_shards] = shard.data
        return table[: self.num_rows]

    def from_host(self, table: np.ndarray, mesh: Mesh) -> jax.Array:
        """Sends each device its shard, and no more."""

        def shard(index: Any) -> np.ndarray:
            rows = table[self._shard_at(index) : self.num_rows : self.num_shards]
            padded = np.zeros((self.shard_rows, *table.shape[1:]), table.dtype)
            padded[: len(rows)] = rows
            return padded

        shape = (self.stored_rows, *table.shape[1:])
        return jax.make_array_from_callback(shape, split(mesh), shard)

    def _shard_at(self, index: Any) -> int:
        return (index[0].start or 0) // self.shard_rows


class ShardedTable(TableView):
    """Serves lookups from a stored array, inside `jit`. Only ids and their rows travel."""

    def __init__(self, stored: jax.Array, layout: RowLayout, mesh: Mesh) -> None:
        self._stored, self._layout, self._mesh = stored, layout, mesh

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        shape = (self._layout.num_rows, *self._stored.shape[1:])
        return jax.ShapeDtypeStruct(shape, self._stored.dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        # If the ids stayed split, XLA could choose to move the table to them.
        everywhere = replicated(self._mesh)
        places = jax.lax.with_sharding_constraint(self._layout.places(ids), everywhere)
        return jax.lax.with_sharding_constraint(take_rows(self._stored, places), everywhere)

    def whole(self) -> jax.Array:
        layout, row_shape = self._layout, self._stored.shape[1:]
        shards = self._stored.reshape(layout.num_shards, layout.shard_rows, *row_shape)
        return shards.swapaxes(0, 1).reshape(self._stored.shape)[: layout.num_rows]
