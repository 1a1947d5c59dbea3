"""Some rows of a random draw, with the bits that they have in the whole.

JAX's default generator hashes the key with each element's position, so no element needs another.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxkv.core.tracing import Equation, jaxprs

from ._axes import with_size

Wide = tuple[Any, Any]
"""The upper and lower words of 64-bit numbers, for which JAX has no type by default."""

BY_POSITION: dict[str, Callable[[jax.Array, int, jax.Array], jax.Array]] = {}
"""Other such generators, by their keys' dtype: the bits for a key's data, a width and positions."""


def why_not_by_position(draw: Equation) -> str | None:
    """What keeps a `random_bits` from being a function of each element's position."""
    key: Any = draw.invars[0].aval
    if str(key.dtype) not in ("key<fry>", *BY_POSITION):
        return "a generator other than threefry2x32"
    if str(key.dtype) == "key<fry>" and not jaxprs.is_partitionable(draw):
        return "jax_threefry_partitionable off"
    return "several keys or streams" if key.shape or len(draw.outvars) > 1 else None


def drawn_rows(draw: Equation, key: jax.Array, axis: int, ids: jax.Array) -> jax.Array:
    """The result of a `random_bits` at the places `ids` of an axis."""
    words, width = jax.random.key_data(key), draw.params["bit_width"]
    positions = _positions(draw.params["shape"], axis, ids)
    if bits_at := BY_POSITION.get(str(key.dtype)):
        return bits_at(words, width, positions[1])
    hashes = threefry2x32_p.bind(*jaxprs.varying_alike([words[0], words[1], *positions]))
    # JAX 0.10 forgets that the hashes are each device's own if the positions are.
    first, second, _ = jaxprs.varying_alike([*hashes, ids])
    if width == 64:
        return first.astype(np.uint64) << np.uint64(32) | second.astype(np.uint64)
    return (first ^ second).astype(f"uint{width}")


def _positions(shape: Sequence[int], axis: int, ids: jax.Array) -> Wide:
    high = low = jnp.zeros((1,) * len(shape), np.uint32)
    for own, size in enumerate(shape):
        places = ids.astype(np.uint32) if own == axis else lax.iota(np.uint32, size)
        places = places.reshape(with_size((1,) * len(shape), own, len(places)))
        stride = math.prod(shape[own + 1 :])
        if math.prod(shape) < 2**32:
            low = low + places * np.uint32(stride)
        else:
            high, low = _sum((high, low), _product(places, stride))
    return jnp.broadcast_to(high, low.shape), low


def _product(places: jax.Array, factor: int) -> Wide:
    """Long multiplication by digits of 16 bits, whose products fit a word."""
    upper, lower = places >> np.uint32(16), places & np.uint32(0xFFFF)
    big, small = np.uint32(factor >> 16 & 0xFFFF), np.uint32(factor & 0xFFFF)
    total = places * np.uint32(factor >> 32) + upper * big, lower * small
    for middle in upper * small, lower * big:
        total = _sum(total, (middle >> np.uint32(16), middle << np.uint32(16)))
    return total


def _sum(left: Wide, right: Wide) -> Wide:
    low = left[1] + right[1]
    return left[0] + right[0] + (low < left[1]).astype(np.uint32), low
