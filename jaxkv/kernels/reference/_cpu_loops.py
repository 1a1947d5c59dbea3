"""An identity that makes XLA's CPU backend emit vector code for a gather that has no kernel.

LLVM unrolls a short loop over one row completely, and XLA leaves the result as scalar code. A
gather is then three times slower, since far fewer cache misses overlap. Work that changes no value
makes the loop's body too long to unroll. The widths are those that gain with JAX 0.10 and 0.12.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core.tracing import is_traced

_GATHER_WIDTHS = range(40, 76)  # Wider rows need no help, and narrower ones need too much.
_LONG_ROW = 64  # Shorter rows need two more operations.
_ONE = np.float32(1)


def vectorized_gather(rows: jax.Array, row_shape: tuple[int, ...]) -> jax.Array:
    """`rows`, which a gather has just read from a table with rows of `row_shape`."""

    def lengthened(rows: jax.Array) -> jax.Array:
        # XLA would move cheap work into each consumer and leave the gather bare, but it keeps a
        # division in place, if the divisor varies along two axes. LLVM sees that it is 1.
        down, across = (lax.broadcasted_iota(jnp.uint32, rows.shape, i) for i in (0, rows.ndim - 1))
        ones = jnp.where((down + across) | 1 == 0, 2, _ONE)
        is_short = math.prod(row_shape) < _LONG_ROW
        nan = lax.stop_gradient(rows * rows + rows) if is_short else np.float32("nan")
        return jnp.where(jnp.isnan(rows), nan, rows) / ones

    is_helped = rows.dtype == jnp.float32 and rows.ndim and math.prod(row_shape) in _GATHER_WIDTHS
    if not is_helped or not is_traced(rows):
        return rows
    return lax.platform_dependent(rows, cpu=lengthened, default=lambda rows: rows)
