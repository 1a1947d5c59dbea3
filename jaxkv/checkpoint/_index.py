"""The index of a checkpoint: the one small file that says what it holds, and where."""

from __future__ import annotations

import dataclasses
import json
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1
INDEX_NAME = "jaxkv-checkpoint.json"
DATA_PREFIX = "jaxkv-data-"
DATA_NAME = re.compile(DATA_PREFIX + "[0-9a-f]{16}")


class DamagedCheckpointError(ValueError):
    """A checkpoint's files are not the ones that were written."""

    @classmethod
    def at(cls, path: Path, reason: str) -> DamagedCheckpointError:
        return cls(
            f"The checkpoint at {path} is damaged: {reason}. A file was truncated, changed or "
            "lost after saving. Copy the whole directory again, or restore another checkpoint."
        )


@dataclasses.dataclass(frozen=True)
class Entry:
    """What the index records of one array."""

    shape: tuple[int, ...]
    dtype: str
    crc32: int
    weak: bool
    optional: bool

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype("uint32" if self.dtype.startswith("key<") else self.dtype)


@dataclasses.dataclass(frozen=True)
class Index:
    """The name of the directory that holds the data, and the arrays in their stored order."""

    data: str
    arrays: dict[str, Entry]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Returns the stored form of an array. Bytes serve for dtypes that Orbax does not know."""
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return native.reshape(-1).view(np.uint8)


def encode_index(index: Index) -> bytes:
    arrays = [{"name": name, **dataclasses.asdict(entry)} for name, entry in index.arrays.items()]
    fields = {"version": VERSION, "data": index.data, "arrays": arrays}
    return json.dumps({**fields, "crc32": _fields_checksum(fields)}, indent=1).encode() + b"\n"


def read_index(path: Path) -> Index:
    """Returns the verified index of the checkpoint at `path`."""
    text = (path / INDEX_NAME).read_bytes()
    try:
        fields = json.loads(text)
        version = fields["version"]
        newer = version > VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError.at(path, f"{INDEX_NAME} is not a whole index") from error
    # Nothing else is checked first, because another version may change all of it.
    if newer:
        raise ValueError(
            f"The checkpoint at {path} has format version {version}, and this jaxkv knows "
            f"versions up to {VERSION}. Upgrade jaxkv."
        )
    recorded = fields.pop("crc32", None)
    if recorded != _fields_checksum(fields) or not DATA_NAME.fullmatch(fields["data"]):
        raise DamagedCheckpointError.at(path, f"{INDEX_NAME} fails its checksum")
    arrays = {
        item["name"]: Entry(
            tuple(item["shape"]), item["dtype"], item["crc32"], item["weak"], item["optional"]
        )
        for item in fields["arrays"]
    }
    return Index(fields["data"], arrays)


def _fields_checksum(fields: dict[str, Any]) -> int:
    # Covering values and not text lets an index survive a change of line endings or indentation.
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
