"""A parameter server. Ray runs it as an actor, which takes one call at a time."""

import collections
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv.core import KVStoreError, PyTree

from ._partitioner import Partitioner
from ._registry import Registry
from ._shard import Request, Shard

_SECONDS_UNHEARD = 3600.0
_CALLS_REMEMBERED = 1024  # Far more than a worker has in flight.


class Server:
    """Holds shards of tables, each under a number that all workers know it by."""

    def __init__(self, index: int, num_workers: int, uses_x64: bool) -> None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jax.config.update("jax_enable_x64", uses_x64)
        self._index, self._num_workers, self._registry = index, num_workers, Registry()
        self._shards: dict[int, Shard] = {}
        self._released: dict[int, set[int]] = collections.defaultdict(set)
        self._snapshots: dict[tuple[int, int], dict[int, np.ndarray]] = {}
        self._answers: dict[str, dict[int, Any]] = collections.defaultdict(dict)
        self._last_heard = time.monotonic()
        threading.Thread(target=self._exit_when_abandoned, daemon=True).start()

    def serve(self, ticket: tuple[str, int] | None, method: str, *arguments: Any) -> Any:
        """Runs a method. A call that comes again with the same `ticket` is not run again."""
        self._last_heard = time.monotonic()
        if ticket is None:
            return getattr(self, method)(*arguments)
        sender, number = ticket
        answers = self._answers[sender]
        if number not in answers:
            answers[number] = getattr(self, method)(*arguments)
            if len(answers) > _CALLS_REMEMBERED:
                del answers[next(iter(answers))]
        return answers[number]

    def num_bytes(self) -> int:
        """The size of all that it holds of tables and their state."""
        return sum(shard.num_bytes() for shard in self._shards.values())

    def registry(self, method: str, *arguments: Any) -> Any:
        return getattr(self._registry, method)(*arguments)

    def shard(self, table: int, method: str, *arguments: Any) -> Any:
        return getattr(self._shard(table), method)(*arguments)

    def create(
        self, table: int, types: PyTree, partitioner: Partitioner, make: bytes | None
    ) -> None:
        self._shards[table] = Shard(types, partitioner, self._index, make)

    def release(self, rank: int, tables: Sequence[int]) -> None:
        """Frees the tables that no worker refers to any more."""
        for table in tables:
            self._released[table].add(rank)
            self._snapshots.pop((rank, table), None)
            if len(self._released[table]) == self._num_workers:
                del self._released[table]
                self._shards.pop(table, None)

    def push(self, rank: int, pushes: Mapping[int, tuple[Any, Any]], bookmarks: Any = None) -> None:
        """Applies each table's messages, and notes the worker's clock and bookmark."""
        checked = {table: self._shard(table).checked(own) for table, (own, _) in pushes.items()}
        for table, (_, clock) in pushes.items():
            self._shards[table].push(checked[table])
            self._shards[table].set_clock(rank, clock)
            if bookmarks and bookmarks[table]:
                self._shards[table].set_bookmark(rank, bookmarks[table])

    def pull(self, requests: Mapping[int, Request]) -> list[dict[Any, np.ndarray]]:
        return [self._shard(table).pull(wanted) for table, wanted in requests.items()]

    def take_snapshot(self, rank: int, table: int) -> dict[int, Any]:
        """Copies a table, so that pushes can go on while `rank` reads it. Returns its bookmarks."""
        self._snapshots.pop((rank, table), None)
        self._snapshots[rank, table] = dict(enumerate(self._shard(table).snapshot()))
        return self._shard(table).bookmarks

    def read_snapshot(self, rank: int, table: int, index: int, rows: Any) -> np.ndarray:
        return self._snapshots[rank, table][index][rows]

    def drop_snapshot(self, rank: int, table: int, index: int) -> None:
        self._snapshots[rank, table].pop(index, None)

    def _shard(self, table: int) -> Shard:
        if table not in self._shards:
            raise KVStoreError(f"Server {self._index} holds no table {table!r}.")
        return self._shards[table]

    def _exit_when_abandoned(self) -> None:
        """Ends the server once all workers are silent, so that a crashed job frees its memory."""
        while time.monotonic() - self._last_heard < _SECONDS_UNHEARD:
            time.sleep(60)
        os._exit(0)
