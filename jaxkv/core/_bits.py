"""Hashes, checksums and bytes."""

import json
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


def mix32(x: Any) -> Any:
    """The 32-bit finaliser of MurmurHash3, for a NumPy or JAX array of uint32."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def json_checksum(value: object) -> int:
    """A CRC-32 of values and not of text, which survives a change of line endings or spaces."""
    return zlib.crc32(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def as_bytes(array: ArrayLike, dtype: DTypeLike | None = None) -> np.ndarray:
    """An array's elements, cast to any `dtype`, as a vector of bytes. It copies only if it must."""
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
