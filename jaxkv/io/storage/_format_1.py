"""Reading format 1, in which the bytes of all arrays form one stream that is cut into files."""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxkv.distributed import chunk_bytes
from jaxkv.distributed.streams import Box, boxes

from ._index import ArrayEntry, CheckpointIndex, DamagedCheckpointError


class Format1Arrays:
    """The arrays of a checkpoint. Each has one checksum, so is verified whole when first read."""

    def __init__(self, path: Path, index: CheckpointIndex) -> None:
        self._path, self._index = path, index
        starts = itertools.accumulate(map(_size, index.arrays.values()), initial=0)
        self._starts = dict(zip(index.arrays, starts, strict=False))
        self._total = sum(map(_size, index.arrays.values()))
        self._verified: set[str] = set()

    def read(self, name: str, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        entry = self._index.arrays[name]
        dtype = entry.stored_dtype
        for box in pieces:
            self._verify(name, entry)
            first = int(np.ravel_multi_index([x.start for x in box], entry.shape)) if box else 0
            start, shape = self._starts[name] + first * dtype.itemsize, boxes.shape_of(box)
            parts = self._bytes(start, start + math.prod(shape) * dtype.itemsize)
            yield np.concatenate(list(parts)).view(dtype).reshape(shape)

    def _verify(self, name: str, entry: ArrayEntry) -> None:
        if name not in self._verified:
            checksum, start = 0, self._starts[name]
            for part in self._bytes(start, start + _size(entry)):
                checksum = zlib.crc32(part.data, checksum)
            if [checksum] != entry.checksums:
                raise DamagedCheckpointError.at(self._path, f"the array {name} fails its checksum")
            self._verified.add(name)

    def _bytes(self, start: int, stop: int) -> Iterator[np.ndarray]:
        try:
            file_size = max(self._file(0).stat().st_size, 1)  # All but the last have this size.
            while start < stop:
                number, offset = divmod(start, file_size)
                if self._file(number).stat().st_size > self._total - number * file_size:
                    raise DamagedCheckpointError.at(self._path, f"its piece {number} is too long")
                count = min(stop - start, file_size - offset, chunk_bytes())
                part = np.fromfile(self._file(number), np.uint8, count, offset=offset)
                if len(part) < count:
                    raise DamagedCheckpointError.at(self._path, f"its piece {number} is cut short")
                yield part
                start += count
        except FileNotFoundError as error:
            raise DamagedCheckpointError.at(self._path, f"{error.filename} is missing") from error

    def _file(self, number: int) -> Path:
        """The path of a piece, which Orbax stored as one uncompressed chunk."""
        return self._path / self._index.data / str(number) / "bytes" / "c" / "0"


def _size(entry: ArrayEntry) -> int:
    return math.prod(entry.shape) * entry.stored_dtype.itemsize
