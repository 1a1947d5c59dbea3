"""A checkpoint's data: the bytes of all its arrays in one stream, which is cut into pieces."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np

from jaxkv.store._layout import chunk_bounds
from jaxkv.train import _checkpoint_orbax as orbax
from jaxkv.train._checkpoint_index import DamagedCheckpointError, Entry, Index

_PIECE_BYTES = 64 * 2**20


def write(data: Path, contents: Iterable[np.ndarray], rank: int, num_workers: int) -> None:
    """Stores this worker's share of the pieces in the directory `data`."""
    failure = None
    for number, parts in enumerate(_pieces(contents)):
        if number % num_workers == rank and failure is None:
            try:
                orbax.write(data / str(number), np.concatenate(parts))
            except OSError as error:
                if num_workers == 1:
                    raise
                failure = error  # The others need this worker's rows to reach the end.
    if failure is not None:
        raise failure


def _pieces(contents: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
    parts, room = [], _PIECE_BYTES
    for content in contents:
        while len(content):
            parts.append(content[:room])
            content, room = content[room:], room - len(parts[-1])
            if not room:
                yield parts
                parts, room = [], _PIECE_BYTES
    if parts:
        yield parts


class Reader:
    """Reads a checkpoint's arrays in the index's order, holding one piece at a time."""

    def __init__(self, path: Path, index: Index) -> None:
        self._path, self._rest = path, np.zeros(0, np.uint8)
        self._pieces = (orbax.read(path, f"{index.data}/{n}") for n in itertools.count())

    def chunks(self, name: str, entry: Entry) -> Iterator[np.ndarray]:
        """Yields the next array a few rows at a time, and after the last verifies them."""
        shapes = [entry.shape]
        if entry.shape:
            bounds = chunk_bounds(jax.ShapeDtypeStruct(entry.shape, entry.stored_dtype))
            shapes = [(stop - start, *entry.shape[1:]) for start, stop in bounds]
        return self._verified(name, entry, shapes)

    def whole(self, name: str, entry: Entry) -> np.ndarray:
        (array,) = self._verified(name, entry, [entry.shape])
        return array

    def _verified(
        self, name: str, entry: Entry, shapes: list[tuple[int, ...]]
    ) -> Iterator[np.ndarray]:
        checksum = 0
        for shape in shapes:
            content = self._take(math.prod(shape) * entry.stored_dtype.itemsize)
            checksum = zlib.crc32(content.data, checksum)
            yield np.ndarray(shape, entry.stored_dtype, buffer=content.data)
        if checksum != entry.crc32:  # Orbax reads a lost file as zeros, without a word.
            raise DamagedCheckpointError.at(self._path, f"the array {name} fails its checksum")

    def _take(self, size: int) -> np.ndarray:
        content, done = np.empty(size, np.uint8), 0
        while done < size:
            if not len(self._rest):
                self._rest = next(self._pieces)
            part, self._rest = self._rest[: size - done], self._rest[size - done :]
            content[done : done + len(part)] = part
            done += len(part)
        return content
