"""A safetensors file that is written as a stream, and whose every block has a checksum.

The safetensors library needs all tensors in memory to write them, and cannot gather rows.
"""

import hashlib
import json
import math
import mmap
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import jax.numpy as jnp
import numpy as np
import xxhash
from jax.typing import DTypeLike

from jaxkv.core import Shaped, as_bytes, json_checksum
from jaxkv.core.files import make_folders, replacing_file
from jaxkv.distributed import aligned, chunk_bytes
from jaxkv.io.storage import Url

VERSION = 2
_CHECKSUMS, _PADDING = "jaxkv:crc32", "jaxkv:padding"
_BLOCK = 1024  # Small, since a row is verified with all of its blocks.
_CRC_DIGITS = 10
_ALIGNMENT = 64  # XLA takes an array on a CPU without a copy only at a multiple of this.
_VERIFIED_AT_ONCE = 8 * 2**20
_Result = TypeVar("_Result")
_NAMES = "BOOL U8 I8 U16 I16 U32 I32 U64 I64 F16 F32 F64 C64".split()  # noqa: SIM905
DTYPES = dict(zip(_NAMES, map(np.dtype, "?BbHhIiQqefdF"), strict=True)) | {
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
}


def dtype_name(dtype: DTypeLike) -> str | None:
    return next((name for name, own in DTYPES.items() if own == dtype), None)


def is_reserved(name: str) -> bool:
    return name in ("__metadata__", _CHECKSUMS) or name.startswith(_PADDING)


def write_file(
    path: Path,
    tensors: Mapping[str, Shaped],
    describe: Callable[[], Any],
    parts: Iterable[tuple[str, np.ndarray]],
) -> None:
    """Replaces `path` atomically.

    Args:
        describe: Is called before and after the parts are read. Its JSON must keep its length.
        parts: Each tensor's elements in order, under its name.
    """
    tensors = _in_order(tensors)
    count = -(-sum(map(_size_of, tensors.values())) // _BLOCK)
    count += -count % (_ALIGNMENT // 4)  # So that the tensors after the checksums are aligned.
    header: dict[str, Any] = {
        _CHECKSUMS: {"dtype": "U32", "shape": [count], "data_offsets": [0, 4 * count]}
    }
    places, end = {}, 4 * count
    for name, like in tensors.items():
        places[name], end = end, end + _size_of(like)
        types = {"dtype": dtype_name(like.dtype), "shape": list(like.shape)}
        header[name] = types | {"data_offsets": [places[name], end]}
    room = len(_encoded(header, describe(), {"sha256": 64 * "0", "xxh3": 32 * "0"})) + _CRC_DIGITS
    start = 8 + room + -(8 + room) % _ALIGNMENT
    make_folders(path.parent)
    with replacing_file(path, start + end) as file:
        file.truncate(start + end)
        for name, part in parts:
            file.seek(start + places[name])
            places[name] += file.write(as_bytes(part, tensors[name].dtype).data)
        text = _encoded(header, describe(), _write_checksums(file, start, count))
        file.seek(0)
        file.write((start - 8).to_bytes(8, "little") + text.ljust(start - 8))


def _size_of(like: Shaped) -> int:
    return math.prod(like.shape) * like.dtype.itemsize


def _in_order(tensors: Mapping[str, Shaped]) -> dict[str, Shaped]:
    """Aligns tensors for XLA. Small ones may come last instead, aligned for their types."""
    ordered: dict[str, Shaped] = {}
    for name, like in tensors.items():
        if not (gap := -_size_of(like) % _ALIGNMENT) or _size_of(like) > 4 * _BLOCK:
            ordered[name] = like
            if gap:  # The format allows none.
                ordered[f"{_PADDING}.{len(ordered)}"] = np.zeros(gap, np.uint8)
    rest = sorted(tensors.keys() - ordered.keys(), key=lambda x: (-tensors[x].dtype.itemsize, x))
    return ordered | {name: tensors[name] for name in rest}


def _encoded(header: Mapping[str, Any], description: Any, digests: Mapping[str, str]) -> bytes:
    metadata = {"jaxkv_version": str(VERSION), "jaxkv": json.dumps(description), **digests}
    whole = {"__metadata__": metadata, **header}
    whole["__metadata__"]["crc32"] = str(json_checksum(whole))
    return json.dumps(whole).encode()


def _digest(checksums: Any) -> str:
    return hashlib.sha256(checksums).hexdigest()


def _write_checksums(file: BinaryIO, start: int, count: int) -> dict[str, str]:
    """Fills in the checksums of the data that has been written. Returns the digests of both."""
    step, digest, quick = -(-chunk_bytes() // _BLOCK), hashlib.sha256(), xxhash.xxh3_128()
    for first in range(0, count, step):
        file.seek(start + 4 * count + first * _BLOCK)
        quick.update(data := memoryview(file.read(step * _BLOCK)))
        places = range(0, min(step, count - first) * _BLOCK, _BLOCK)
        checksums = np.array([zlib.crc32(data[at : at + _BLOCK]) for at in places], np.uint32)
        file.seek(start + 4 * first)
        file.write(checksums.data)
        digest.update(checksums.data)
    return {"sha256": digest.hexdigest(), "xxh3": quick.hexdigest()}


def _aligned_copy(pages: mmap.mmap) -> memoryview:
    copy = mmap.mmap(-1, len(pages))
    copy[:] = pages
    return memoryview(copy).toreadonly()


class MappedFile:
    """An open export. A block is verified when first read, so opening a large file is cheap.

    Attributes:
        place: Where it was opened from. For a URL, `path` is the download.
        name: What messages call it.
        description: What `write_file` was given.
        fingerprint: A digest of the whole file.
        may_change: Whether `look_for_changes` has seen other times than those at the start.
    """

    def __init__(self, path: Path, place: Path | Url) -> None:
        self.path, self.place, self.name, self.is_delta = path, place, str(place), False
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        if self._status.st_size < 8:
            raise self.damaged("it is cut short")
        self._pages = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._start = 8 + int.from_bytes(self._pages[:8], "little")
        header = self._checked_header()
        metadata = header.pop("__metadata__")
        self.description = json.loads(metadata["jaxkv"])
        self.is_delta = "delta" in self.description
        self._places = {name: item["data_offsets"] for name, item in header.items()}
        size = self._start + max(end for _, end in self._places.values())
        if size != len(self._pages):
            fault = "is cut short" if size > len(self._pages) else "is too long"
            raise self.damaged(f"it {fault}, with {len(self._pages):,} bytes for {size:,}")
        # A small file is copied, since it can be rewritten within one tick of the files' clock.
        content = _aligned_copy(self._pages) if size <= _VERIFIED_AT_ONCE else self._pages
        self._tensors = {
            name: np.ndarray(
                x["shape"], DTYPES[x["dtype"]], content, self._start + x["data_offsets"][0]
            )
            for name, x in header.items()
        }
        self._checksums = self._tensors[_CHECKSUMS]
        self._digest = metadata.get("sha256") or _digest(self._checksums)
        self.fingerprint = _digest((self._digest + metadata["jaxkv"]).encode())[:32]
        self._data_start = self._start + self._checksums.nbytes
        self._data, self.may_change = memoryview(content)[self._data_start :], False
        self._quick_digest = metadata.get("xxh3")
        self._is_verified = np.zeros(len(self._checksums), bool)
        if size <= _VERIFIED_AT_ONCE:
            self.verify()

    def damaged(self, reason: str) -> ValueError:
        is_own = self.place == self.path
        remedy = "Copy it again" if is_own else f"Delete its download, {self.path}"
        return ValueError(
            f"The {'delta' if self.is_delta else 'export'} at {self.name} is damaged: {reason}. "
            f"{remedy}, or export the model again."
        )

    def look_for_changes(self) -> None:
        """Raises if the file has been overwritten since it was mapped.

        A copy over the file changes it under the mapping, but a new export or a `touch` does not.
        The file's times cannot tell those apart, nor when a copy has ended. So once they have
        changed, every read is verified, against a copy of the checksums that `load` found.
        """
        now, then = os.fstat(self._descriptor), self._status
        if now.st_size != then.st_size:
            raise self._overwritten()
        times = ((x.st_mtime_ns, x.st_ctime_ns) for x in (now, then))
        if self.may_change or len(set(times)) == 1:
            return
        checksums = np.frombuffer(self._pages[self._start : self._data_start], np.uint32)
        if _digest(checksums) != self._digest:
            raise self._overwritten()
        self._checksums = checksums
        self.may_change = True

    def unchanged_during(self, read: Callable[[], _Result]) -> _Result:
        """Calls `read` again if a change may have come between verifying pages and using them.

        So read what a user has passed before this, since an iterator or a stream gets used up.
        """
        self.look_for_changes()
        could_change, result = self.may_change, read()
        self.look_for_changes()
        return read() if self.may_change != could_change else result

    def verify(self) -> None:
        # One digest of all is ten times as quick as the checksums, which can tell where damage is.
        is_whole = self._quick_digest and self._quick_digest == xxhash.xxh3_128_hexdigest(
            self._data
        )
        if is_whole and self._digest == _digest(self._checksums):
            self._is_verified[:] = True
            return
        step = -(-chunk_bytes() // _BLOCK)
        for first in range(0, len(self._checksums), step):
            self._verify(np.arange(first, min(first + step, len(self._checksums))))

    def unverified(self, name: str) -> np.ndarray:
        return self._tensors[name]

    def whole(self, name: str) -> np.ndarray:
        shape = self._tensors[name].shape
        return self.rows(name, slice(0, shape[0]), shape)

    def rows(
        self, name: str, ids: np.ndarray | slice, shape: tuple[int, ...], may_alias: bool = False
    ) -> np.ndarray:
        """Some rows, all in range, of a tensor that is taken to have `shape`.

        With `may_alias` they may be the file's own pages, for use within `unchanged_during`.
        """
        tensor = self._tensors[name].reshape(shape)
        rows = tensor[ids] if isinstance(ids, slice) else tensor.take(ids, axis=0)
        if isinstance(ids, slice) and (self.may_change or not may_alias):
            np.copyto(copy := aligned(rows.shape, rows.dtype), rows)
            rows = copy
        self.verify_rows(name, ids, shape)  # After the read, which a change may have overtaken.
        return rows

    def verify_rows(self, name: str, ids: np.ndarray | slice, shape: tuple[int, ...]) -> None:
        """Raises `ValueError` if a block of those `rows` is damaged."""
        size = math.prod(shape[1:]) * self._tensors[name].itemsize
        first = self._places[name][0] - self._checksums.nbytes
        if isinstance(ids, slice):
            stop = -(-(first + ids.stop * size) // _BLOCK)
            blocks = np.arange((first + ids.start * size) // _BLOCK, stop)
        else:
            starts = first + ids.reshape(-1, 1).astype(np.int64) * size
            steps = np.append(np.arange(0, size, _BLOCK), size - 1)
            blocks = (starts + steps).reshape(-1) // _BLOCK
        self.look_for_changes()
        self._verify(blocks)

    def _overwritten(self) -> ValueError:
        return ValueError(
            f"The export at {self.name} has been overwritten or damaged since `load`. Load it "
            "again. To replace a file that is in use, rename the new one over it."
        )

    def _verify(self, blocks: np.ndarray) -> None:
        if not len(blocks := blocks if self.may_change else blocks[~self._is_verified[blocks]]):
            return
        blocks, data = np.unique(blocks), self._data
        found = [zlib.crc32(data[at : at + _BLOCK]) for at in (blocks * _BLOCK).tolist()]
        if len(wrong := blocks[self._checksums[blocks] != found]):
            at = self._checksums.nbytes + int(wrong[0]) * _BLOCK
            names = [x for x, (a, b) in self._places.items() if a < at + _BLOCK and b > at]
            since = ", and it may have been overwritten since `load`" if self.may_change else ""
            where = ", ".join(names) or _CHECKSUMS
            raise self.damaged(f"a block of {where} fails its checksum{since}")
        self._is_verified[blocks] = True

    def _checked_header(self) -> dict[str, Any]:
        ends = self._pages[8:9] + self._pages[self._start - 1 : self._start]
        if self._start > min(len(self._pages), 10**8) or ends not in (b"{}", b"{ "):
            raise self.damaged("it is cut short, or is no safetensors file")
        try:
            header = json.loads(self._pages[8 : self._start])
            metadata = dict(header.get("__metadata__", {}))
            version = int(metadata.get("jaxkv_version", 0))
        except (ValueError, TypeError, RecursionError) as error:
            raise self.damaged("its header cannot be read") from error
        recorded = metadata.pop("crc32", None)
        if not version:
            raise ValueError(
                f"{self.name} is damaged, or was not written by `jaxkv.export`. Read other "
                "safetensors files with the safetensors package."
            )
        if version > VERSION:
            raise ValueError(
                f"The export at {self.name} is damaged, or has format version {version}, while "
                f"this jaxkv knows versions up to {VERSION}. Upgrade jaxkv."
            )
        if recorded != str(json_checksum(header | {"__metadata__": metadata})):
            raise self.damaged("its header fails its checksum")
        return header
