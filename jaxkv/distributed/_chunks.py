"""The sizes in which arrays travel."""

import math

import numpy as np
from numpy.typing import DTypeLike

from jaxkv.core import Shape, Shaped

_CHUNK_BYTES = 8 * 2**20  # The allocator keeps a few of these for each thread.

_LEAST_CAPACITY = 64


def chunk_bytes() -> int:
    """The most that is read, written or sent at once."""
    return _CHUNK_BYTES


def chunk_bounds(like: Shaped, multiple: int = 1) -> list[tuple[int, int]]:
    """Cuts a table into one or more ranges of rows, each of which is small enough to send."""
    row_bytes = max(math.prod(like.shape[1:]) * like.dtype.itemsize, 1)
    rows, step = like.shape[0], max(_CHUNK_BYTES // (row_bytes * multiple), 1) * multiple
    return [(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]


def capacity_for(size: int, before: int = 0, sizes_per_doubling: int = 4) -> int:
    """Rounds a size up to one of a few, to reuse programs. It prefers the one used `before`."""
    if size <= before <= max(2 * size, _LEAST_CAPACITY):
        return before
    unit = max(_LEAST_CAPACITY, 2 ** size.bit_length() // (2 * sizes_per_doubling))
    return max(-(-size // unit), 1) * unit


def aligned(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """An empty array that a CPU device can use without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.empty(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
