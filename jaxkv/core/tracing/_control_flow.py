"""Running a `remat`, a `scan` or a `cond` with other bodies, and its own settings."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ._jaxpr import Equation


def remat(equation: Equation, body: Callable[[], Any]) -> Any:
    prevent_cse = equation.params["prevent_cse"]
    return jax.checkpoint(
        body,
        policy=equation.params["policy"],
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
    )()


def scan(equation: Equation, step: Callable[[Any, Any], Any], carry: Any, slices: Any) -> Any:
    settings = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    return lax.scan(step, carry, slices, **settings)


def cond(equation: Equation, choice: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    platforms = equation.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(choice, branches)
    # A plain switch would compile the branches of other platforms too.
    by_platform = {
        name: function
        for names, function in zip(platforms, branches, strict=True)
        for name in names or ["default"]
    }
    return lax.platform_dependent(**by_platform)
