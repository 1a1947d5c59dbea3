"""Arrays in files, and compiled programs that read and write some of their rows.

XLA cannot change a mapped file in place. So in a program such an array is a number that names a
*version* of it. A write makes a new version, which notes the rows written, and a read looks through
the versions before it. The files change only once the program has ended.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxkv.core import Shaped, is_table_like, warn
from jaxkv.core.tracing import if_computed
from jaxkv.distributed.streams import ArrayStream, Box, RowStream
from jaxkv.tables import WritableView
from jaxkv.tables.cache import RowsInPlace

from ._folder import File, Folder

_NUMBER = jax.ShapeDtypeStruct((), np.int32)
_numbers = itertools.count()
_in_use: weakref.WeakValueDictionary[int, "_Version"] = weakref.WeakValueDictionary()


class FileArray(ArrayStream, RowsInPlace):
    """A table, or a part of its optimizer state. That of a template has no `file`."""

    def __init__(self, folder: Folder, like: Shaped, file: File | None = None) -> None:
        self.folder, self.file, self.shape, self.dtype = folder, file, like.shape, like.dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.file is None:
            raise ValueError("This table is part of a template, and has no rows to give.")
        return np.array(self.file.array, dtype, copy=copy)

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        np.asarray(self)  # Refuses a template.
        file = self.file
        assert file is not None
        return RowStream(self, lambda rows: file.rows(rows.start, rows.stop)).read(pieces)

    def filled(self, source: ArrayStream) -> Self:
        def all_rows() -> Iterator[np.ndarray]:
            yield from source.read(source.pieces())
            if source.shape[0] < self.shape[0]:
                yield np.asarray(self)[source.shape[0] :]

        return type(self)(self.folder, self, self.folder.mapped(self, all_rows()))

    def take(self, ids: np.ndarray) -> np.ndarray:
        self.folder.refuse_if_forked()
        return np.asarray(self).take(ids, 0, mode="clip")

    def put(self, ids: np.ndarray, rows: np.ndarray) -> None:
        self.folder.refuse_if_forked()
        is_listed = ids < self.shape[0]
        np.asarray(self)[ids[is_listed]] = rows[is_listed]

    def delete(self) -> None:
        """Gives the file up, though a state that is used up may still refer to this array."""
        self.file = None


@dataclasses.dataclass(eq=False)
class _Version:
    """An array with some writes over it, each of sorted ids and their rows.

    Attributes:
        alive: All versions of one call, which last as long as it does.
    """

    array: np.ndarray
    writes: tuple[tuple[np.ndarray, np.ndarray], ...]
    alive: list["_Version"]

    def numbered(self) -> np.int32:
        _in_use[number := next(_numbers) % 2**31] = self
        self.alive.append(self)
        return np.int32(number)

    def take(self, ids: np.ndarray) -> np.ndarray:
        rows = self.array.take(ids, axis=0, mode="clip")
        ids = ids.clip(0, len(self.array) - 1)
        for written, values in self.writes:
            places = np.searchsorted(written, ids).clip(max=len(written) - 1)
            is_written = written[places] == ids
            rows[is_written] = values[places[is_written]]
        return rows

    def written(self, ids: np.ndarray, rows: np.ndarray, adds: bool) -> Self:
        (real,) = np.nonzero((ids >= 0) & (ids < len(self.array)))
        distinct, firsts, places = np.unique(ids[real], return_index=True, return_inverse=True)
        values = rows[real[firsts]]
        if adds:
            values += self.take(distinct)
            repeats = np.delete(np.arange(len(real)), firsts)
            np.add.at(values, places[repeats], rows[real[repeats]])
        writes = (*self.writes, (distinct, values)) if len(real) else self.writes
        return dataclasses.replace(self, writes=writes)

    def whole(self) -> np.ndarray:
        return self.applied(self.array.copy())

    def applied(self, array: np.ndarray) -> np.ndarray:
        for ids, values in self.writes:
            array[ids] = values
        return array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Versioned(WritableView):
    """An array in a file, inside a program."""

    number: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})

    def whole(self) -> jax.Array:
        like = jax.ShapeDtypeStruct(self.shape, self.dtype)
        whole = _call(lambda x: _in_use[int(x)].whole(), like, self.number)
        message = (
            f"An array of shape {self.shape} is read whole from its file into memory. If that is "
            'for sparse_mode="dense", use "lazy" or "catch_up". Otherwise use offload=True.'
        )
        return if_computed(whole, lambda: warn(message)) if is_table_like(self.shape) else whole

    def like(self, value: Any) -> "Versioned":
        if isinstance(value, Versioned):
            return value

        def keep(number: np.ndarray, array: np.ndarray) -> np.int32:
            return _Version(np.array(array), (), _in_use[int(number)].alive).numbered()

        return dataclasses.replace(self, number=_call(keep, _NUMBER, self.number, value))

    def rows(self, ids: jax.Array) -> jax.Array:
        def read(number: np.ndarray, ids: np.ndarray) -> np.ndarray:
            return _in_use[int(number)].take(np.asarray(ids))

        return _call(
            read, jax.ShapeDtypeStruct((len(ids), *self.shape[1:]), self.dtype), self.number, ids
        )

    def put(self, ids: jax.Array, rows: jax.Array) -> Self:
        return self._written(ids, rows, adds=False)

    def add(self, ids: jax.Array, rows: jax.Array) -> Self:
        return self._written(ids, rows, adds=True)

    def _written(self, ids: jax.Array, rows: jax.Array, adds: bool) -> Self:
        def write(number: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> np.int32:
            return _in_use[int(number)].written(np.asarray(ids), np.asarray(rows), adds).numbered()

        return dataclasses.replace(self, number=_call(write, _NUMBER, self.number, ids, rows))


def _call(function: Callable[..., Any], like: Any, *arguments: Any) -> jax.Array:
    return jax.pure_callback(function, like, *arguments)


def call_on_files(
    program: Callable[..., Any], inputs: Sequence[Any], homes: Sequence[Any]
) -> list[Any]:
    """Runs a program on flat arrays. A result whose home is a `FileArray` is written to that."""
    alive: list[_Version] = []

    def versioned(x: FileArray) -> Versioned:
        x.folder.refuse_if_forked()
        return Versioned(_Version(np.asarray(x), (), alive).numbered(), x.shape, x.dtype)  # type: ignore[arg-type]

    try:
        results = program(*(versioned(x) if isinstance(x, FileArray) else x for x in inputs))
        results = jax.block_until_ready(results)
        changes = {
            index: _change(results[index], home)
            for index, home in enumerate(homes)
            if isinstance(home, FileArray)
        }
    finally:
        alive.clear()
    for index, version in changes.items():
        target, results[index] = np.asarray(homes[index]), homes[index]
        if version.array is not target:
            target[...] = version.array
        version.applied(target)
    return results


def _change(result: Any, home: FileArray) -> _Version:
    """What to write to a file. A result from another file is read now, before any is written."""
    if not isinstance(result, Versioned):
        return _Version(np.asarray(result), (), [])
    version = _in_use[int(result.number)]
    return version if version.array is np.asarray(home) else _Version(version.whole(), (), [])
