"""The arrays of a traced program as a graph, and the places in them that are wanted."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import AnyArray
from jaxkv.core.tracing import Equation, EquationPath


@dataclasses.dataclass(eq=False)
class ArrayNode:
    """An array of a traced program, with the equation that makes it.

    Attributes:
        aval: Its type.
        path: The equation that makes it, after the calls that this is in. Empty for an input.
        operands: That equation's operands.
        index: Which of its results this is.
        inner: For the result of a call, the same array as each of the bodies makes it.
        is_constant: Whether it is made of literal numbers and ranges alone. An array that the
            function has captured is not, since a batch is captured too outside `jit`.
        row_axis: For a gather, the axis of its operand's rows, if the program has shown that.
    """

    aval: Any
    path: EquationPath = ()
    operands: Sequence["ArrayNode"] = ()
    index: int = 0
    inner: Callable[[], Sequence["ArrayNode"]] = tuple
    is_constant: bool = False
    row_axis: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def equation(self) -> Equation:
        return self.path[-1]

    @property
    def operation(self) -> str | None:
        return self.equation.primitive.name if self.path else None


@dataclasses.dataclass(frozen=True, eq=False)
class Places:
    """A list of places in an array. Each is a row, or one row of one of several stacked tables.

    What is there has the array's rank. It has an entry for each place along `axis`, and size 1
    along the other axes of `ids`.

    Attributes:
        ids: By axis, each place's int32 position, which is in range.
        axis: The axis of the rows.
        needed: Which places' values are used; None for all. Any row may be read for the others.
        trained: Which places a gradient can reach; None for all that are needed.
    """

    ids: Mapping[int, jax.Array]
    axis: int
    needed: jax.Array | None = None
    trained: jax.Array | None = None

    def __len__(self) -> int:
        return len(self.ids[self.axis])

    @property
    def key(self) -> Hashable:
        """Equal for places that are made of the same arrays."""
        ids = frozenset((axis, id(own)) for axis, own in self.ids.items())
        return self.axis, ids, id(self.needed), id(self.trained)

    @property
    def sizes(self) -> dict[int, int]:
        return {axis: len(self) if axis == self.axis else 1 for axis in self.ids}

    def shape_in(self, node: ArrayNode) -> tuple[int, ...]:
        return tuple(self.sizes.get(axis, size) for axis, size in enumerate(node.shape))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def at(self, axis: int, ids: jax.Array) -> Self:
        """These places with other positions along one axis."""
        return self.replace(ids={**self.ids, axis: ids})

    def moved(self, axes: Mapping[int, int | None]) -> Self | None:
        """The same places in an array whose axes are others. None if it has none of these."""
        ids = {new: own for axis, own in self.ids.items() if (new := axes[axis]) is not None}
        axis = axes[self.axis]
        return self.replace(ids=ids, axis=max(ids) if axis is None else axis) if ids else None

    def only(self, flags: jax.Array) -> Self:
        """These places, of which only the flagged are still needed."""
        return self.replace(needed=both(self.needed, flags))

    def where(self, flags: jax.Array, chosen: jax.Array, others: jax.Array) -> jax.Array:
        return select(flags, self.axis, chosen, others)

    def listed(self, values: jax.Array) -> jax.Array:
        """What is at these places, along a new first axis."""
        return jnp.moveaxis(jnp.expand_dims(values, self.axis + 1), self.axis, 0)

    def unlisted(self, values: jax.Array) -> jax.Array:
        """The inverse of `listed`."""
        return jnp.squeeze(jnp.moveaxis(values, 0, self.axis), self.axis + 1)


def gathered(array: Any, places: Places, mode: str = "clip") -> jax.Array:
    """Gathers the values at some places of an array."""
    axes, shape = sorted(places.ids), jnp.shape(array)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    numbers = lax.GatherDimensionNumbers(tuple(range(1, len(kept) + 1)), (*axes,), (*axes,))
    sizes = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    indices = jnp.stack([places.ids[axis] for axis in axes], axis=1)
    rows = lax.gather(array, indices, numbers, sizes, mode=mode)
    return places.unlisted(rows.reshape(len(places), *sizes)) if axes != [0] else rows


def both(first: jax.Array | None, second: jax.Array | None) -> jax.Array | None:
    """The flags that hold in both, where None is all of them."""
    return first if second is None else second if first is None else first & second


def select(flags: jax.Array, axis: int, chosen: AnyArray, others: AnyArray) -> jax.Array:
    """As `jnp.where`, with one flag for each position along `axis`."""
    shape = [len(flags) if own == axis else 1 for own in range(jnp.ndim(chosen))]
    return jnp.where(lax.reshape(flags, shape), chosen, others)
