"""The part of a model that is not arrays."""

import dataclasses
from numbers import Number
from typing import Any

import jax
import numpy as np

from jaxkv.autodiff import differentiable
from jaxkv.core import PyTree, by_name, flatten
from jaxkv.sparse import refuse_masked


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """The parameters' tree, and its leaves that are not arrays, such as a model's functions."""

    structure: Any
    others: tuple[Any, ...]

    @classmethod
    def strip(cls, params: PyTree) -> tuple["Skeleton", PyTree]:
        """Returns the skeleton, and the parameters with None for all but their arrays."""
        leaves, structure = flatten(params)
        for leaf in leaves:
            refuse_masked(leaf, "A parameter")
        pairs = list(zip(leaves, differentiable(params), strict=True))
        skeleton = cls(structure, tuple(None if is_array else x for x, is_array in pairs))
        return skeleton, structure.unflatten(x if is_array else None for x, is_array in pairs)

    def code(self) -> PyTree:
        """The tree of the leaves that are neither arrays nor numbers."""
        kept = (None if isinstance(x, Number | np.generic) else x for x in self.others)
        return by_name(self.structure.unflatten(kept))

    def fill(self, arrays: PyTree) -> PyTree:
        """The inverse of `strip`."""
        pairs = zip(self.structure.flatten_up_to(arrays), self.others, strict=True)
        return self.structure.unflatten(array if other is None else other for array, other in pairs)
