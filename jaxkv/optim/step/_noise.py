"""Random numbers that depend only on the step, the leaf and the position in the table.

They are therefore the same for a dense and a sparse gradient, and for any order of entries.
"""

import math

import jax
import jax.numpy as jnp

from jaxkv.core import mix32
from jaxkv.core.tracing import trusted
from jaxkv.sparse import per_row

from ._rule import Context


@trusted
def normal(context: Context, ids: jax.Array, like: jax.Array, seed: jax.Array | int) -> jax.Array:
    """Standard normal draws for the rows `ids`, in the shape and type of `like`."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), context.salt), context.count)

    def draw_row(row: jax.Array) -> jax.Array:
        return jax.random.normal(jax.random.fold_in(key, row), like.shape[1:], like.dtype)

    return jax.vmap(draw_row)(context.row_ids(ids).reshape(-1)).reshape(like.shape)


def dither(context: Context, ids: jax.Array, like: jax.Array) -> jax.Array:
    """Uniform draws in [0, 1) for rounding, from a hash: JAX's generator would double the step."""
    stream = mix32(mix32(context.count.astype(jnp.uint32)) ^ jnp.uint32(context.salt))
    rows = mix32(mix32(context.row_ids(ids).astype(jnp.uint32)) + stream)
    columns = jnp.arange(math.prod(like.shape[1:]), dtype=jnp.uint32)
    columns = mix32(columns).reshape((1, *like.shape[1:]) if like.ndim else ())
    return (mix32(per_row(rows, like) ^ columns) >> 8).astype(jnp.float32) * 2.0**-24
