"""Giving each device its share of a lookup's ids, so that they stay where the batch put them."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ._types import Shape


class Deal(NamedTuple):
    """How ids of some shape, and the rows that go with them, are split over devices."""

    shape: Shape
    axis: int
    devices: int

    @classmethod
    def of(cls, ids_shape: Shape, devices: int) -> Self:
        """Splits the first axis that divides, or else the longest. Only speed depends on it."""
        shape = ids_shape or (1,)
        even = (axis for axis, size in enumerate(shape) if size % devices == 0)
        return cls(ids_shape, next(even, shape.index(max(shape))), devices)

    def dealt(self, array: jax.Array, filler: ArrayLike) -> jax.Array:
        """Moves the split axis to the front, and pads it with `filler` to divide evenly."""
        array = jnp.moveaxis(array if self.shape else array[None], self.axis, 0)
        gaps = [(0, -len(array) % self.devices, 0)] + [(0, 0, 0)] * (array.ndim - 1)
        return lax.pad(array, jnp.asarray(filler, array.dtype), gaps) if gaps[0][1] else array

    def undealt(self, array: jax.Array) -> jax.Array:
        """The inverse of `dealt`."""
        if not self.shape:
            return array[0]
        return jnp.moveaxis(array[: self.shape[self.axis]], 0, self.axis)
