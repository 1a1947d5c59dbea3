"""How an array lies in an export: what counts as a row, and which rows are stored."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxkv.core import Shape

from . import _quantize
from ._safetensors import DTYPES, dtype_name

_WIDEST_ROW = 4096


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array's type, and the form in which it is stored.

    Attributes:
        kind: How it is quantized.
        key: For a random key, its implementation.
        kept: None if all rows are stored. Otherwise the first `kept` are, and the last two. Each
            row between is a copy of the last but one.
    """

    shape: Shape
    dtype: np.dtype
    kind: str | None = None
    key: str | None = None
    kept: int | None = None

    @classmethod
    def from_described(cls, fields: Mapping[str, Any]) -> Self:
        stored = fields["quantize"], fields["key"], fields.get("kept")
        return cls(tuple(fields["shape"]), DTYPES[fields["dtype"]], *stored)

    def described(self) -> dict[str, Any]:
        stored = {"quantize": self.kind, "key": self.key, "kept": self.kept}
        return {"shape": list(self.shape), "dtype": dtype_name(self.dtype), **stored}

    @functools.cached_property
    def row_axes(self) -> int:
        """How many axes run over rows: up to the longest, so that a stack goes by single rows.

        This sets how finely a delta follows changes, and is a part of the format.
        """
        lengths = list(self.shape)
        if len(lengths) > 1:
            is_whole = self.kind in _quantize.LEVELS or lengths[-1] <= _WIDEST_ROW
            lengths[-1] = 0 if is_whole else lengths[-1] // 8
        return lengths.index(max(lengths)) + 1 if lengths else 0

    @functools.cached_property
    def num_rows(self) -> int:
        return math.prod(self.shape[: self.row_axes])

    @property
    def row_shape(self) -> Shape:
        return self.shape[self.row_axes :]

    @property
    def num_leading(self) -> int:
        """How many rows are stored at their own numbers."""
        return self.num_rows if self.kept is None else self.kept

    @property
    def num_stored(self) -> int:
        return self.num_rows if self.kept is None else self.kept + 2

    def stored_among(self, rows: range) -> list[range]:
        runs = (0, self.num_leading), (max(self.num_rows - 2, self.num_leading), self.num_rows)
        found = (range(max(start, rows.start), min(stop, rows.stop)) for start, stop in runs)
        return [run for run in found if run]

    def tensor_types(self) -> list[jax.ShapeDtypeStruct]:
        shape = self.shape if self.kept is None else (self.num_stored, *self.shape[1:])
        return _quantize.stored_types(self.kind, shape, self.dtype)

    def row_types(self, count: int) -> list[jax.ShapeDtypeStruct]:
        """The tensors' types for a list of `count` rows."""
        return _quantize.stored_types(self.kind, (count, *self.row_shape), self.dtype)

    def originals(self, rows: np.ndarray) -> np.ndarray:
        """For each row, the stored one that has its values."""
        if self.kept is None:
            return rows
        return np.where(rows < self.kept, rows, np.maximum(rows, self.num_rows - 2))

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Where each row's values are among the stored rows."""
        if self.kept is None:
            return rows
        return np.minimum(rows, self.kept) + (rows == self.num_rows - 1)
