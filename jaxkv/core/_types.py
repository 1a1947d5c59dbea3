"""The names of types that many packages use in their annotations."""

import os
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

PyTree: TypeAlias = Any
"""Any nest of containers that JAX can flatten. Python's types cannot say more about one."""

Shape: TypeAlias = tuple[int, ...]

AnyArray: TypeAlias = jax.Array | np.ndarray
"""An array on a device or on the host. Unlike `ArrayLike`, it is never a Python number."""

PathLike: TypeAlias = str | os.PathLike[str]


class Shaped(Protocol):
    """Anything with a shape and a dtype: an array, a `jax.ShapeDtypeStruct` or a stand-in."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> Any: ...
