"""The first weights of a key, which depend only on the key and the table's name.

An initializer gets a key of a generator that hashes each position. JAX's default one takes three
times as long on a CPU, which would be most of a step with many new keys.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.common import mix32

Initializer = Callable[[jax.Array, tuple[int, ...], Any], Any]


def small_normal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """`jax.nn.initializers.normal(0.01)`, as a function that can be pickled."""
    return jax.nn.initializers.normal(0.01)(key, shape, dtype)


def first_rows(initializer: Initializer, keys: jax.Array, name: str, like: Any) -> jax.Array:
    """A row of the table `like` for each key."""
    shape = (1, *like.shape[1:])

    def row_of(key: jax.Array) -> jax.Array:
        seed = _fold_in(key, np.uint32(zlib.crc32(name.encode())))
        row = initializer(jax.random.wrap_key_data(seed, impl=_GENERATOR), shape, like.dtype)
        if jnp.shape(row) != shape:
            raise ValueError(
                f"A vocabulary's initializer was asked for a row of params{name} in the shape "
                f"{shape}, but gave {jnp.shape(row)}. It must be like those of jax.nn.initializers."
            )
        return jnp.asarray(row, like.dtype)[0]

    return jax.vmap(row_of)(keys)


def _hashed(key: jax.Array, counts: Any, stream: int) -> jax.Array:
    return mix32(mix32(key[0] + counts * np.uint32(0x9E3779B9)) ^ (key[1] + np.uint32(stream)))  # type: ignore[no-any-return]


def _fold_in(key: jax.Array, data: Any) -> jax.Array:
    """Two rounds of a Feistel network, so that different keys stay different."""
    low = key[0] ^ mix32(key[1] + mix32(jnp.asarray(data, jnp.uint32) + np.uint32(1)))
    return jnp.stack([low, key[1] ^ mix32(mix32(low) + np.uint32(1))], axis=-1)


def _counts(shape: tuple[int, ...]) -> jax.Array:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.stack([_hashed(key, _counts(shape), stream) for stream in (1, 2)], axis=-1)


def _random_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    bits = _hashed(key, _counts(shape), 0).astype(f"uint{width}")
    return bits if width < 64 else bits << 32 | _hashed(key, _counts(shape), 3).astype(bits.dtype)


_GENERATOR: Any = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.stack([seed.astype(jnp.uint32), jnp.uint32(0)]),
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="jaxkv_rows",
    tag="rows",
)
