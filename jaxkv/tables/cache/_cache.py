"""The cached rows of all of a model's tables."""

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxkv.core import LARGE_TABLE, HeldInterrupt, Shaped
from jaxkv.kernels.reference import MOST_ROWS
from jaxkv.optim.step import Pending

from ._plans import Directory, Report
from ._rows import CachedRows, PendingList, Places

_GROWTH = 1.5  # So that batches which keep growing compile few programs.


def capacities_for(tables: Mapping[str, Shaped], size: float) -> dict[str, int]:
    """The number of slots of each table, for an integer number of rows or a share of them."""

    def capacity(like: Shaped) -> int:
        if isinstance(size, int):
            return size
        is_large = math.prod(like.shape) >= LARGE_TABLE
        return max(round(size * like.shape[0]), 1) if is_large else like.shape[0]

    return {name: min(capacity(like), like.shape[0], MOST_ROWS) for name, like in tables.items()}


class Cache:
    """The slots of some tables, whose whole arrays it has in its care.

    A table's *leaves* are its parameters and then its optimizer state, as one list. Those that the
    cache has taken over are not to be read there until `write_back` has put them in again.

    Attributes:
        size: The trainer's `cache` that it was opened for. None if it only serves files.
        owners: The table of each leaf that goes by row.
        ahead: What its user has noted about the plan that is waiting, until the rows are moved.
        hit_rate: The share of the last plan's lookups whose rows were in the cache.
        steps_to_sweep: How many more steps may pass before rows that lag must be looked for.
    """

    def __init__(
        self,
        leaves: list[Any],
        structure: Any,
        owners: Mapping[int, str],
        capacities: Mapping[str, int],
        size: float | None,
        places: tuple[Sharding, Sharding],
    ) -> None:
        """`places` are those of the homes and of the slots."""
        self.size, self.owners, self._places = size, owners, Places(*places)
        self._lock = threading.RLock()
        self.ahead: Any = None
        self.hit_rate, self.steps_to_sweep = 1.0, 0
        numbered = structure.unflatten(range(len(leaves)))
        nodes = jax.tree.leaves(numbered, lambda node: isinstance(node, Pending))
        lists = [PendingList._make(node[1:]) for node in nodes if isinstance(node, Pending)]
        self._tables: dict[str, CachedRows] = {}
        for name, capacity in capacities.items():
            homes = {index: leaves[index] for index, owner in owners.items() if owner == name}
            own = [x for x in lists if x.touched in homes]
            self._tables[name] = self._filled(homes, own, leaves, capacity)

    @property
    def capacities(self) -> dict[str, int]:
        return {name: rows.capacity for name, rows in self._tables.items()}

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Keeps other threads and Ctrl-C out. Even a function that only reads rows moves them."""
        with self._lock, HeldInterrupt(lambda: False):
            yield

    def directories(self, names: list[str]) -> list[Directory]:
        """The directories to make a plan on. The last plan must have been followed."""
        return [self._tables[name].directory for name in names]

    def take_plan(self, names: list[str], plans: list[tuple[Directory, Report]]) -> None:
        for name, (directory, report) in zip(names, plans, strict=True):
            self._tables[name].directory, self._tables[name].report = directory, report

    def move(self, leaves: list[Any], may_grow: bool = False) -> bool:
        """Follows the plan that is waiting, if any. Returns whether all its rows are now here.

        If not, and it `may_grow`, there is room for the next attempt.
        """
        is_done, lookups, misses, self.ahead = True, 0, 0, None
        for name, rows in self._tables.items():
            if rows.report is None:
                continue
            moves = rows.move()
            if rows.is_spoilt or (moves.needed and may_grow):
                rows.write_back()
                gathered = sum(int(leaves[own.num_touched]) for own in rows.lists)
                # Gathered rows must stay well clear of the least recent, which are evicted.
                needed = math.ceil((_GROWTH + bool(gathered)) * (moves.needed + gathered))
                capacity = max(rows.capacity, needed * may_grow)
                rows.held.clear()  # The device need not have room for both.
                self._tables[name] = self._filled(rows.homes, rows.lists, leaves, capacity)
            if moves.needed:
                is_done = False
            else:
                lookups, misses = lookups + moves.lookups, misses + moves.misses
        self.hit_rate = 1 - misses / max(lookups, 1)
        return is_done

    def in_slots(self, leaves: list[Any]) -> list[Any]:
        """The leaves with the slots in place of the tables, and then each table's ids by slot."""
        leaves = [*leaves, *(rows.ids for rows in self._tables.values())]
        for rows in self._tables.values():
            for index, array in rows.held.items():
                leaves[index] = array
        return leaves

    def take_step(self, results: dict[int, Any]) -> None:
        """Takes the new slots out of a step's results, which go by the numbers of the leaves."""
        self.steps_to_sweep -= 1
        for rows in self._tables.values():
            for index in rows.held.keys() & results.keys():
                rows.held[index], rows.is_dirty = results.pop(index), True

    def write_back(self, leaves: list[Any]) -> None:
        """Makes the tables among the leaves whole. The rows stay in the cache too."""
        for rows in self._tables.values():
            rows.write_back()
        self.show_homes(leaves)

    def show_homes(self, leaves: list[Any]) -> None:
        """Puts the homes among the leaves as they are: the cached rows may be older there."""
        for rows in self._tables.values():
            for index, home in rows.homes.items():
                leaves[index] = home

    @contextlib.contextmanager
    def lending(self, leaves: list[Any], wanted: Mapping[str, np.ndarray]) -> Iterator[None]:
        """A context in which some distinct rows are read and changed among the leaves."""
        self.move(leaves)
        tables = self._tables
        lent = {name: tables[name].lend(ids) for name, ids in wanted.items() if name in tables}
        self.show_homes(leaves)
        yield
        for rows in tables.values():
            rows.homes = {index: leaves[index] for index in rows.homes}
        for name, (ids, slots) in lent.items():
            tables[name].reload(ids, slots)

    def _filled(
        self, homes: dict[int, Any], lists: Sequence[PendingList], leaves: list[Any], capacity: int
    ) -> CachedRows:
        """New slots, with the rows that `accumulate` has gathered, since a step may need them."""
        pending = [np.asarray(homes[x.touched])[: int(leaves[x.num_touched])].copy() for x in lists]
        capacity = max(capacity, math.ceil(_GROWTH * sum(map(len, pending))))
        num_rows = next(iter(homes.values())).shape[0]
        return CachedRows(homes, lists, pending, min(capacity, num_rows), self._places)
