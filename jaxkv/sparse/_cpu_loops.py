"""Identities that make XLA's CPU backend emit vector code for a block of rows.

LLVM unrolls a short loop over one row completely, and XLA leaves the result as scalar code. A
gather is then three times slower, since far fewer cache misses overlap. Work that changes no value
makes the loop's body too long to unroll. The widths are those that gain with JAX 0.10 and 0.12.
"""

import math
from collections.abc import Callable, Container

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.tracing import is_traced

from ._rows import take_rows

_GATHER_WIDTHS = range(40, 76)  # Wider rows need no help, and narrower ones need too much.
_LONG_ROW = 64  # Shorter rows need two more operations.
_ARITHMETIC_WIDTHS = (16,)
_SQUARINGS = 8
_ONE = np.float32(1)


def vectorized_take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`take_rows`, for the rows that an optimizer steps."""
    return vectorized_gather(take_rows(table, ids), table.shape[1:])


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

    return _on_cpu(lengthened, rows, row_shape, _GATHER_WIDTHS)


def vectorized_arithmetic(rows: jax.Array) -> jax.Array:
    """`rows`, which element-wise arithmetic has just made."""

    def lengthened(rows: jax.Array) -> jax.Array:
        ones = lax.clamp(_ONE, lax.stop_gradient(rows), _ONE)  # Or NaN, so it cannot be folded.
        for _ in range(_SQUARINGS):
            ones = ones * ones
        return rows * ones

    return _on_cpu(lengthened, rows, rows.shape[1:], _ARITHMETIC_WIDTHS)


def _on_cpu(
    identity: Callable[[jax.Array], jax.Array],
    rows: jax.Array,
    row_shape: tuple[int, ...],
    widths: Container[int],
) -> jax.Array:
    is_helped = rows.dtype == jnp.float32 and rows.ndim and math.prod(row_shape) in widths
    if not is_helped or not is_traced(rows):
        return rows
    return lax.platform_dependent(rows, cpu=identity, default=lambda rows: rows)
