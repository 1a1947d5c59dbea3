"""The first weights of a key, which depend only on the key and the table's name.

An initializer gets a key of a generator that hashes each position. JAX's default one takes three
times as long on a CPU, which would be most of a step with many new keys.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxkv.core import Shaped, is_float, mix32
from jaxkv.core.rowwise import BY_POSITION, in_pieces
from jaxkv.core.tracing import is_traced

Initializer = Callable[[jax.Array, tuple[int, ...], Any], Any]


def small_normal(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """`jax.nn.initializers.normal(0.01)`, as a function that can be pickled."""
    return jax.nn.initializers.normal(0.01)(key, shape, dtype)


class Likeness(NamedTuple):
    """Statistics of a table's initial rows, from which the rows of new keys are drawn.

    Attributes:
        mean: The mean row. None if the table was all zeros, when `small_normal` makes new rows.
        spread: The standard deviation of each column, or None if `mean` is.
        blank: What a row holds while no id owns it.
    """

    mean: Any
    spread: Any
    blank: Any

    @classmethod
    def measured(cls, sample: np.ndarray, is_constant: bool, is_trained: bool) -> "Likeness":
        """Measures a sample of a table's rows. A trained table of zeros gives no statistics."""
        first, zeros = sample[0], np.zeros_like(sample[0])
        if is_trained and is_float(sample) and not sample.any():
            return cls(None, None, zeros)
        if is_constant or not is_float(sample):
            return cls(first, zeros, first) if is_constant else cls(zeros, zeros, zeros)
        wide = sample.astype(np.float64)
        return cls(wide.mean(0).astype(sample.dtype), wide.std(0).astype(sample.dtype), zeros)


def first_row(maker: Initializer | Likeness, name: str, like: Shaped, key: jax.Array) -> jax.Array:
    """A key's row of the table `like`."""
    if isinstance(maker, Likeness) and maker.mean is None:
        maker = small_normal
    seed = _fold_in(key, np.uint32(zlib.crc32(name.encode())))
    key = jax.random.wrap_key_data(seed, impl=_GENERATOR)
    if not isinstance(maker, Likeness):
        return lax.squeeze(jnp.asarray(_drawn(maker, key, name, like), like.dtype), [0])
    if not is_float(like):
        return jnp.asarray(maker.mean, like.dtype)
    noise = jax.random.normal(key, like.shape[1:], like.dtype)
    return jnp.asarray(maker.mean + noise * maker.spread, like.dtype)


def _drawn(initializer: Initializer, key: jax.Array, name: str, like: Shaped) -> jax.Array:
    """Draws one row as the initializer would for the whole table, whose shape may set its scale."""
    shape = (1, *like.shape[1:])
    if jnp.shape(row := initializer(key, shape, like.dtype)) != shape:
        raise ValueError(
            f"A vocabulary's initializer was asked for a row of params{name} in the shape "
            f"{shape}, but gave {jnp.shape(row)}. It must be like those of jax.nn.initializers."
        )
    if initializer is small_normal or not is_traced(row):  # NumPy would make the whole table.
        return row
    (table,) = in_pieces(lambda: initializer(key, like.shape, like.dtype))
    if table.obstacle:
        raise ValueError(
            f"A vocabulary's initializer cannot make one row of params{name} by itself, because of "
            f"{table.obstacle}. Use one that draws each number alone, or leave it out: new rows "
            "are then like those that the model made."
        )
    return table.rows(jnp.zeros(1, jnp.int32))


def _hashed(key: jax.Array, counts: jax.Array, stream: int) -> jax.Array:
    return mix32(mix32(key[0] + counts * np.uint32(0x9E3779B9)) ^ (key[1] + np.uint32(stream)))


def _fold_in(key: jax.Array, data: ArrayLike) -> jax.Array:
    """Two rounds of a Feistel network, so that different keys stay different."""
    low = key[0] ^ mix32(key[1] + mix32(jnp.asarray(data, jnp.uint32) + np.uint32(1)))
    high = key[1] ^ mix32(mix32(low) + np.uint32(1))
    # Under `vmap`, JAX 0.10's `stack` would put the keys second, which no kernel can follow.
    return jnp.concatenate([low[..., None], high[..., None]], axis=-1)


def _counts(shape: tuple[int, ...]) -> jax.Array:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.stack([_hashed(key, _counts(shape), stream) for stream in (1, 2)], axis=-1)


def _bits_at(key: jax.Array, width: int, positions: jax.Array) -> jax.Array:
    bits = _hashed(key, positions, 0).astype(f"uint{width}")
    return bits if width < 64 else bits << 32 | _hashed(key, positions, 3).astype(bits.dtype)


_GENERATOR: Any = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.stack([seed.astype(jnp.uint32), jnp.uint32(0)]),
    split=_split,
    random_bits=lambda key, width, shape: _bits_at(key, width, _counts(shape)),
    fold_in=_fold_in,
    name="jaxkv_rows",
    tag="rows",
)
BY_POSITION["key<rows>"] = _bits_at
