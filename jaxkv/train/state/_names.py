"""The names of the parameters that a run has looked up."""

import dataclasses
from collections.abc import Set
from typing import Any

from jaxkv.distributed.streams import JsonLeaf


@dataclasses.dataclass(frozen=True)
class SparseNames(JsonLeaf):
    """The parameters that have had a sparse gradient, which an export quantizes.

    No program depends on them. So all instances are equal, and a state keeps its tree's structure.
    """

    names: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    def including(self, names: Set[str]) -> "SparseNames":
        return self if names <= self.names else SparseNames(self.names.union(names))

    def to_json(self) -> Any:
        return sorted(self.names)

    def from_json(self, saved: Any) -> "SparseNames":
        return SparseNames(frozenset(saved))

    def missing(self, checkpoint_id: str) -> "SparseNames":
        return SparseNames()
