"""Checks of single arguments, whose errors say what was expected."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ._dtypes import is_narrow


class Range(NamedTuple):
    """The numbers that a setting may be."""

    description: str
    contains: Callable[[float], bool]


NON_NEGATIVE = Range("a finite number of 0 or more", lambda x: 0 <= x < math.inf)
POSITIVE = Range("a finite number above 0", lambda x: 0 < x < math.inf)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuses a value that is not one of `choices`."""
    if not isinstance(value, str | bool | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}.")


def check_number(name: str, value: Any, allowed: Range) -> None:
    """Refuses anything but a scalar in a range. A traced value is checked only for its type."""
    # Python 3.11 does not find a tracer to be an instance of the union `ArrayLike`.
    is_numeric = isinstance(value, jax.core.Tracer | ArrayLike)
    if not is_numeric or jnp.ndim(value) != 0 or jnp.iscomplexobj(value):
        raise TypeError(f"{name} must be {allowed.description}, but got {value!r}.")
    dtype = getattr(value, "dtype", np.float32)
    if is_narrow(dtype):
        raise ValueError(
            f"{name} came as {dtype}, which is too coarse for a setting: in bfloat16, 0.999 is 1. "
            "Pass float32; with optax.inject_hyperparams, set hyperparam_dtype=jnp.float32."
        )
    if not isinstance(value, jax.core.Tracer) and not allowed.contains(float(value)):
        raise ValueError(f"{name} must be {allowed.description}, but got {value}.")


def check_count(name: str, value: object, least: int) -> None:
    """Refuses anything but a concrete integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a Python integer of {least} or more, but got {value!r}.")


def is_off(value: object) -> bool:
    """Whether a setting is known to be off without looking at an array."""
    return value is None or (isinstance(value, int | float) and value == 0)


def is_url(path: str) -> bool:
    """Whether a path is a URL. One slash is enough, since pathlib turns "gs://b" into "gs:/b"."""
    return bool(re.match(r"[a-z][a-z0-9+]+:/", path, re.IGNORECASE))
