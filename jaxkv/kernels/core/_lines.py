"""A table that is held in an array of another shape, which a kernel takes as it is."""

import dataclasses
import math
from typing import TypeAlias

import jax
import numpy as np

from jaxkv.core import Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Lines:
    """A packed table. It has the shape of the plain one, and cannot be computed with.

    A kernel's operand is `array` itself, since XLA copies what is reshaped for a kernel to write.

    Attributes:
        array: The numbers, in row-major order.
        shape: The plain table's shape.
        pitch: How many numbers apart the rows start. It is their width, or that width padded to a
            power of two or to a multiple of 128, so rows are aligned as a plain table's are.
    """

    array: jax.Array
    shape: Shape
    pitch: int

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


KernelTable: TypeAlias = jax.Array | Lines


def array_of(table: KernelTable) -> jax.Array:
    """The operand that a kernel is given for a table."""
    return table.array if isinstance(table, Lines) else table


def pitch_of(table: KernelTable) -> str:
    """The C++ for how many numbers apart the rows of a table start, if they have `kWidth`."""
    return str(table.pitch) if isinstance(table, Lines) else "kWidth"
