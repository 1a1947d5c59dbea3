"""What a training step needs of a reducer."""

import abc
import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
from jax.sharding import Mesh

from jaxkv.common import by_name
from jaxkv.sparse import is_row_sparse

from ._reducer import Reducer


class Stacked(NamedTuple):
    """In place of a list, one value from each device of a mesh, along a new first axis."""

    value: Any


class Parts(NamedTuple):
    """Gradients to sum and divide.

    Attributes:
        values: By the parameter's name, a list of gradients or `Stacked` ones.
        divisor: What their sum is divided by, or None.
    """

    values: Mapping[str, Any]
    divisor: Any = None

    @classmethod
    def of(cls, trees: Sequence[Any], divisor: Any = None) -> "Parts":
        """From trees like the parameters, in which None is no gradient."""
        named = [by_name(tree, is_row_sparse) for tree in trees]
        values = ((name, [own[name] for own in named]) for name in named[0])
        return cls(collections.OrderedDict(values), divisor)  # `jit` would sort a plain dict.

    def firsts(self) -> dict[str, Any]:
        """One gradient of each parameter."""
        return {
            name: jax.tree.map(lambda x: x[0], own.value) if isinstance(own, Stacked) else own[0]
            for name, own in self.values.items()
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepReducer(Reducer):
    """A reducer that can serve a trainer on a mesh.

    Attributes:
        is_compiled: Whether it runs inside the step's program, and not between two programs.
    """

    mesh: Mesh
    is_compiled: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def takes_parts(self) -> bool:
        """Whether it needs each device's own gradient. Otherwise XLA sums them."""

    @abc.abstractmethod
    def of_devices(self, stacked: Any) -> Parts:
        """Inside `jit`, the parts of the mean of a tree of stacked gradients."""

    @abc.abstractmethod
    def given(self, trees: Sequence[Any], divisor: Any, capacities: list[int]) -> Parts:
        """The parts for a caller's trees, whose gradients have at most `capacities` entries."""

    @abc.abstractmethod
    def mean(self, parts: Parts, state: Any, finite: Any) -> tuple[Any, Any, Any]:
        """Returns the gradients by name, the next state, and whether `finite` holds for them too.

        If it does not, the gradients may be None, and nothing of them stays in the state.
        """
