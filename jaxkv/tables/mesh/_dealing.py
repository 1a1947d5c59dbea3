"""Giving each device its share of a lookup's ids, so that they stay where the batch put them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxkv.distributed import constrained, replicated
from jaxkv.sparse import LookupEntries


class Deal(NamedTuple):
    """How ids of some shape, and the rows that go with them, are split over devices."""

    shape: tuple[int, ...]
    axis: int
    devices: int

    @classmethod
    def of(cls, ids: jax.Array, devices: int) -> Self:
        """Splits the first axis that divides, or else the longest. Only speed depends on it."""
        shape = ids.shape or (1,)
        even = (axis for axis, size in enumerate(shape) if size % devices == 0)
        return cls(ids.shape, next(even, shape.index(max(shape))), devices)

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


def to_all(part: LookupEntries, mesh: Mesh) -> LookupEntries:
    """Replicates a gradient's entries, after each device has computed only its share."""
    deal = Deal.of(part.ids, mesh.size)
    if deal.shape and deal.shape[deal.axis] >= mesh.size:
        axes = [None] * deal.axis + [mesh.axis_names]
        part = constrained(part, NamedSharding(mesh, PartitionSpec(*axes)))
    return constrained(part, replicated(mesh))


def flattened(arrays: Sequence[jax.Array], row_shape: tuple[int, ...] = ()) -> jax.Array:
    """One list of the entries of several lookups."""
    lists = [lax.collapse(array, 0, array.ndim - len(row_shape)) for array in arrays]
    return jnp.concatenate(lists) if len(lists) > 1 else lists[0]
