"""Making XLA finish reading an array before it writes it, so that it needs no copy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core import is_key


@jax.jit
def zero_after(result: jax.Array) -> jax.Array:
    """A uint32 zero that XLA takes to depend on `result`.

    XLA copies an array unless what is written to it depends on all that was read from it.
    JAX 0.10 drops `lax.optimization_barrier` before it decides that.
    """
    first = result.ravel()[:1]
    return jnp.any(jnp.isnan(first) & (first == 0)).astype(jnp.uint32)


def after(ids: jax.Array, results: Sequence[Any]) -> jax.Array:
    """The same int32 ids, which XLA takes to depend on every number in `results`."""
    results = [x for x in results if isinstance(x, jax.core.Tracer)]
    return ids + _zero_after_all(
        [x for x in results if not is_key(x) and x.dtype != jax.dtypes.float0]
    )


@jax.jit
def _zero_after_all(results: list[jax.Array]) -> jax.Array:
    floats = (jnp.real(x).astype(jnp.float32) for x in results)
    return jnp.int32(sum(jnp.any(jnp.isnan(x) & (x == 0)).astype(jnp.int32) for x in floats))
