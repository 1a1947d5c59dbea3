"""A checkpoint's data: a Zarr array for each saved array, which TensorStore writes and reads."""

import collections
import contextlib
import errno
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxkv.core import TENSORSTORE, is_url
from jaxkv.distributed import chunk_bytes
from jaxkv.distributed.streams import Box, boxes

from ._index import ArrayEntry, CheckpointIndex, DamagedCheckpointError

_PIECES_IN_FLIGHT = 4
_CHECKSUM_BYTES = 4
_ZARR_TYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
# Legal in a name, and yet they would send the data elsewhere or keep it from being read.
_MISREAD = {
    r"\\": "holds a backslash, which TensorStore takes for a separator",
    r"\.__lock\Z": "ends in '.__lock', which TensorStore keeps for its locks",
    r"[\ud800-\udfff]": "is not valid UTF-8, which TensorStore needs",
}


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` as an absolute path, refusing one that TensorStore would misread."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the checkpoint's path, not {type(path).__name__}.")
    text = os.fspath(path)
    if not text:
        raise ValueError("The checkpoint's path is empty. Name a directory.")
    TENSORSTORE.load()  # Its absence must be found before anything is written.
    local = Path(text).expanduser().resolve()
    if is_url(text):
        raise ValueError(
            f"Checkpoints are local files, and {text} names remote storage. Use a local "
            "directory, and copy it to or from there."
        )
    for name, (pattern, fault) in itertools.product(local.parts[1:], _MISREAD.items()):
        if re.search(pattern, name):
            raise ValueError(
                f"A checkpoint cannot be kept at {str(local)!r}: the name {name!r} {fault}. Use "
                "another name, and move the checkpoint if there is one. A link to it is not enough."
            )
    return local


class Writer:
    """Writes a few pieces at a time. With `defers_errors`, an error is raised only on exit.

    Attributes:
        checksums: For each piece written, its array's number, its own number and its checksum.
    """

    def __init__(self, data: Path, defers_errors: bool) -> None:
        self._data, self._defers_errors = data, defers_errors
        self._failure: OSError | None = None
        self._in_flight: collections.deque[tuple[Any, int, Any]] = collections.deque()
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
        array = _ZarrArray(self._data / str(number), entry)
        with self._attempt():
            if self._failure is None:
                for future in array.start_write(box, values):
                    self._in_flight.append((future, values.nbytes, None))
                self._in_flight[-1] = future, values.nbytes, (number, array, box)
        while sum(size for _, size, _ in self._in_flight) > _PIECES_IN_FLIGHT * chunk_bytes():
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        future, _, piece = self._in_flight[0]
        with self._attempt():
            future.exception()  # Only waits. After Ctrl-C here, the write is still known.
            self._in_flight.popleft()
            future.result()
            if piece:
                number, array, box = piece
                self.checksums.append((number, array.number_of(box), array.checksum_of(box)))

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            code = _error_code(error)
            failure = OSError(code or errno.EIO, os.strerror(code) if code else repr(error))
            if not self._defers_errors:
                raise failure from error
            self._failure = self._failure or failure


class Arrays:
    """The arrays of a checkpoint. The next few pieces are read while one is used."""

    def __init__(self, path: Path, index: CheckpointIndex) -> None:
        self._path = path
        self._arrays = {
            name: _ZarrArray(path / index.data / str(number), entry)
            for number, (name, entry) in enumerate(index.arrays.items())
        }

    def read(self, name: str, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        array = self._arrays[name]
        try:
            started = ((box, array.start_read(box)) for box in pieces)
            in_flight = collections.deque(itertools.islice(started, _PIECES_IN_FLIGHT - 1))
            while in_flight:
                box, future = in_flight.popleft()
                in_flight.extend(itertools.islice(started, 1))
                yield array.verified(box, future.result())
        except (ValueError, OSError) as error:
            if (code := _error_code(error)) and code not in (errno.ENOENT, errno.EINVAL):
                raise OSError(code, f"Could not read {self._path}: {os.strerror(code)}") from error
            reason = (
                f"a piece of the array {name} is missing, has another size or fails its checksum"
            )
            raise DamagedCheckpointError.at(self._path, reason) from error


class _ZarrArray:
    """One array, with a Zarr chunk for each piece. A dtype that Zarr lacks is an axis of bytes."""

    def __init__(self, folder: Path, entry: ArrayEntry) -> None:
        self._folder, self._entry, dtype = folder, entry, entry.stored_dtype
        self._bytes = () if _ZARR_TYPES.fullmatch(dtype.name) else (dtype.itemsize,)
        self._dtype = np.dtype(np.uint8) if self._bytes else dtype

    def start_write(self, box: Box, values: np.ndarray) -> Iterator[Any]:
        self._folder.mkdir(exist_ok=True)
        if self.number_of(box) == 0:  # Only other programs read this description.
            yield TENSORSTORE.load().open(self._spec(), create=True)
        values = np.ascontiguousarray(values, self._entry.stored_dtype).view(self._dtype)
        values = values.reshape(boxes.shape_of(box) + self._bytes)
        yield self._at(box).write(values, can_reference_source_data_indefinitely=True).commit

    def start_read(self, box: Box) -> Any:
        size = math.prod(self._entry.piece) * self._entry.stored_dtype.itemsize + _CHECKSUM_BYTES
        for file in map(self._file, self._pieces_in(box)):
            if file.stat().st_size != size:  # TensorStore would first read it all.
                raise ValueError(f"{file} does not have the {size:,} bytes that were written.")
        return self._at(box).read()

    def verified(self, box: Box, values: np.ndarray) -> np.ndarray:
        """Checks the files against the index. TensorStore only shows that each is intact."""
        for piece in self._pieces_in(box):
            if self.checksum_of(piece) != self._entry.checksums[self.number_of(piece)]:
                raise ValueError(f"{self._file(piece)} is not the file that was written.")
        return values.reshape(-1).view(self._entry.stored_dtype).reshape(boxes.shape_of(box))

    def number_of(self, box: Box) -> int:
        grid = [math.ceil(a / b) for a, b in zip(self._entry.shape, self._entry.piece, strict=True)]
        return int(np.ravel_multi_index(self._place(box), grid)) if box else 0

    def checksum_of(self, box: Box) -> int:
        """The CRC-32C with which Zarr ends a chunk's file."""
        with self._file(box).open("rb", buffering=0) as file:
            file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
            return int.from_bytes(file.read(_CHECKSUM_BYTES), "little")

    def _pieces_in(self, box: Box) -> Iterator[Box]:
        """The first element of each piece that `box` reaches into."""
        steps = zip(box, self._entry.piece, strict=True)
        corners = itertools.product(*(range(x.start - x.start % n, x.stop, n) for x, n in steps))
        return (tuple(range(start, start + 1) for start in corner) for corner in corners)

    def _place(self, box: Box) -> list[int]:
        return [axis.start // step for axis, step in zip(box, self._entry.piece, strict=True)]

    def _file(self, box: Box) -> Path:
        return self._folder / ".".join(map(str, ["c", *self._place(box), *[0] * len(self._bytes)]))

    def _at(self, box: Box) -> Any:
        array = TENSORSTORE.load().open(self._spec(), open=True, assume_metadata=True).result()
        return array[boxes.index_of(box)]

    def _spec(self) -> dict[str, Any]:
        chunks = {"chunk_shape": self._entry.piece + self._bytes}
        return {
            "driver": "zarr3",
            # Lustre may have no locks, and each file has one writer.
            "kvstore": {
                "driver": "file",
                "path": f"{self._folder}/",
                "file_io_locking": {"mode": "none"},
            },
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


def _error_code(error: Exception) -> int | None:
    """Returns the errno behind an error. TensorStore only quotes it, in a ValueError."""
    if isinstance(error, OSError):
        return error.errno
    if match := re.search(r"os_error_code='(\w+)'", str(error)):
        return int(match[1]) if match[1].isdigit() else getattr(errno, match[1], errno.EIO)
    return None
