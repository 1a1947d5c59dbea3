"""Rounding to a weight's type, and aiming an update so that `weight + update` lands there.

Rounding is done in float32 arithmetic, since XLA may drop a cast to a narrow type and back.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkv.core import is_narrow, sum_dtype, widen
from jaxkv.optim.settings import Number

_EXPONENT_BITS = 0x7F800000


def round_to_nearest(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The nearest value of the narrow type `dtype`, as float32."""
    if jnp.dtype(dtype) == jnp.bfloat16:  # Quicker, but it would flush a float16's subnormals.
        return lax.reduce_precision(lax.stop_gradient(x), exponent_bits=8, mantissa_bits=7)
    return _round(x, dtype, jnp.round)


def round_stochastically(x: jax.Array, dtype: DTypeLike, uniform: jax.Array) -> jax.Array:
    """One of the two neighbouring values of `dtype`, with chances that make `x` the mean."""

    def pick(units: jax.Array) -> jax.Array:
        below = jnp.floor(units)
        return jnp.where(uniform < units - below, below + 1, below)

    return _round(x, dtype, pick)


def follow(master: jax.Array, weight: jax.Array) -> jax.Array:
    """The master, except where the weight was changed from outside and no longer matches it."""
    wide = widen(weight)
    return jnp.where(round_to_nearest(master, weight.dtype) == wide, master, wide)


def representable_bound(bound: Number, dtype: DTypeLike) -> jax.Array:
    """The largest value of `dtype` within `bound`, so that rounding cannot cross it."""
    wide = jnp.asarray(bound, sum_dtype(dtype))
    if not is_narrow(dtype):
        return wide
    largest = jnp.where(jnp.isinf(wide), wide, float(jnp.finfo(dtype).max))
    return _round(jnp.minimum(wide, largest), dtype, jnp.floor)


def aim(weight: jax.Array, target: jax.Array, bound: jax.Array | None) -> jax.Array:
    """The update that takes `weight` to `target` and not past `bound`."""
    update = target - weight
    if bound is None:
        return update
    # The difference was rounded, so adding it back can overshoot by one place.
    fixed, landing = lax.stop_gradient((update, weight + update))
    nudge = jnp.nextafter(fixed, jnp.copysign(jnp.inf, -landing)) - fixed
    return update + jnp.where(jnp.abs(landing) > bound, nudge, 0)


def _round(x: jax.Array, dtype: DTypeLike, to_whole: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Rounds `x`, measured in units of the last place that `dtype` has at its size."""
    narrow = jnp.finfo(dtype)
    bits = lax.bitcast_convert_type(x, jnp.int32) & _EXPONENT_BITS
    power_of_two = lax.bitcast_convert_type(bits, jnp.float32)
    power_of_two = jnp.maximum(power_of_two, float(narrow.smallest_normal))
    # The unit itself is never formed: for small bfloat16 values it is subnormal, and read as zero.
    whole = to_whole(x / power_of_two * 2.0**narrow.nmant)
    rounded = whole * float(narrow.eps) * power_of_two
    rounded = jnp.where(jnp.abs(rounded) > float(narrow.max), jnp.copysign(jnp.inf, x), rounded)
    return jnp.where(jnp.isfinite(x), rounded, x)
