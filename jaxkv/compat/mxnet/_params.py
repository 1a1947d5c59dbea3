"""Reading MXNet's `.params` files. All numbers are little-endian, with no padding.

file    u64 0x112 | u64 reserved | u64 count | arrays | u64 count of names, or 0 | names
name    u64 length | bytes
shape   i32 rank | an i64 for each axis
array   u32 layout | i32 storage | row-sparse: shape of the stored rows | shape
        | i32 device type | i32 device id | i32 dtype | row-sparse: i32 dtype and shape of the ids
        | values | row-sparse: ids
"""

import collections
import math
import os
import struct
import sys
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np
from jax.dtypes import bfloat16

from jaxkv.sparse import MAX_ROWS, RowSparse

_SIGNATURE = struct.pack("<Q", 0x112)
_WITHOUT_STORAGE, _WITH_STORAGE, _NUMPY_SHAPES = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = 0, 1, 2
_DEVICE_TYPES = (1, 2, 3, 5)  # CPU, GPU, pinned memory, shared memory.
_DTYPES = ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?", "<i2", "<u2", "<u4", "<u8", bfloat16)
_MAX_RANK = 32
_SMALLEST_ARRAY = 4  # Bytes: a placeholder in the oldest layout.

_OTHER_FILES = {
    b"PK": "a zip archive. Unpack it; read MXNet 2's `.npz` format with `numpy.load`",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x93NUMPY": "a NumPy file. Read it with `numpy.load`",
    b"\x80": "a pickle, such as a trainer's `.states`. Pass the `.params` file beside it",
    b"{": "JSON, such as a model's `-symbol.json`. Pass the `.params` file beside it",
    b"<": "a web page. Download the file itself",
    b"version ": "a Git LFS pointer. Fetch the file with `git lfs pull`",
}


def load_params(
    path: str | os.PathLike[str],
) -> dict[str, np.ndarray | RowSparse] | list[np.ndarray | RowSparse]:
    """Reads a file written by `mx.nd.save`, `save_parameters`, `export` or `save_checkpoint`.

    MXNet need not be installed. No size in the file is trusted beyond what the file holds.

    Returns:
        A dict by name, or a list if the arrays have no names. A dense array is a NumPy array of
        the stored type, a row-sparse one a `RowSparse`, and an uninitialised one None.

    Raises:
        ValueError: If the file is of another format, truncated or corrupt, or holds a CSR array,
            or row-sparse values that need `jax_enable_x64`. The format has no checksum, so damage
            within the values cannot be seen.
    """
    with open(os.fspath(path), "rb") as file:
        names, arrays = _read_file(_Reader(file, os.fspath(path)))
    # Only a file that proved whole gets to put anything on a device.
    for i, array in enumerate(arrays):
        if isinstance(array, _StoredRows):
            arrays[i] = _as_row_sparse(array, f"Array {names[i] if names else i!r} of {path}")
    return dict(zip(names, arrays, strict=True)) if names else arrays


class _StoredRows(NamedTuple):
    ids: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]


class _Reader:
    """Reads a file front to back, and knows how much is left. `part` names the place in errors."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        if not file.seekable():
            raise ValueError(f"{path} is a pipe or stream of unknown size. Save it to a file.")
        self.file, self.path, self.part = file, path, "the header"
        self._size = file.seek(0, os.SEEK_END)
        file.seek(0)

    @property
    def left(self) -> int:
        return self._size - self.file.tell()

    def corrupt(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.path} is truncated or corrupt: {self.part} {cause} (at byte "
            f"{self.file.tell():,} of {self._size:,}). Copy, download or save it again."
        )

    def require(self, size: int) -> None:
        if size > self.left:
            raise self.corrupt(f"needs {size:,} more bytes, but only {self.left:,} are left")

    def array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        self.require(size)
        data = np.empty(size, np.uint8)
        if self.file.readinto(data) != size:  # type: ignore[attr-defined]
            raise self.corrupt("was cut short while it was being read")
        if dtype.kind == "b" and data.max(initial=0) > 1:
            raise self.corrupt("has booleans other than 0 and 1")
        return data.view(dtype).reshape(shape)

    def numbers(self, count: int, dtype: str) -> tuple[int, ...]:
        return tuple(self.array((count,), np.dtype(dtype)).tolist())

    def number(self, dtype: str) -> int:
        return self.numbers(1, dtype)[0]


def _read_file(reader: _Reader) -> tuple[list[str], list[Any]]:
    _check_signature(reader)
    _, count = reader.numbers(2, "<u8")
    if count * _SMALLEST_ARRAY > reader.left:
        raise reader.corrupt(f"lists {count:,} arrays, but only {reader.left:,} bytes are left")
    arrays = []
    for i in range(count):
        reader.part = f"array {i + 1} of {count}"
        arrays.append(_read_array(reader))
    reader.part = "the list of names"
    names = _read_names(reader, count)
    if reader.left:
        raise reader.corrupt(f"should end the file, but {reader.left:,} bytes follow")
    return names, arrays


def _check_signature(reader: _Reader) -> None:
    start = reader.file.read(len(_SIGNATURE))
    if _SIGNATURE.startswith(start):  # If there is less than all of it, the next read says so.
        return
    cause = f"it starts with {start!r}. Pass a file from `mx.nd.save` or `save_parameters`"
    for prefix, kind in _OTHER_FILES.items():
        if start.startswith(prefix):
            cause = f"it seems to be {kind}"
    raise ValueError(f"{reader.path} is not an MXNet .params file: {cause}.")


def _read_names(reader: _Reader, num_arrays: int) -> list[str]:
    count = reader.number("<u8")
    if count not in (0, num_arrays):
        raise reader.corrupt(f"has {count:,} names for {num_arrays:,} arrays")
    encoded = [reader.array((reader.number("<u8"),), np.dtype("u1")) for _ in range(count)]
    try:
        names = [name.tobytes().decode() for name in encoded]
    except UnicodeDecodeError:
        raise reader.corrupt("is not UTF-8") from None
    if repeated := [name for name, times in collections.Counter(names).items() if times > 1]:
        raise reader.corrupt(f"has {repeated[0]!r} more than once")
    return names


def _read_array(reader: _Reader) -> np.ndarray | _StoredRows | None:
    layout = reader.number("<u4")
    storage = reader.number("<i4") if layout in (_WITH_STORAGE, _NUMPY_SHAPES) else _DENSE
    if storage == _ROW_SPARSE:
        return _read_stored_rows(reader)
    if storage == _CSR:
        raise ValueError(
            f"In {reader.path}, {reader.part} is a CSR matrix, which jaxkv has no type for. In "
            "MXNet, convert it with `.tostype('default')` and save again."
        )
    if storage not in (_DENSE, -1):  # An uninitialised array has no storage type.
        raise reader.corrupt(f"has the unknown storage type {storage}")
    if layout in (_WITHOUT_STORAGE, _WITH_STORAGE, _NUMPY_SHAPES):
        rank, size_dtype = reader.number("<i4"), "<i8"
    elif layout <= _MAX_RANK:  # The oldest files have no mark, and start with the rank.
        rank, size_dtype = layout, "<u4"
    else:
        raise reader.corrupt(f"starts with {layout:#x}, which marks no known layout")
    if rank == (-1 if layout == _NUMPY_SHAPES else 0):
        return None
    if storage != _DENSE:
        raise reader.corrupt("has a shape but no storage type")
    shape = _read_shape(reader, rank, size_dtype)
    _skip_device(reader)
    return reader.array(shape, _read_dtype(reader))


def _read_stored_rows(reader: _Reader) -> _StoredRows:
    stored_shape = _read_shape(reader, reader.number("<i4"))
    shape = _read_shape(reader, reader.number("<i4"))
    _skip_device(reader)
    dtype, id_dtype = _read_dtype(reader), _read_dtype(reader)
    id_shape = _read_shape(reader, reader.number("<i4"))
    # MXNet writes the stored shape before it waits for the array, so the number of rows there can
    # be stale. Its own reader counts the ids.
    if not (shape and stored_shape) or len(id_shape) != 1 or stored_shape[1:] != shape[1:]:
        raise reader.corrupt(
            f"has the shape {shape}, but rows of shape {stored_shape} and ids of shape {id_shape}"
        )
    if id_dtype.kind != "i":
        raise reader.corrupt(f"has row ids of type {id_dtype}")
    if id_shape[0] > shape[0]:
        raise reader.corrupt(f"lists {id_shape[0]:,} of {shape[0]:,} rows")
    values, ids = reader.array(id_shape + shape[1:], dtype), reader.array(id_shape, id_dtype)
    # A RowSparse would take these for padding, and add up repeats.
    if (outside := ids[(ids < 0) | (ids >= shape[0])]).size:
        raise reader.corrupt(f"lists row {outside[0]} of {shape[0]:,}")
    if len(np.unique(ids)) < len(ids):
        raise reader.corrupt("lists a row more than once")
    return _StoredRows(ids, values, shape)


def _read_shape(reader: _Reader, rank: int, size_dtype: str = "<i8") -> tuple[int, ...]:
    if not 0 <= rank <= _MAX_RANK:
        raise reader.corrupt(f"has {rank} axes")
    shape = reader.numbers(rank, size_dtype)
    # NumPy and XLA bound the other axes even of an array that has no elements.
    widest_bytes = 8 * math.prod(size for size in shape if size)
    if min(shape, default=0) < 0 or widest_bytes > sys.maxsize:
        raise reader.corrupt(f"has the impossible shape {shape}")
    return shape


def _skip_device(reader: _Reader) -> None:
    device_type, _ = reader.numbers(2, "<i4")
    if device_type not in _DEVICE_TYPES:
        raise reader.corrupt(f"has the unknown device type {device_type}")


def _read_dtype(reader: _Reader) -> np.dtype:
    code = reader.number("<i4")
    if not 0 <= code < len(_DTYPES):
        raise reader.corrupt(f"has the unknown dtype {code}")
    return np.dtype(_DTYPES[code])


def _as_row_sparse(rows: _StoredRows, name: str) -> RowSparse:
    if rows.shape[0] > MAX_ROWS:
        raise ValueError(
            f"{name} has {rows.shape[0]:,} rows, and a RowSparse at most {MAX_ROWS:,}. Unless the "
            "file is corrupt, split the table in MXNet and save again."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        values = rows.values.astype(jax.dtypes.canonicalize_dtype(rows.values.dtype), copy=False)
    is_narrowed = values.dtype != rows.values.dtype
    if is_narrowed and not np.array_equal(values, rows.values, equal_nan=True):
        raise ValueError(
            f"{name} is row-sparse {rows.values.dtype}, and JAX's {values.dtype} changes its "
            "values. To keep them, load it under `with jax.enable_x64(True):`."
        )
    return RowSparse(rows.ids, values, rows.shape)
