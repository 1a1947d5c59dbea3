"""What lies between a model as its user has it and the arrays that a table holds."""

import dataclasses
from collections.abc import Mapping
from numbers import Number
from typing import Any

import jax
import numpy as np

from jaxkv.autodiff import differentiable
from jaxkv.core import PyTree, by_name, flatten
from jaxkv.distributed.reducers import as_gradient
from jaxkv.optim.step import NO_STACKS, StackedState, Stacks, as_table, stacks_in
from jaxkv.sparse import refuse_masked


class NewStacks(Exception):
    """Ends the tracing of a step that has found stacks, so that it can start again knowing them."""

    def __init__(self, stacks: Stacks) -> None:
        super().__init__(stacks)
        self.stacks = stacks


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """All of the parameters but their values.

    Attributes:
        structure: Their tree.
        others: Its leaves that are not arrays, such as a model's functions.
        stacks: The parameters that have been declared or found to be stacks of tables.
        flat: Those of them that the table holds as one table each.
        flat_state: Which arrays of the optimizer's state go by the rows of those, if there are any.
    """

    structure: Any
    others: tuple[Any, ...]
    stacks: Stacks = NO_STACKS
    flat: Stacks = NO_STACKS
    flat_state: StackedState | None = None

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

    def check_stacks(self, grads: PyTree) -> None:
        """Raises `NewStacks` if the gradients show any that are not known."""
        if new := stacks_in(grads) - self.stacks:
            raise NewStacks(new)

    def for_table(self, grads: Mapping[str, Any]) -> Mapping[str, Any]:
        """Gradients or messages by name, in the shapes of the table's arrays."""
        flat = {k: as_table(as_gradient(grads[k]), x) for k, x in self.flat.shapes if k in grads}
        return {**grads, **flat}
