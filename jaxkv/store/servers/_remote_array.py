"""Streaming one array of a table to and from the servers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxkv.distributed import chunk_bounds
from jaxkv.io.checkpoint import ChunkedLeaf
from jaxkv.optim.state import Role

from ._partitioner import Partitioner


class RemoteArray(ChunkedLeaf):
    """Reading goes to a snapshot. Writing only stages rows, so that all can be verified first."""

    def __init__(self, table: Any, index: int, like: Any, role: Role, take_snapshot: Any) -> None:
        self._group, self._table, self._index = table.group, table.number, index
        self.shape, self.dtype, self._role = like.shape, like.dtype, role
        partitioner = Partitioner(1) if role is Role.SHARED else table.group.partitioner
        self._layout, self._take_snapshot = partitioner.layout(like), take_snapshot

    def chunks(self) -> Iterator[np.ndarray]:
        self._take_snapshot()
        group, layout, shards = self._group, self._layout, range(self._layout.num_shards)
        if self._role is Role.LENGTH:
            yield np.array(sum(self._read([...] * group.partitioner.num_servers)), self.dtype)
        elif self._role is Role.IDS:  # Each server lists its own rows.
            lengths = self._read([...] * len(shards), self._index + 1)
            lists = self._read([slice(int(length)) for length in lengths])
            ids = np.concatenate(list(map(layout.ids_on, shards, lists)))
            yield np.pad(ids, (0, layout.num_rows - len(ids)))
        elif not self.shape:
            yield from self._read([...])
        else:
            for a, b in chunk_bounds(self, layout.num_shards):
                yield layout.interleaved(self._read([layout.rows_between(s, a, b) for s in shards]))
        group.call_all("a snapshot", "drop_snapshot", group.rank, self._table, self._index)

    def from_chunks(self, chunks: Iterable[np.ndarray]) -> None:
        """Only the first worker reads. Each server makes its own lists of ids from the counts."""
        if self._group.leads():
            self.stage(chunks)

    def stage(self, chunks: Iterable[np.ndarray]) -> None:
        start, servers = 0, range(self._group.partitioner.num_servers)
        for number, chunk in enumerate(chunks):
            blocks = [self._layout.block(chunk, server, start) for server in servers]
            calls = [(self._table, "stage", self._index, block, number == 0) for block in blocks]
            self._group.start("sending an array", "shard", calls, once=True)()
            start += len(chunk) if self.shape else 0

    def stage_whole(self, array: Any) -> None:
        array = np.asarray(array).astype(self.dtype, copy=False)
        self.stage([array[a:b] for a, b in chunk_bounds(self)] if self.shape else [array])

    def _read(self, rows: Sequence[Any], index: int | None = None) -> list[np.ndarray]:
        """What each of the first servers has at its entry of `rows`."""
        which = self._group.rank, self._table, self._index if index is None else index
        return self._group.start("a snapshot", "read_snapshot", [(*which, own) for own in rows])()
