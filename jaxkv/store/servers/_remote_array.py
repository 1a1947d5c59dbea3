"""Streaming one array of a table to and from the servers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxkv.core import Shaped
from jaxkv.distributed.streams import ArrayStream, Box, HostStream, RowStream
from jaxkv.optim.state import Role

from ._partitioner import Partitioner


class RemoteArray(ArrayStream):
    """One array of a table on the servers.

    It is read from a snapshot. Filling it only stages the rows on the servers, so that a whole
    checkpoint can be verified before `RemoteTable.with_arrays` puts any of it to use.
    """

    def __init__(
        self, table: Any, index: int, like: Shaped, role: Role, take_snapshot: Any
    ) -> None:
        self._group, self._table, self._index = table.group, table.number, index
        self.shape, self.dtype, self._role = like.shape, like.dtype, role
        partitioner = Partitioner(1) if role is Role.SHARED else table.group.partitioner
        self._layout, self._take_snapshot = partitioner.layout(like), take_snapshot

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        self._take_snapshot()
        yield from self._snapshot().read(pieces)
        group = self._group
        group.call_all("a snapshot", "drop_snapshot", group.rank, self._table, self._index)

    def filled(self, source: ArrayStream) -> None:
        """Stages the rows of `source` on the servers. Only the first worker reads and sends them.

        Lists of touched rows are not sent, since each server rebuilds its own from the counts.
        """
        if self._group.leads():
            self._stage(source)

    def stage_whole(self, array: Any) -> None:
        self._stage(HostStream(np.asarray(array).astype(self.dtype, copy=False)))

    def _snapshot(self) -> ArrayStream:
        layout, shards = self._layout, range(self._layout.num_shards)
        if self._role is Role.LENGTH:
            lengths = self._read([...] * self._group.partitioner.num_servers)
            return HostStream(np.array(sum(lengths), self.dtype))
        # Each server lists its own rows. A stack's list is saved as it is, for `restore` to mend.
        if self._role is Role.IDS and len(self.shape) == 1:
            lengths = self._read([...] * len(shards), self._index + 1)
            lists = self._read([slice(int(length)) for length in lengths])
            ids = np.concatenate(list(map(layout.ids_on, shards, lists)))
            return HostStream(np.pad(ids, (0, layout.num_rows - len(ids))))
        return RowStream(self, self._rows) if self.shape else HostStream(self._read([...])[0])

    def _rows(self, rows: range) -> np.ndarray:
        layout, shards = self._layout, range(self._layout.num_shards)
        blocks = self._read([layout.rows_between(x, rows.start, rows.stop) for x in shards])
        first = rows.start % len(shards)  # The shard that has the first of the rows.
        return layout.interleaved(blocks[first:] + blocks[:first])

    def _stage(self, source: ArrayStream) -> None:
        start, servers = 0, range(self._group.partitioner.num_servers)
        for number, chunk in enumerate(source.whole_rows()):
            blocks = [self._layout.block(chunk, server, start) for server in servers]
            calls = [(self._table, "stage", self._index, block, number == 0) for block in blocks]
            self._group.start("sending an array", "shard", calls, once=True)()
            start += len(chunk) if self.shape else 0

    def _read(self, rows: Sequence[Any], index: int | None = None) -> list[np.ndarray]:
        """What each of the first servers has at its entry of `rows`."""
        which = self._group.rank, self._table, self._index if index is None else index
        return self._group.start("a snapshot", "read_snapshot", [(*which, own) for own in rows])()
