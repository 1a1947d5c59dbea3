"""Tables split over devices by rows."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.sparse._row_sparse import RowSparse, entries, from_merged, listings
from jaxkv.sparse._view import TableView, as_array, rows_of, type_of

_CHUNK_BYTES = 32 * 2**20


def chunk_bounds(like: Any, multiple: int = 1) -> list[tuple[int, int]]:
    """Cuts a table into one or more ranges of rows, each of which is small enough to send."""
    row_bytes = max(math.prod(like.shape[1:]) * like.dtype.itemsize, 1)
    rows, step = like.shape[0], max(_CHUNK_BYTES // (row_bytes * multiple), 1) * multiple
    return [(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]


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

    @property
    def has_padding(self) -> bool:
        """Whether the rows do not divide evenly."""
        return self.stored_rows != self.num_rows

    def places(self, ids: Any) -> Any:
        """Where the rows `ids` are in the stored array."""
        return ids % self.num_shards * self.shard_rows + ids // self.num_shards

    def ids(self, places: Any) -> Any:
        """The inverse of `places`."""
        return places % self.shard_rows * self.num_shards + places // self.shard_rows

    def pad(self, table: Any) -> Any:
        """Appends zeros up to `stored_rows`, to a NumPy or a JAX array."""
        new_rows = [(0, self.stored_rows - self.num_rows)] + [(0, 0)] * (table.ndim - 1)
        return table.__array_namespace__().pad(table, new_rows)

    def deal(self, table: Any) -> Any:
        """The stored array of a table."""
        rounds = self.pad(table).reshape(self.shard_rows, self.num_shards, *table.shape[1:])
        return rounds.swapaxes(0, 1).reshape(self.stored_rows, *table.shape[1:])

    def collect(self, stored: Any) -> Any:
        """The table of a stored array."""
        shards = stored.reshape(self.num_shards, self.shard_rows, *stored.shape[1:])
        return shards.swapaxes(0, 1).reshape(stored.shape)[: self.num_rows]

    def stored_gradient(self, grad: Any) -> Any:
        """Turns a gradient of the table into one of the stored array."""
        if not isinstance(grad, RowSparse):
            return self.deal(grad)
        ids, values = entries(grad)
        places = jnp.where(ids < self.num_rows, self.places(ids), self.stored_rows)
        return from_merged(places, values, listings(grad), (self.stored_rows, *grad.shape[1:]))


class ShardedTable(TableView):
    """Serves lookups from a stored array, inside `jit`. Only ids and their rows travel."""

    def __init__(self, stored: jax.Array | TableView, layout: RowLayout, mesh: Mesh) -> None:
        self._stored, self._layout, self._mesh = stored, layout, mesh

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        stored = type_of(self._stored)
        return jax.ShapeDtypeStruct((self._layout.num_rows, *stored.shape[1:]), stored.dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        # If the ids stayed split, XLA could choose to move the table to them.
        everywhere = replicated(self._mesh)
        places = jax.lax.with_sharding_constraint(self._layout.places(ids), everywhere)
        return jax.lax.with_sharding_constraint(rows_of(self._stored, places), everywhere)

    def whole(self) -> jax.Array:
        return self._layout.collect(as_array(self._stored))
