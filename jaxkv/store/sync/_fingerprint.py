"""Telling whether workers would compute the same thing."""

import functools
import hashlib
from typing import Any

import jax
import numpy as np

from jaxkv.store._base import Key


def fingerprint(traced: Any, lowered: Any) -> str:
    """A digest of a program and of the arrays that it closes over."""
    digest = hashlib.sha256(lowered.as_text().encode())
    for constant in traced.jaxpr.consts:
        if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
            continue
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()[:16]


@functools.lru_cache(maxsize=4096)
def optimizer_fingerprint(optimizer: Any, key: Key, shape: tuple[int, ...], dtype: Any) -> str:
    """A digest of a key's first step, which shows what a `repr` hides: schedules, and closures."""

    def first_step(params: Any) -> Any:
        return optimizer.update(params, optimizer.init(params), params)

    traced = jax.jit(first_step).trace({key: jax.ShapeDtypeStruct(shape, dtype)})
    return fingerprint(traced, traced.lower())
