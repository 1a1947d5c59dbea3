"""The row layout: the one map from an id to its owner and its place there."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.sparse import RowSparse, entries, entry_counts, from_merged


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """Round-robin: row `r` is row `r // num_shards` of shard `r % num_shards`.

    Blocks of neighbouring rows would give one shard all the frequent ids of a sorted vocabulary.
    The *stored* array is the shards one after another, each padded with zeros to the same size. All
    methods take NumPy and JAX arrays alike, but for `interleaved`.
    """

    num_rows: int
    num_shards: int

    @property
    def shard_rows(self) -> int:
        """The number of rows in each shard, with padding."""
        return -(-self.num_rows // self.num_shards)

    @property
    def stored_rows(self) -> int:
        """The number of rows in the stored array."""
        return self.shard_rows * self.num_shards

    def of_stack(self, shape: Sequence[int]) -> "StackLayout":
        """The layout of the single rows, if this is that of the fields of stacked tables."""
        return StackLayout(self.num_rows * shape[1], self.num_shards, shape[1])

    def locate(self, ids: Any) -> tuple[Any, Any]:
        """The shard of each id, and its row there."""
        return ids % self.num_shards, ids // self.num_shards

    def ids_on(self, shard: Any, rows: Any) -> Any:
        """The inverse of `locate`."""
        return rows * self.num_shards + shard

    def ids_of(self, shard: int, stop: int | None = None) -> range:
        """The ids that a shard holds, or those below `stop`."""
        return range(shard, self.num_rows if stop is None else stop, self.num_shards)

    def rows_between(self, shard: int, start: int, stop: int) -> slice:
        """Where a shard has its ids from `start` up to `stop`."""
        return slice(len(self.ids_of(shard, start)), len(self.ids_of(shard, stop)))

    def block(self, chunk: np.ndarray, shard: int, start: int = 0) -> np.ndarray:
        """A shard's part of the consecutive rows from the id `start` on."""
        if self.num_shards == 1:
            return chunk
        return chunk[(shard - start) % self.num_shards :: self.num_shards]

    def interleaved(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `block`, for rows that start at a multiple of the number of shards."""
        if self.num_shards == 1:
            return blocks[0]
        chunk = np.empty((sum(map(len, blocks)), *blocks[0].shape[1:]), blocks[0].dtype)
        for shard, block in enumerate(blocks):
            self.block(chunk, shard)[:] = block
        return chunk

    def places(self, ids: Any) -> Any:
        """Where the rows `ids` are in the stored array."""
        shards, rows = self.locate(ids)
        return shards * self.shard_rows + rows

    def places_or_padding(self, ids: jax.Array) -> jax.Array:
        """As `places`, for ids of which some are padding."""
        return jnp.where(ids < self.num_rows, self.places(ids), self.stored_rows)

    def ids(self, places: Any) -> Any:
        """The inverse of `places`."""
        return self.ids_on(places // self.shard_rows, places % self.shard_rows)

    def pad(self, table: Any) -> Any:
        """Appends zeros up to `stored_rows`."""
        new_rows = [(0, self.stored_rows - len(table))] + [(0, 0)] * (table.ndim - 1)
        return table.__array_namespace__().pad(table, new_rows)

    def to_stored(self, table: Any) -> Any:
        """The stored form of a table, or of its gradient."""
        if isinstance(table, RowSparse):
            (ids, values), shape = entries(table), (self.stored_rows, *table.shape[1:])
            return from_merged(self.places_or_padding(ids), values, entry_counts(table), shape)
        rounds = self.pad(table).reshape(self.shard_rows, self.num_shards, *table.shape[1:])
        return rounds.swapaxes(0, 1).reshape(self.stored_rows, *table.shape[1:])

    def from_stored(self, stored: Any) -> Any:
        """The table of a stored array."""
        shards = stored.reshape(self.num_shards, self.shard_rows, *stored.shape[1:])
        return shards.swapaxes(0, 1).reshape(stored.shape)[: self.num_rows]


@dataclasses.dataclass(frozen=True)
class StackLayout(RowLayout):
    """Where the single rows of stacked tables are, when whole fields are dealt. It maps ids."""

    field_rows: int

    @property
    def shard_rows(self) -> int:
        return self._fields.shard_rows * self.field_rows

    def locate(self, ids: Any) -> tuple[Any, Any]:
        shards, fields = self._fields.locate(ids // self.field_rows)
        return shards, fields * self.field_rows + ids % self.field_rows

    def ids_on(self, shard: Any, rows: Any) -> Any:
        fields = self._fields.ids_on(shard, rows // self.field_rows)
        return fields * self.field_rows + rows % self.field_rows

    @property
    def _fields(self) -> RowLayout:
        return RowLayout(self.num_rows // self.field_rows, self.num_shards)
