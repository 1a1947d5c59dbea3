"""A checkpoint's data: the bytes of all its arrays in one stream, which is cut into pieces."""

import bisect
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np

from jaxkv.distributed import chunk_bounds

from . import _orbax as orbax
from ._index import DamagedCheckpointError, Entry, Index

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
    """Reads a checkpoint's arrays, holding one piece at a time. The index's order is quickest."""

    def __init__(self, path: Path, index: Index) -> None:
        self._path, self._index = path, index
        sizes = (_size(entry.shape, entry) for entry in index.arrays.values())
        self._starts = dict(zip(index.arrays, itertools.accumulate(sizes, initial=0), strict=False))
        # Where each piece starts, up to the one after the piece that is held.
        self._piece_starts, self._piece = [0], np.zeros(0, np.uint8)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        """Yields an array a few rows at a time, and after the last verifies them."""
        entry = self._index.arrays[name]
        shapes = [entry.shape]
        if entry.shape:
            bounds = chunk_bounds(jax.ShapeDtypeStruct(entry.shape, entry.stored_dtype))
            shapes = [(stop - start, *entry.shape[1:]) for start, stop in bounds]
        return self._verified(name, shapes)

    def whole(self, name: str) -> np.ndarray:
        (array,) = self._verified(name, [self._index.arrays[name].shape])
        return array

    def _verified(self, name: str, shapes: list[tuple[int, ...]]) -> Iterator[np.ndarray]:
        entry, start, checksum = self._index.arrays[name], self._starts[name], 0
        for shape in shapes:
            content = self._take(start, _size(shape, entry))
            start, checksum = start + len(content), zlib.crc32(content.data, checksum)
            yield np.ndarray(shape, entry.stored_dtype, buffer=content.data)
        if checksum != entry.crc32:  # Orbax reads a lost file as zeros, without a word.
            raise DamagedCheckpointError.at(self._path, f"the array {name} fails its checksum")

    def _take(self, start: int, size: int) -> np.ndarray:
        content, done, starts = np.empty(size, np.uint8), 0, self._piece_starts
        while done < size:
            number = bisect.bisect_right(starts, start + done) - 1
            if number != len(starts) - 2:
                self._piece = orbax.read(self._path, f"{self._index.data}/{number}")
                starts[number + 1 :] = [starts[number] + len(self._piece)]
            part = self._piece[start + done - starts[number] :][: size - done]
            content[done : done + len(part)] = part
            done += len(part)
        return content


def _size(shape: tuple[int, ...], entry: Entry) -> int:
    return math.prod(shape) * entry.stored_dtype.itemsize
