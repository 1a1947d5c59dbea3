"""Forcing XLA's order of reads and writes, so that it updates an array in place.

XLA may run two operations in any order unless one takes the other's result. So if nothing that is
written to an array depends on an earlier read of it, XLA copies the whole array to keep the old
values for that read. Nothing but the clock and `jaxkv.audit` shows it.

The functions here add such a dependence, and change no value. They cannot use
`lax.optimization_barrier` for it, since JAX 0.10 drops barriers before it decides on copies.

| The write | Use |
| --- | --- |
| Replaces the rows that were read | `replacing`, on the new rows |
| Must follow some operations | `after`, on its ids or on the count of its loop |
| Must follow all the work behind some results, of which XLA may fuse parts | `after_whole` |
| Follows a kernel's read, but not XLA's equal one | `word_after`, as that kernel's operand |
| Is one of several that use the same read | `read_once`, on what was read |

A loop that writes an array must also get it from a write that follows any earlier loop that read
it. A write to two rows of padding serves, as in `PendingRows.after`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ._dtypes import is_key

KEEPS_ROWS_APART = "jaxkv_keeps_rows_apart"
"""The scope of work that seems to mix rows or to go by their places, but does neither."""

ONLY_ORDERS = "jaxkv_only_orders"
"""The scope of work whose result is always zero, which a kernel can therefore leave out."""


def after(integers: jax.Array, *results: jax.Array) -> jax.Array:
    """The same integers, which now depend on the first number of each result. That costs little."""
    for result in results:
        with jax.named_scope(KEEPS_ROWS_APART), jax.named_scope(ONLY_ORDERS):
            zero = _zero_after_first(result)
        integers = integers + zero.astype(integers.dtype)
    return integers


def after_whole(integers: jax.Array, results: Sequence[ArrayLike]) -> jax.Array:
    """The same integers, which now depend on every number of the results that are being traced."""
    traced = [x for x in results if isinstance(x, jax.core.Tracer)]
    numbers = [x for x in traced if not is_key(x) and x.dtype != jax.dtypes.float0]
    return integers + _zero_after_all(numbers)


def word_after(result: jax.Array) -> jax.Array:
    """One uint32 that depends on the first number of a result, for a kernel to take and ignore.

    If the program has the same result elsewhere, XLA merges the two, and the kernel waits for it.
    If it has not, XLA computes only that one number.
    """
    first = jax.lax.slice(result, [0] * result.ndim, [1] * result.ndim).reshape(1)
    return jax.lax.bitcast_convert_type(first.astype(jnp.float32), jnp.uint32)


def replacing(old: jax.Array, new: jax.Array, is_listed: jax.Array) -> jax.Array:
    """The `new` rows, with the `old` ones for padding, which is never written."""
    return jnp.where(jnp.expand_dims(is_listed, range(is_listed.ndim, new.ndim)), new, old)


def read_once(rows: jax.Array) -> jax.Array:
    """The same rows. A GPU would otherwise read them anew in each write that uses them."""
    return jax.lax.optimization_barrier(rows)


@jax.jit
def _zero_after_first(result: jax.Array) -> jax.Array:
    return _never(result.ravel()[:1]).astype(jnp.uint32)


@jax.jit
def _zero_after_all(results: list[jax.Array]) -> jax.Array:
    return jnp.int32(sum(_never(result).astype(jnp.int32) for result in results))


def _never(array: jax.Array) -> jax.Array:
    """False, though XLA cannot tell without the array's numbers."""
    floats = jnp.real(array).astype(jnp.float32)
    return jnp.any(jnp.isnan(floats) & (floats == 0))
