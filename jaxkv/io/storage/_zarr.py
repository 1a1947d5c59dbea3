"""A checkpoint's data: a Zarr array for each saved array, which TensorStore writes and reads."""

import collections
import contextlib
import errno
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxkv.core import TENSORSTORE
from jaxkv.distributed import chunk_bytes
from jaxkv.distributed.streams import Box, boxes

from ._index import ArrayEntry, CheckpointIndex, DamagedCheckpointError
from ._location import Location

_CHECKSUM_BYTES = 4
_ZARR_TYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


class Writer:
    """Writes a few pieces at a time. With `defers_errors`, an error is raised only on exit.

    Attributes:
        checksums: For each piece written, its array's number, its own number and its checksum.
    """

    def __init__(self, location: Location, data: str, defers_errors: bool) -> None:
        self._location, self._data, self._defers_errors = location, data, defers_errors
        self._failure: OSError | None = None
        self._in_flight: collections.deque[tuple[Any, int]] = collections.deque()
        self.checksums: list[tuple[int, int, int]] = []

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._defers_errors = True  # No write may outlast the deletion of a failed save's files.
        while self._in_flight:
            self._finish_oldest()
        failure, self._failure = self._failure, None
        if failure is not None and kind is None:
            raise failure

    def write(self, number: int, entry: ArrayEntry, box: Box, values: np.ndarray) -> None:
        """Starts writing one piece of an array. `values` must not change until the end."""
        array = _ZarrArray(self._location, f"{self._data}/{number}", entry)
        with self._attempt():
            if self._failure is None:
                values = np.ascontiguousarray(values, entry.stored_dtype)
                for future in array.start_write(box, values):
                    self._in_flight.append((future, values.nbytes))
                self.checksums.append((number, array.number_of(box), array.checksum(box, values)))
        most_bytes = self._location.pieces_in_flight * chunk_bytes()
        while sum(size for _, size in self._in_flight) > most_bytes:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        future, _ = self._in_flight[0]
        with self._attempt():
            try:
                self._location.wait(future)
            finally:
                if future.done():  # After Ctrl-C, the write must still be known.
                    self._in_flight.popleft()

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            if self._defers_errors:
                self._failure = self._failure or _write_error(error)
            elif _is_explained(error):
                raise
            else:
                raise _write_error(error) from error


class Arrays:
    """The arrays of a checkpoint. The next few pieces are read while one is used."""

    def __init__(self, location: Location, index: CheckpointIndex) -> None:
        self._location = location
        self._arrays = {
            name: _ZarrArray(location, f"{index.data}/{number}", entry)
            for number, (name, entry) in enumerate(index.arrays.items())
        }

    def read(self, name: str, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        array, location = self._arrays[name], self._location
        try:
            started = ((box, *array.start_read(box)) for box in pieces)
            in_flight = collections.deque(itertools.islice(started, location.pieces_in_flight - 1))
            while in_flight:
                box, checksums, future = in_flight.popleft()
                in_flight.extend(itertools.islice(started, 1))
                yield array.verified(box, checksums, location.wait(future))
        except (ValueError, OSError) as error:
            if _is_explained(error):
                raise
            if (code := _error_code(error)) and code not in (errno.ENOENT, errno.EINVAL):
                raise OSError(code, f"Could not read {location}: {os.strerror(code)}") from error
            reason = (
                f"a piece of the array {name} is missing, has another size or fails its checksum"
            )
            raise DamagedCheckpointError.at(location, reason) from error


class _ZarrArray:
    """One array, with a Zarr chunk for each piece. A dtype that Zarr lacks is an axis of bytes."""

    def __init__(self, location: Location, folder: str, entry: ArrayEntry) -> None:
        self._location, self._folder = location, folder
        self._entry, dtype = entry, entry.stored_dtype
        self._bytes = () if _ZARR_TYPES.fullmatch(dtype.name) else (dtype.itemsize,)
        self._dtype = np.dtype(np.uint8) if self._bytes else dtype

    def start_write(self, box: Box, values: np.ndarray) -> Iterator[Any]:
        self._location.make_folder(self._folder)
        kvstore = self._location.kvstore(self._folder)
        if self.number_of(box) == 0:  # Only other programs read this description.
            yield TENSORSTORE.load().open(self._spec(), kvstore=kvstore, create=True)
        yield self._start_encoding(kvstore, box, values)

    def checksum(self, box: Box, values: np.ndarray) -> int:
        """The CRC-32C with which Zarr ends a piece's file. Reading it back would take a request."""
        memory = TENSORSTORE.load().KvStore.open("memory://").result()
        self._start_encoding(memory, box, values).result()
        end = memory.read(self._file(box), byte_range=slice(-_CHECKSUM_BYTES, None)).result()
        return int.from_bytes(end.value, "little")

    def start_read(self, box: Box) -> tuple[list[Callable[[], bytes]], Any]:
        """Starts reading the checksum of each piece that `box` reaches into, and its values."""
        size = math.prod(self._entry.piece) * self._entry.stored_dtype.itemsize + _CHECKSUM_BYTES
        files = (f"{self._folder}/{self._file(piece)}" for piece in self._pieces_in(box))
        checksums = [self._location.start_reading_end(x, size, _CHECKSUM_BYTES) for x in files]
        return checksums, self._at(self._location.kvstore(self._folder), box).read()

    def verified(
        self, box: Box, checksums: list[Callable[[], bytes]], values: np.ndarray
    ) -> np.ndarray:
        """Checks the files against the index. TensorStore only shows that each is intact."""
        for piece, checksum in zip(self._pieces_in(box), checksums, strict=True):
            if int.from_bytes(checksum(), "little") != self._entry.checksums[self.number_of(piece)]:
                raise ValueError(
                    f"{self._folder}/{self._file(piece)} is not the file that was written."
                )
        return values.reshape(-1).view(self._entry.stored_dtype).reshape(boxes.shape_of(box))

    def number_of(self, box: Box) -> int:
        grid = [math.ceil(a / b) for a, b in zip(self._entry.shape, self._entry.piece, strict=True)]
        return int(np.ravel_multi_index(self._place(box), grid)) if box else 0

    def _pieces_in(self, box: Box) -> Iterator[Box]:
        """The first element of each piece that `box` reaches into."""
        steps = zip(box, self._entry.piece, strict=True)
        corners = itertools.product(*(range(x.start - x.start % n, x.stop, n) for x, n in steps))
        return (tuple(range(start, start + 1) for start in corner) for corner in corners)

    def _place(self, box: Box) -> list[int]:
        return [axis.start // step for axis, step in zip(box, self._entry.piece, strict=True)]

    def _file(self, box: Box) -> str:
        return ".".join(map(str, ["c", *self._place(box), *[0] * len(self._bytes)]))

    def _start_encoding(self, kvstore: Any, box: Box, values: np.ndarray) -> Any:
        values = values.view(self._dtype).reshape(boxes.shape_of(box) + self._bytes)
        return (
            self._at(kvstore, box).write(values, can_reference_source_data_indefinitely=True).commit
        )

    def _at(self, kvstore: Any, box: Box) -> Any:
        opening = TENSORSTORE.load().open(
            self._spec(), kvstore=kvstore, open=True, assume_metadata=True
        )
        return self._location.wait(opening)[boxes.index_of(box)]

    def _spec(self) -> dict[str, Any]:
        chunks = {"chunk_shape": self._entry.piece + self._bytes}
        return {
            "driver": "zarr3",
            "metadata": {
                "shape": self._entry.shape + self._bytes,
                "data_type": self._dtype.name,
                "chunk_grid": {"name": "regular", "configuration": chunks},
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                # Weights hardly compress, so trying only costs time.
                "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, "crc32c"],
            },
            # Or a lost file would be read as zeros.
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }


def _is_explained(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno is None


def _write_error(error: ValueError | OSError) -> OSError:
    if isinstance(error, OSError) and _is_explained(error):
        return error
    code = _error_code(error)
    return OSError(code or errno.EIO, os.strerror(code) if code else repr(error))


def _error_code(error: Exception) -> int | None:
    """Returns the errno behind an error. TensorStore only quotes it, in a ValueError."""
    if isinstance(error, OSError):
        return error.errno
    if match := re.search(r"os_error_code='(\w+)'", str(error)):
        return int(match[1]) if match[1].isdigit() else getattr(errno, match[1], errno.EIO)
    return None
