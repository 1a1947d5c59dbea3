"""The kernel for the digests of texts, which `native/texts.h` has."""

import ctypes

import numpy as np

from jaxkv.kernels.reference import Texts

from ._library import host_library


def digest_texts(texts: Texts, seed: int) -> np.ndarray:
    buffers, homes, starts, lengths = texts.buffers, texts.homes, texts.starts, texts.lengths
    given = [starts, lengths] if homes is None else [starts, lengths, homes]
    index = np.int32 if all(array.dtype == np.int32 for array in given) else np.int64
    arrays = [np.empty(len(starts), np.uint64), *(np.ascontiguousarray(x, index) for x in given)]
    numbers = [seed, len(starts), arrays[1].itemsize, len(buffers), *map(_address, arrays)]
    numbers += [0] * (homes is None) + [x for own in buffers for x in (_address(own), own.size)]
    if not host_library("texts.h").jaxkv_digest_texts((ctypes.c_uint64 * len(numbers))(*numbers)):
        raise ValueError("its offsets point outside its buffers, so it is damaged.")
    return arrays[0]


def _address(array: np.ndarray) -> int:
    return array.ctypes.data
