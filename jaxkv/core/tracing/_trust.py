"""Declaring which equations are known to treat all of a table's rows alike.

Before a table is split, its optimizer is traced and checked equation by equation. jaxkv's own code
merges ids and moves rows in ways that no such check can follow, so it declares itself `trusted`.
Wherever it calls a user's code, it opens an `untrusted` scope. The innermost declaration decides,
and an equation with none is checked.

The check does not enter a trusted `jit`, `cond` or loop, so one that holds a user's optimizer must
be made in an untrusted scope. JAX traces each body with no scope open.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from ._jaxpr import Equation

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_TRUSTED, _UNTRUSTED = "jaxkv_trusted", "jaxkv_untrusted"


def trusted(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Declares that a function is right for any part of a table's rows, under any ids."""

    @functools.wraps(function)
    def declared(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with jax.named_scope(_TRUSTED):
            return function(*args, **kwargs)

    return declared


def untrusted() -> contextlib.AbstractContextManager[object]:
    """The scope of a user's code, and of jaxkv's own where that goes by ids or combines rows."""
    return jax.named_scope(_UNTRUSTED)


def is_trusted(equation: Equation) -> bool:
    """Whether the innermost declaration around an equation is `trusted`."""
    scopes = str(equation.source_info.name_stack)
    return scopes.rfind(_TRUSTED) > scopes.rfind(_UNTRUSTED)
