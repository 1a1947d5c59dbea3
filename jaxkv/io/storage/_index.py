"""The index of a checkpoint: the one small file that says what it holds, and where."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxkv.core import json_checksum

VERSION = 2
INDEX_NAME = "jaxkv-checkpoint.json"
DATA_PREFIX = "jaxkv-data-"
DATA_NAME = re.compile(DATA_PREFIX + "[0-9a-f]{16}")
DRAFT_SUFFIX = ".draft"
DRAFT_NAME = re.compile(DATA_NAME.pattern + re.escape(DRAFT_SUFFIX))
_MOST_BYTES = 2**26  # It takes about 2 MB to list a terabyte.


class DamagedCheckpointError(ValueError):
    """A checkpoint's files are not the ones that were written."""

    @classmethod
    def at(cls, path: object, reason: str) -> DamagedCheckpointError:
        return cls(
            f"The checkpoint at {path} is damaged: {reason}. A file was truncated, changed or "
            "lost after saving. Copy the whole directory again, or restore another checkpoint."
        )


@dataclasses.dataclass(frozen=True)
class ArrayEntry:
    """What the index records of one array.

    Attributes:
        piece: The shape of the part of it that one file holds. Format 1 has none.
        checksums: Each file's, or in format 1 that of the whole array.
    """

    shape: tuple[int, ...]
    dtype: str
    weak: bool
    optional: bool
    piece: tuple[int, ...]
    checksums: list[int]

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype("uint32" if self.dtype.startswith("key<") else self.dtype)


@dataclasses.dataclass(frozen=True)
class CheckpointIndex:
    """The name of the directory that holds the data, the arrays in their order, and JSON notes."""

    data: str
    arrays: dict[str, ArrayEntry]
    notes: dict[str, Any]
    version: int = VERSION


def exists(path: Path) -> bool:
    """Whether a save has completed at `path`."""
    return (path / INDEX_NAME).is_file()


def encode_index(index: CheckpointIndex) -> bytes:
    arrays = [{"name": name, **vars(entry)} for name, entry in index.arrays.items()]
    fields = {"version": VERSION, "data": index.data, "arrays": arrays, "notes": index.notes}
    text = json.dumps({**fields, "crc32": json_checksum(fields)}, indent=1).encode() + b"\n"
    if len(text) > _MOST_BYTES:
        raise ValueError(
            f"The checkpoint's index would take {len(text):,} bytes, and may take {_MOST_BYTES:,}. "
            "Save the tree in parts, and keep large values out of the states of callbacks and data."
        )
    return text


def read_index(path: Path) -> CheckpointIndex:
    """Returns the verified index of the checkpoint at `path`."""
    with (path / INDEX_NAME).open("rb") as file:
        _check_size(os.fstat(file.fileno()).st_size, path)
        return decode_index(file.read(), path)


def decode_index(text: bytes, path: object) -> CheckpointIndex:
    """Verifies an index. Errors name the `path`."""
    _check_size(len(text), path)
    try:
        fields = json.loads(text)
        version = fields["version"]
        newer = version > VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError.at(path, f"{INDEX_NAME} is not a whole index") from error
    # Nothing else is checked first, because another version may change all of it.
    if newer:
        raise ValueError(
            f"The checkpoint at {path} has format version {version}, and this jaxkv knows "
            f"versions up to {VERSION}. Upgrade jaxkv."
        )
    recorded = fields.pop("crc32", None)
    if recorded != json_checksum(fields) or not DATA_NAME.fullmatch(fields["data"]):
        raise DamagedCheckpointError.at(path, f"{INDEX_NAME} fails its checksum")
    arrays = {item["name"]: _entry(item, version) for item in fields["arrays"]}
    return CheckpointIndex(fields["data"], arrays, fields.get("notes", {}), version)


def _check_size(size: int, path: object) -> None:
    if size > _MOST_BYTES:
        raise DamagedCheckpointError.at(path, f"{INDEX_NAME} is larger than any index")


def _entry(item: dict[str, Any], version: int) -> ArrayEntry:
    piece, checksums = ((), [item["crc32"]]) if version == 1 else (item["piece"], item["checksums"])
    flags = item["weak"], item["optional"]
    return ArrayEntry(tuple(item["shape"]), item["dtype"], *flags, tuple(piece), checksums)
