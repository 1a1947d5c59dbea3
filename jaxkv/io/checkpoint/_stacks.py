"""Stacks of tables in a checkpoint.

Each array of a stack is saved with the stack's two axes of rows, `(fields, rows, ...)`. An
optimizer that did not know of the stack has saved some with one value for each field instead.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxkv.core import Shape
from jaxkv.distributed.streams import ArrayStream, HostLeaf, HostStream, Reshaped, SavedLeaf
from jaxkv.io.storage import ArrayEntry
from jaxkv.optim.state import for_each_row, goes_by_field
from jaxkv.sparse import flat_shape


class StackMark(HostLeaf):
    """Says, by being in a checkpoint, that a trainer had found a parameter to be a stack."""

    shape, optional, dtype = (), True, np.dtype(np.bool_)

    def to_host(self) -> np.ndarray:
        return np.array(True)

    def from_host(self, saved: np.ndarray) -> None:
        return None


class StackLeaf(SavedLeaf):
    """An array of an optimizer's state that has an entry for each of a stack's `(fields, rows)`."""

    def __init__(self, flat: SavedLeaf, rows: Shape) -> None:
        self._flat, self.shape, self.dtype = flat, (*rows, *flat.shape[1:]), flat.dtype
        self.is_abstract = flat.is_abstract

    def stream(self) -> ArrayStream:
        return Reshaped(self._flat.stream(), self.shape)

    def restored(self, saved: ArrayStream) -> Any:
        return self._flat.restored(Reshaped(saved, flat_shape(saved.shape)))


def saved_by_field(
    entries: Mapping[str, ArrayEntry], leaves: Mapping[str, SavedLeaf]
) -> dict[str, ArrayEntry]:
    """The arrays that were saved with a value for each field, as `by_row` will give them."""
    return {
        name: dataclasses.replace(entry, shape=(entry.shape[0], *leaves[name].shape[1:]))
        for name, entry in entries.items()
        if isinstance(leaves.get(name), StackLeaf)
        and goes_by_field(entry.shape, leaves[name].shape)
    }


def by_row(saved: ArrayStream, entry: ArrayEntry) -> ArrayStream:
    """Gives each row its field's value."""
    return HostStream(for_each_row(saved.to_host(), entry.shape[1]))
