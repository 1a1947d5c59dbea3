"""A loaded model's arrays: the rows in a mapped export, and those that deltas have brought."""

import copy
import functools
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv.core import LARGE_TABLE, AnyArray, Shape
from jaxkv.distributed import aligned, chunk_bounds, chunk_bytes
from jaxkv.io.model_file import Decoder, Layout, MappedFile
from jaxkv.kernels.core import is_stored

from ._sorted_map import SortedMap

# A program is compiled for one size of appendix. So that starts large, which costs only addresses.
_FIRST_APPENDIX_BYTES = 2**28


class Appendix:
    """Memory for the rows that deltas bring to one array.

    A model and those that come of it share one. Each slot is written once, before any model refers
    to it, so no request sees a row change.
    """

    def __init__(self, types: Sequence[jax.ShapeDtypeStruct]) -> None:
        self._types, self.capacity, self.used = types, types[0].shape[0], 0
        self._lock = threading.RLock()

    @property
    def parts(self) -> list[np.ndarray]:
        with self._lock:
            return self._parts

    @functools.cached_property
    def _parts(self) -> list[np.ndarray]:
        return [aligned(x.shape, x.dtype) for x in self._types]

    def append(self, parts: Sequence[np.ndarray], most: int) -> np.ndarray | None:
        """Adds rows and returns their slots, unless it would then have more than `most`."""
        with self._lock:
            start, stop = self.used, self.used + len(parts[0])
            if stop > min(most, self.capacity):
                return None
            self.used = stop
        for own, part in zip(self.parts, parts, strict=True):
            own[start:stop] = part
        return np.arange(start, stop)


class StoredArray:
    """One array of a loaded model. It never changes: a delta gives another.

    A row's *place* counts through the export's stored rows, and on through the appendix.
    """

    def __init__(self, file: MappedFile, described: Mapping[str, Any]) -> None:
        self._file, self._tensors = file, described["tensors"]
        self.label = described.get("label", self._tensors[0])
        self.layout = self._in_file = layout = Layout.from_described(described)
        self.type = jax.ShapeDtypeStruct(layout.shape, layout.dtype)
        self.decode = Decoder(layout.kind, self.type)
        self.is_small = bool(layout.key) or math.prod(layout.shape) < LARGE_TABLE
        self._shapes = [x.shape for x in layout.row_types(layout.num_stored)]
        self._row_bytes = max(sum(x.size * x.dtype.itemsize for x in layout.row_types(1)), 1)
        capacity = min(2 * layout.num_rows, _FIRST_APPENDIX_BYTES // self._row_bytes)
        self._appendix = Appendix(layout.row_types(max(capacity, 1)))
        index = np.int32 if layout.num_rows < 2**28 else np.int64
        self._changed = SortedMap(np.zeros(0, index), np.zeros(0, index))
        self._on_device: jax.Array | None = None

    def updated(self, delta: MappedFile, described: Mapping[str, Any]) -> "StoredArray":
        old, layout = self.layout, Layout.from_described(described)
        gaps, *parts = map(delta.whole, described["tensors"])
        if layout == old and not len(gaps):
            return self
        new, index = copy.copy(self), self._changed.keys.dtype
        new.layout, new._on_device = layout, None
        rows = gaps.cumsum(dtype=index)
        # A row that is stored from now on, and that the delta lacks, is the copy that it was.
        copies = np.arange(old.num_leading, min(layout.num_leading, old.num_rows - 2), dtype=index)
        copies = np.setdiff1d(copies, rows, assume_unique=True)
        new._changed = self._changed.with_entries(copies, self.places(copies))
        slots = new._appended(parts)
        new._changed = new._changed.with_entries(rows, slots + self._in_file.num_stored)
        return new

    def _appended(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Adds rows. Once half the appendix is out of date, this array moves to a new one."""
        needed, first = len(self._changed) + len(parts[0]), self._in_file.num_stored
        most = 2 * needed + chunk_bytes() // self._row_bytes
        if (slots := self._appendix.append(parts, most)) is not None:
            return slots
        old, capacity = self._appendix, self._appendix.capacity
        while capacity < 2 * min(needed, self.layout.num_rows):
            capacity *= 2
        self._appendix, places = Appendix(self.layout.row_types(capacity)), self._changed.values
        places, moved = places.copy(), np.flatnonzero(places >= first)
        step = -(-chunk_bytes() // self._row_bytes)
        for own in np.split(moved, range(step, len(moved), step)):
            rows = [part.take(places[own] - first, axis=0) for part in old.parts]
            places[own] = self._appendix.append(rows, capacity) + first  # type: ignore[operator]
        self._changed = SortedMap(self._changed.keys, places)
        return self._appendix.append(parts, capacity)  # type: ignore[return-value]

    def places(self, rows: np.ndarray) -> np.ndarray:
        if not len(self._changed) and self.layout is self._in_file:
            return self.layout.places(rows)
        rows = self.layout.originals(rows)
        return np.maximum(self._changed.get(rows), self._in_file.places(rows))  # Newer is later.

    def parts(self, rows: np.ndarray | range, may_alias: bool = False) -> list[np.ndarray]:
        """Some rows, in any shape, of each tensor. `may_alias` is as for `MappedFile.rows`."""
        if not isinstance(rows, range):
            return self._parts_at(self.places(rows))
        if rows.stop > min(self.layout.num_leading, self._in_file.num_leading):
            return self.parts(np.arange(rows.start, rows.stop, dtype=self._changed.keys.dtype))
        keys, places = self._changed.keys, self._changed.values
        start, stop = keys.searchsorted(np.array([rows.start, rows.stop], keys.dtype))
        parts = self._from_file(slice(rows.start, rows.stop), may_alias and start == stop)
        if start < stop:
            for part, new in zip(parts, self._parts_at(places[start:stop]), strict=True):
                _put_rows(part, keys[start:stop] - rows.start, new)
        return parts

    def table_parts(self, rows: np.ndarray | range) -> list[np.ndarray]:
        """`parts` of a matrix, which may alias. It may be so wide that it is stored by elements."""
        if self.layout.row_axes == 1:
            return self.parts(rows, may_alias=True)
        return self.parts(_runs_from(np.asarray(rows), self.type.shape[1]))

    def rows(self, ids: np.ndarray, shape: Shape) -> np.ndarray:
        """Some rows, all in range, of the array as if it had `shape`: a stack's may be flat."""
        count = self.layout.num_rows
        if count < shape[0]:  # Each is a part of a stored row.
            rows, within = np.divmod(ids.reshape(-1), shape[0] // count)
            values = self._decoded(rows).reshape(ids.size, shape[0] // count, *shape[1:])
            return values[np.arange(ids.size), within].reshape(ids.shape + shape[1:])
        rows = ids if count == shape[0] else _runs_from(ids, count // shape[0])
        return self._decoded(rows).reshape(ids.shape + shape[1:])

    def whole(self) -> AnyArray:
        layout = self.layout
        array: Any = np.empty((layout.num_rows, *layout.row_shape), layout.dtype)
        for start, stop in chunk_bounds(array):
            array[start:stop] = self._decoded(range(start, stop))
        array = array.reshape(layout.shape)
        return jax.random.wrap_key_data(array, impl=layout.key) if layout.key else array

    def on_device(self) -> jax.Array:
        if self._on_device is None:
            with jax.ensure_compile_time_eval():
                self._on_device = jax.device_put(self.whole())
        return self._on_device

    def mapped(self) -> tuple[jax.Array, jax.Array] | None:
        """The stored rows and the appendix without a copy, if kernels can read them so."""
        table = self._file.unverified(self._tensors[0]).reshape(self._shapes[0])
        is_read = is_stored(table.dtype) and self.type.dtype in (table.dtype, np.float32)
        if not is_read or len(table) + self._appendix.capacity >= 2**31:
            return None
        own, appendix = map(_aliased, (table, self._appendix.parts[0]))
        return None if own is None or appendix is None else (own, appendix)

    def verified_places(self, rows: np.ndarray) -> np.ndarray:
        """Where rows are in the `mapped` arrays. Those in the file are verified."""
        places = self.places(rows)
        own = np.minimum(places, self._in_file.num_stored - 1) if len(self._changed) else places
        self._file.verify_rows(self._tensors[0], own, self._shapes[0])
        return places

    def _decoded(self, rows: np.ndarray | range) -> np.ndarray:
        return self.decode(self.parts(rows))

    def _parts_at(self, places: np.ndarray) -> list[np.ndarray]:
        if not len(self._changed):
            return self._from_file(places)
        slots = places - self._in_file.num_stored
        if len(in_file := np.flatnonzero(slots < 0)) == places.size:
            return self._from_file(places)
        parts = [part.take(slots, axis=0, mode="clip") for part in self._appendix.parts]
        for part, own in zip(parts, self._from_file(places.take(in_file)), strict=True):
            _put_rows(part, in_file, own)
        return parts

    def _from_file(self, places: np.ndarray | slice, may_alias: bool = False) -> list[np.ndarray]:
        tensors = zip(self._tensors, self._shapes, strict=True)
        return [self._file.rows(name, places, shape, may_alias) for name, shape in tensors]


def _put_rows(array: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    """NumPy moves each row quicker as one element."""
    if rows.size:
        whole = f"V{rows.nbytes // len(rows)}"
        array.reshape(-1).view(whole)[places] = rows.reshape(-1).view(whole)


def _runs_from(ids: np.ndarray, length: int) -> np.ndarray:
    return ids[..., None].astype(np.int64) * length + np.arange(length)


def _aliased(array: np.ndarray) -> jax.Array | None:
    """A JAX array on the same memory, or None if JAX would copy it."""
    probe = jax.device_put(array.reshape(-1)[:64], may_alias=True)
    if probe.unsafe_buffer_pointer() != array.ctypes.data:
        return None
    return jax.device_put(array, may_alias=True)
