"""A parameter server. Ray runs it as an actor, which takes one call at a time."""

import collections
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv.store._base import KVStoreError
from jaxkv.store.servers._blocks import Dealer
from jaxkv.store.servers._holding import Holding
from jaxkv.store.servers._roster import Roster

_SECONDS_UNHEARD = 3600.0
_CALLS_REMEMBERED = 1024  # Far more than a worker has in flight.


class Server:
    """Holds blocks of trees, each under a number that all workers know it by."""

    def __init__(self, index: int, num_workers: int, uses_x64: bool) -> None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jax.config.update("jax_enable_x64", uses_x64)
        self._index, self._num_workers, self._roster = index, num_workers, Roster()
        self._holdings: dict[int, Holding] = {}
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

    def roster(self, method: str, *arguments: Any) -> Any:
        return getattr(self._roster, method)(*arguments)

    def holding(self, tree: int, method: str, *arguments: Any) -> Any:
        return getattr(self._holding(tree), method)(*arguments)

    def create(self, tree: int, types: Any, dealer: Dealer, make: bytes | None) -> None:
        self._holdings[tree] = Holding(types, dealer, self._index, make)

    def release(self, rank: int, trees: Sequence[int]) -> None:
        """Frees the trees that no worker refers to any more."""
        for tree in trees:
            self._released[tree].add(rank)
            self._snapshots.pop((rank, tree), None)
            if len(self._released[tree]) == self._num_workers:
                del self._released[tree]
                self._holdings.pop(tree, None)

    def push(self, rank: int, pushes: Mapping[int, tuple[Any, Any]]) -> list[bool]:
        """Applies each tree's parts and notes the worker's clock. Returns each `is_lazy`."""
        checked = {tree: self._holding(tree).checked(parts) for tree, (parts, _) in pushes.items()}
        for tree, (_, clock) in pushes.items():
            self._holdings[tree].push(checked[tree])
            self.set_clock(rank, tree, clock)
        return [self._holdings[tree].is_lazy for tree in pushes]

    def pull(self, requests: Mapping[int, Sequence[Any]]) -> list[list[np.ndarray | None]]:
        return [self._holding(tree).pull(wanted) for tree, wanted in requests.items()]

    def set_clock(self, rank: int, tree: int, clock: tuple[int, float]) -> None:
        self._holding(tree).clocks[rank] = clock

    def clocks(self, tree: int) -> dict[int, tuple[int, float]]:
        return self._holding(tree).clocks

    def take_snapshot(self, rank: int, tree: int) -> None:
        """Copies a tree as it is now, so that pushes can go on while `rank` reads it."""
        self._snapshots.pop((rank, tree), None)
        self._snapshots[rank, tree] = dict(enumerate(self._holding(tree).snapshot()))

    def read_snapshot(self, rank: int, tree: int, index: int, rows: Any) -> np.ndarray:
        return self._snapshots[rank, tree][index][rows]

    def drop_snapshot(self, rank: int, tree: int, index: int) -> None:
        self._snapshots[rank, tree].pop(index, None)

    def _holding(self, tree: int) -> Holding:
        if tree not in self._holdings:
            raise KVStoreError(f"Server {self._index} holds no tree {tree!r}.")
        return self._holdings[tree]

    def _exit_when_abandoned(self) -> None:
        """A job whose workers all crashed must not keep a cluster's memory for ever."""
        while time.monotonic() - self._last_heard < _SECONDS_UNHEARD:
            time.sleep(60)
        os._exit(0)
