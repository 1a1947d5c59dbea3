"""Which rows each server holds, and the form in which a push reaches it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.sparse._row_sparse import RowSparse, concatenate
from jaxkv.store._compression import Compression
from jaxkv.store._host_rows import HostRows
from jaxkv.store._layout import RowLayout
from jaxkv.store._reduce import sum_list
from jaxkv.store._update import encode_each


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Words:
    """A compressed block: a row of packed words for each value that was pushed."""

    words: Any
    compression: Compression = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parcel:
    """What a push brings for one array. Whatever it has none of is None.

    Attributes:
        dense: The sum of the dense values.
        encoded: In place of that, one `Words` for each server.
        rows: The entries of the sparse values.
    """

    dense: Any = None
    encoded: list[Words] | None = None
    rows: HostRows | None = None


@dataclasses.dataclass(frozen=True)
class Dealer:
    """Server `s` holds `array[s::num_servers]`. Each holds a copy of an array with fewer rows."""

    num_servers: int

    def splits(self, like: Any) -> bool:
        return len(like.shape) > 0 and like.shape[0] >= self.num_servers > 1

    def block(self, array: Any, server: int) -> Any:
        return array[server :: self.num_servers] if self.splits(array) else array

    def block_type(self, like: Any, server: int) -> jax.ShapeDtypeStruct:
        if not self.splits(like):
            return like
        rows = len(range(server, like.shape[0], self.num_servers))
        return jax.ShapeDtypeStruct((rows, *like.shape[1:]), like.dtype)

    def joined(self, blocks: Sequence[Any], xp: Any = np) -> Any:
        """The inverse of `block`, for one block or for one from each server."""
        if len(blocks) == 1:
            return blocks[0]
        rest = [(0, 0)] * (blocks[0].ndim - 1)
        even = [xp.pad(block, [(0, len(blocks[0]) - len(block)), *rest]) for block in blocks]
        shape = (len(blocks) * len(blocks[0]), *blocks[0].shape[1:])
        return xp.stack(even, axis=1).reshape(shape)[: sum(map(len, blocks))]

    def pack(
        self, values: Sequence[Any], compression: Compression | None, residual: Any
    ) -> tuple[Parcel, Any]:
        """Inside `jit`, the parcel for a pushed list of values, and the new residual if any."""
        dense = {i: value for i, value in enumerate(values) if not isinstance(value, RowSparse)}
        sparse = [value for value in values if isinstance(value, RowSparse)]
        rows = HostRows.unsealed(concatenate(sparse)) if sparse else None
        if not dense or compression is None or residual is None:
            return Parcel(sum_list([*dense.values()]) if dense else None, None, rows), residual
        is_split = self.splits(values[0])
        encoded, residuals = [], []
        for server in range(self.num_servers if is_split else 1):
            blocks = {position: self.block(value, server) for position, value in dense.items()}
            own = residual[:, server :: self.num_servers] if is_split else residual
            words, left_over = encode_each(compression, blocks, own)
            encoded.append(Words(words, compression))
            residuals.append(left_over)
        residual = jax.vmap(lambda blocks: self.joined(blocks, jnp))(residuals)
        return Parcel(None, encoded, rows), residual

    def deal(self, parcel: Parcel, like: Any) -> list[list[Any]]:
        """For each server, its parts of a parcel on the host. Each row is sent once."""
        servers = range(self.num_servers)
        parts: list[list[Any]] = [[] for _ in servers]
        for server in servers:
            if parcel.dense is not None:
                parts[server].append(np.asarray(self.block(parcel.dense, server), order="C"))
            if parcel.encoded is not None:
                parts[server].append(parcel.encoded[server % len(parcel.encoded)])
        if parcel.rows is not None:
            for own, rows in zip(parts, self._deal_rows(parcel.rows, like), strict=True):
                own.append(rows)
        return parts

    def _deal_rows(self, rows: HostRows, like: Any) -> list[HostRows]:
        if not self.splits(like):
            return [rows.merged()] * self.num_servers
        rows = rows.merged(RowLayout(like.shape[0], self.num_servers).places(rows.ids))
        local, owners = np.divmod(rows.ids, self.num_servers)
        starts = np.searchsorted(owners, np.arange(self.num_servers + 1))
        return [
            HostRows(local[a:b], rows.counts[a:b], rows.values[a:b], self.block_type(like, s).shape)
            for s, (a, b) in enumerate(itertools.pairwise(starts))
        ]
