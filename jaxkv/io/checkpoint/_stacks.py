"""Stacks of tables in a checkpoint.

Each array of a stack is saved with the stack's two axes of rows, `(fields, rows, ...)`. An
optimizer that did not know of the stack has saved some with one value for each field instead.
"""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from jaxkv.distributed.streams import ArrayStream, HostLeaf, HostStream, SavedLeaf
from jaxkv.io.storage import ArrayEntry
from jaxkv.optim.state import for_each_row, goes_by_field


class StackMark(HostLeaf):
    """Says, by being in a checkpoint, that a trainer had found a parameter to be a stack."""

    shape, optional, dtype = (), True, np.dtype(np.bool_)

    def to_host(self) -> np.ndarray:
        return np.array(True)

    def from_host(self, saved: np.ndarray) -> None:
        return None


def saved_by_field(
    entries: Mapping[str, ArrayEntry], leaves: Mapping[str, SavedLeaf], of_stacks: Collection[str]
) -> dict[str, ArrayEntry]:
    """The arrays that were saved with a value for each field, as `by_row` will give them."""
    return {
        name: dataclasses.replace(entry, shape=(entry.shape[0], *leaves[name].shape[1:]))
        for name, entry in entries.items()
        if name in of_stacks and goes_by_field(entry.shape, leaves[name].shape)
    }


def by_row(saved: ArrayStream, entry: ArrayEntry) -> ArrayStream:
    """Gives each row its field's value."""
    return HostStream(for_each_row(saved.to_host(), entry.shape[1]))
