"""Storing a table's rows in fewer bits. A row is the last axis."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

KINDS = None, "float16", "int8", "int4"
LEVELS = {"int8": 255, "int4": 15}


def stored_types(
    kind: str | None, shape: tuple[int, ...], dtype: np.dtype
) -> list[jax.ShapeDtypeStruct]:
    """The tensors of an array: its values or codes, and for codes each row's scale and offset."""
    like = jax.ShapeDtypeStruct
    if kind not in LEVELS:
        return [like(shape, np.dtype(np.float16) if kind else dtype)]
    width = shape[-1] if kind == "int8" else -(-shape[-1] // 2)
    return [like((*shape[:-1], width), np.uint8), like((*shape[:-1], 2), np.float32)]


def is_smaller(kind: str | None, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether quantizing saves space. For narrow rows, their scales and offsets may undo that."""
    if not shape or (kind in LEVELS and len(shape) < 2):
        return False
    size = sum(x.size * x.dtype.itemsize for x in stored_types(kind, shape, dtype))
    return bool(size < math.prod(shape) * dtype.itemsize)


def encoded(kind: str | None, rows: np.ndarray, name: str) -> list[np.ndarray]:
    """Quantizes rows, to codes that are evenly spaced from a row's least value to its greatest."""
    if kind is None:
        return [rows]
    with np.errstate(all="ignore"):
        if kind == "float16":
            halves = rows.astype(np.float16)
            _refuse_unless(np.array_equal(np.isfinite(halves), np.isfinite(rows)), kind, name)
            return [halves]
        rows = rows.astype(np.float32, copy=False)
        offset = rows.min(axis=-1, keepdims=True)
        scale = (rows.max(axis=-1, keepdims=True) - offset) / np.float32(LEVELS[kind])
        _refuse_unless(np.isfinite(scale * np.float32(LEVELS[kind]) + offset).all(), kind, name)
        steps = rows - offset
        steps /= np.where(scale > 0, scale, np.float32(1))
    codes = np.rint(steps, out=steps).clip(0, LEVELS[kind], out=steps).astype(np.uint8)
    if kind == "int4":
        codes, odd = codes[..., ::2].copy(), codes[..., 1::2]
        codes[..., : odd.shape[-1]] |= odd << 4
    return [codes, np.concatenate([scale, offset], axis=-1)]


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Makes some rows of the array `like` from those of its tensors, in NumPy or inside `jit`."""

    kind: str | None
    like: jax.ShapeDtypeStruct

    def __call__(self, tensors: Sequence[Any]) -> Any:
        values, dtype = tensors[0], self.like.dtype
        if (library := values.__array_namespace__()) is not np:
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        if self.kind == "int4":
            pairs = library.stack([values & 15, values >> 4], axis=-1)
            values = pairs.reshape(*values.shape[:-1], 2 * values.shape[-1])
            values = values[..., : self.like.shape[-1]]
        if self.kind in LEVELS:
            values = values.astype(np.float32)
            values *= tensors[1][..., :1]
            values += tensors[1][..., 1:]
        return values.astype(dtype, copy=False)


def _refuse_unless(holds: bool | np.bool_, kind: str, name: str) -> None:
    if not holds:
        raise ValueError(
            f"{name} holds a number that is not finite, or is too large for quantize={kind!r}. "
            "Mend the weights, or leave that array out of `tables`. Nothing was written."
        )
