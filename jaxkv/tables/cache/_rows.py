"""One table's slots, and the moves of rows between them and their home."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxkv import kernels
from jaxkv.core import ordering
from jaxkv.distributed import capacity_for, chunk_bounds
from jaxkv.kernels.core import is_stored
from jaxkv.sparse import MAX_ROWS, take_rows

from ._plans import Directory, Moves, Report, found, planned

_MOST_PADDING = 1.5  # A move keeps its length until it is this many times the rows moved.


class RowsInPlace(abc.ABC):
    """A home that is no JAX array, such as a file. Its ids and rows are NumPy's."""

    @abc.abstractmethod
    def take(self, ids: np.ndarray) -> np.ndarray:
        """Reads rows. Padding reads the nearest one."""

    @abc.abstractmethod
    def put(self, ids: np.ndarray, rows: np.ndarray) -> None:
        """Replaces the rows of distinct ids. Padding changes nothing."""


class Places(NamedTuple):
    """Where the homes and the directory are, and where the slots are."""

    host: Sharding
    device: Sharding


class PendingList(NamedTuple):
    """The numbers of the leaves with which `accumulate` lists a table's rows."""

    listings: int
    touched: int
    num_touched: int


class CachedRows:
    """The cached rows of one table.

    Attributes:
        homes: The whole arrays that go by the table's rows, by their numbers among the leaves.
        held: The same arrays with one row for each slot. A list of ids lists slots there.
        ids: The id in each slot, or padding. It is with the slots, and changes when they do.
        report: That of a plan which the directory has taken, and which `move` has yet to follow.
        is_dirty: Whether a slot may differ from its home. If none does, no home is written to.
    """

    def __init__(
        self,
        homes: dict[int, Any],
        lists: Sequence[PendingList],
        pending: Sequence[np.ndarray],
        capacity: int,
        places: Places,
    ) -> None:
        """`pending` has the ids in each of the `lists`. Those rows are brought in."""
        self.homes, self.lists, self.capacity, self._places = homes, lists, capacity, places
        self.num_rows = next(iter(homes.values())).shape[0]
        self._by_row = [index for index in homes if all(index != own.touched for own in lists)]
        types = tuple(((capacity, *x.shape[1:]), x.dtype) for x in homes.values())
        self.ids, held = _maker(_empty_slots, places.device)(types)
        self.held = dict(zip(homes, held, strict=True))
        self.directory = _maker(Directory.empty, places.host)(capacity)
        self.report: Report | None = None
        self.is_dirty, self.is_spoilt, self._size = False, False, 0
        self._clean_before = 0  # Slots that were last seen before this time are as their homes.
        self._leaving: list[jax.Array] = []  # The ids and rows that were evicted last.
        for own, ids in zip(lists, pending, strict=True):
            if len(ids):
                self._bring_list(own, ids)

    def move(self) -> Moves:
        """Brings in the rows that the last plan has admitted, unless they do not fit.

        Nor do they fit if that would evict a row that `accumulate` has gathered a gradient for. The
        directory is then ahead of the slots, which are `is_spoilt`: only `write_back` may follow.
        """
        assert self.report is not None
        report, self.report = self.report, None
        moves = report.read()
        if moves.needed or not moves.admitted:
            return moves
        if not moves.admitted <= self._size <= _MOST_PADDING * moves.admitted:
            self._size = capacity_for(moves.admitted + moves.admitted // 8)
        ids, slots = _padded(moves.ids, self._size), _padded(moves.slots, self._size)
        counts = [self.held[own.listings] for own in self.lists]
        if moves.evicted and counts and _holds_any(counts, slots):
            self.is_spoilt = True
            return moves._replace(needed=report.count_slots())
        evicted = self._replace(ids, slots)
        self._leaving = evicted if moves.evicted and self.is_dirty else []
        return moves

    def write_back(self) -> None:
        """Makes the homes whole. The slots stay as they are."""
        if not self.is_dirty:
            return
        self._exchange(None)
        widest = max(self.held.values(), key=lambda array: array.nbytes)
        _, size = chunk_bounds(widest)[0]
        # The last step of `accumulate` changes rows that no plan has seen since they were gathered.
        since = 0 if self.lists else self._clean_before
        changed, now = self.directory.seen_since(since, self.capacity)
        for start in range(0, len(changed), size):
            self._send_home(_padded(changed[start : start + size]))
        self._clean_before = now - (self.report is not None)  # That plan's step is yet to come.
        for own in self.lists:
            listed = self._on_host([_listed_ids(self.ids, self.held[own.touched], self.num_rows)])
            self.homes[own.touched] = _with_start(self.homes[own.touched], *listed)
        self.is_dirty = False

    def lend(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Makes the homes of some distinct rows whole, so that they can be changed there.

        Returns:
            The ids and the slots of those that are cached, for `reload`.
        """
        assert self.report is None
        slots = np.asarray(_found(self.directory, _padded(ids), self.capacity))[: len(ids)]
        ids, slots = ids[slots >= 0], slots[slots >= 0]
        self._exchange(None)
        if len(slots) and self.is_dirty:
            self._send_home(_padded(slots))
        return ids, slots

    def reload(self, ids: np.ndarray, slots: np.ndarray) -> None:
        """Reads some cached rows from their homes again."""
        if len(ids):
            self._replace(_padded(ids), _padded(slots))

    def _bring_list(self, own: PendingList, ids: np.ndarray) -> None:
        given = self.directory, _padded(ids), self.num_rows, self.capacity
        self.directory, self.report = _planned(*given)
        slots = self.report.slots
        self.move()
        listed = np.pad(np.asarray(slots)[: len(ids)], (0, self.capacity - len(ids)))
        self.held[own.touched] = jax.device_put(listed, self._places.device)

    def _replace(self, ids: np.ndarray, slots: np.ndarray) -> list[jax.Array]:
        """Puts rows into slots, and returns the ids and the rows that were there."""
        rows = self._exchange(ids)
        if self._places.device != self._places.host:
            rows = jax.device_put(rows, self._places.device)
        arrays = [self.ids, *(self.held[index] for index in self._by_row)]
        (self.ids, *held), evicted = _swap(arrays, slots, [ids, *rows])
        self.held.update(zip(self._by_row, held, strict=True))
        return evicted

    def _send_home(self, slots: np.ndarray) -> None:
        self._leaving = _read([self.ids, *(self.held[index] for index in self._by_row)], slots)
        self._exchange(None)

    def _exchange(self, wanted: np.ndarray | None) -> list[Any]:
        """Writes the rows that are leaving to their homes, and then reads the `wanted` ones."""
        if not self._leaving and wanted is None:
            return []
        ids, *rows = self._on_host(self._leaving) or [None] * (1 + len(self._by_row))
        written = dict(zip(self._by_row, rows, strict=True))
        arrays = {i: x for i in written if not isinstance(x := self.homes[i], RowsInPlace)}
        read: dict[int, Any] = {}
        if arrays and self._leaving:
            homes, read = _put_and_take(arrays, ids, {i: written[i] for i in arrays}, wanted)
            self.homes.update(homes)
        elif arrays:
            read = _take(arrays, wanted)
        for index in written.keys() - arrays.keys():
            if self._leaving:
                self.homes[index].put(np.asarray(ids), np.asarray(written[index]))
            if wanted is not None:
                read[index] = self.homes[index].take(wanted)
        self._leaving = []
        return [] if wanted is None else [read[index] for index in written]

    def _on_host(self, arrays: list[jax.Array]) -> list[Any]:
        is_there = self._places.device == self._places.host
        return arrays if is_there else jax.device_put(arrays, self._places.host)


def _padded(numbers: np.ndarray, size: int = 0) -> np.ndarray:
    """Pads ids or slots to one of a few lengths, since each is compiled."""
    padded = np.full(size or capacity_for(len(numbers), sizes_per_doubling=1), MAX_ROWS, np.int32)
    padded[: len(numbers)] = numbers
    return padded


@functools.cache
def _maker(make: Any, place: Sharding) -> Any:
    return jax.jit(make, static_argnums=0, out_shardings=place)


def _empty_slots(types: Sequence[tuple[Any, Any]]) -> tuple[jax.Array, list[jax.Array]]:
    return jnp.full(types[0][0][0], MAX_ROWS, jnp.int32), [jnp.zeros(*like) for like in types]


def _rows_of(arrays: Sequence[jax.Array], ids: jax.Array) -> list[jax.Array]:
    """The same rows of each array. Like ones share one call of a kernel."""
    read = iter(kernels.look_up([kernels.Lookup(x, ids) for x in arrays if is_stored(x.dtype)]))
    return [next(read) if is_stored(x.dtype) else take_rows(x, ids) for x in arrays]


@jax.jit
def _read(arrays: list[jax.Array], slots: jax.Array) -> list[jax.Array]:
    """The ids and the rows in some slots. The first array has the ids."""
    ids, *rows = _rows_of(arrays, slots)
    return [jnp.where(slots < len(arrays[0]), ids, MAX_ROWS), *rows]


@functools.partial(jax.jit, donate_argnums=0)
def _swap(arrays: list[jax.Array], slots: jax.Array, rows: list[jax.Array]) -> Any:
    old = _read(arrays, slots)
    later = ordering.after(slots, *old)
    return kernels.put_each(arrays, later, rows), old


@jax.jit
def _take(homes: dict[int, jax.Array], ids: jax.Array) -> dict[int, jax.Array]:
    return dict(zip(homes, _rows_of([*homes.values()], ids), strict=True))


@functools.partial(jax.jit, donate_argnums=0)
def _put_and_take(
    homes: dict[int, jax.Array], ids: jax.Array, rows: dict[int, jax.Array], wanted: Any
) -> Any:
    written = kernels.put_each([*homes.values()], ids, [rows[index] for index in homes])
    read = {} if wanted is None else dict(zip(homes, _rows_of(written, wanted), strict=True))
    return dict(zip(homes, written, strict=True)), read


@jax.jit
def _holds_any(counts: list[jax.Array], slots: jax.Array) -> jax.Array:
    is_slot = slots < len(counts[0])
    return jnp.any(jnp.stack([(take_rows(own, slots) != 0) & is_slot for own in counts]))


@jax.jit
def _listed_ids(ids: jax.Array, slots: jax.Array, num_rows: int) -> jax.Array:
    """Past its end, a list may name empty slots."""
    return jnp.minimum(take_rows(ids, slots), num_rows - 1)


@functools.partial(jax.jit, donate_argnums=0)
def _with_start(array: jax.Array, start: jax.Array) -> jax.Array:
    return array.at[: len(start)].set(start)


@functools.partial(jax.jit, static_argnums=(2, 3), donate_argnums=0)
def _planned(directory: Directory, ids: jax.Array, num_rows: int, capacity: int) -> Any:
    return planned(directory, ids, 0, num_rows, capacity)


_found = jax.jit(found, static_argnums=2)
