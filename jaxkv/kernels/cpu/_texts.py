"""The kernel for the digests of texts, which `native/texts.h` has."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._library import host_library


def digest_texts(
    buffers: Sequence[np.ndarray],
    homes: np.ndarray | None,
    starts: np.ndarray,
    lengths: np.ndarray,
    seed: int,
) -> np.ndarray:
    function = host_library("texts.h").jaxkv_digest_texts
    function.restype = ctypes.c_bool
    spans = np.array([(x.ctypes.data, x.size) for x in buffers], np.int64)
    given = [
        x if x is None else np.ascontiguousarray(x, np.int64) for x in (homes, starts, lengths)
    ]
    digests = np.empty(len(starts), np.uint64)
    sizes = ctypes.c_int64(len(starts)), ctypes.c_uint64(seed)
    arguments = _address(spans), ctypes.c_int64(len(spans)), *map(_address, given), *sizes
    if not function(*arguments, _address(digests)):
        raise ValueError("its offsets point outside its buffers, so it is damaged.")
    return digests


def _address(array: Any) -> Any:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)
