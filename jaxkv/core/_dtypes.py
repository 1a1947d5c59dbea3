"""Kinds of number. Narrow floats are summed and stepped in float32."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The type that values of `dtype` are summed in: float32 for any narrower float."""
    dtype = jnp.dtype(dtype)
    is_narrow_float = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if is_narrow_float else dtype


def widen(values: jax.Array) -> jax.Array:
    """Casts `values` to their `sum_dtype`."""
    return values.astype(sum_dtype(values.dtype))


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a float type narrower than float32."""
    return sum_dtype(dtype) != dtype


def is_float(value: Any) -> bool:
    """Whether a value holds real floating-point numbers."""
    return jnp.issubdtype(value.dtype, jnp.floating)


def is_key(value: Any) -> bool:
    """Whether a value holds random keys."""
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def plain_data(value: Any) -> Any:
    """An array as it is, or the integers of random keys, which NumPy can hold."""
    return jax.random.key_data(value) if is_key(value) else value


def as_typed_array(leaf: Any) -> Any:
    """A JAX array as it is, and anything else on the host, in the dtype that JAX would give it."""
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf, jax.typeof(leaf).dtype)
