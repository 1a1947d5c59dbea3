"""Running a `remat`, a `scan`, a `while` or a `cond` with other bodies, and its own settings."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import PyTree

from ._jaxpr import Equation, open_program, shape_of


def remat(equation: Equation, body: Callable[[], PyTree]) -> PyTree:
    prevent_cse = equation.params["prevent_cse"]
    return jax.checkpoint(
        body,
        policy=equation.params["policy"],
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
    )()


def scan(
    equation: Equation, step: Callable[[PyTree, PyTree], PyTree], carry: PyTree, slices: PyTree
) -> PyTree:
    settings = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    return lax.scan(step, carry, slices, **settings)


def while_loop(
    equation: Equation,
    goes_on: Callable[[list[Any]], Any],
    body: Callable[[list[Any]], list[Any]],
    carry: list[Any],
) -> list[Any]:
    if not shape_of(open_program(equation.params["cond_jaxpr"])[0].outvars[0]):
        return lax.while_loop(goes_on, body, carry)

    def turn(carry: list[Any]) -> list[Any]:
        # Under `vmap` each example has its own condition, and keeps its carry once that is false.
        flags = goes_on(carry)
        return [
            jnp.where(jnp.expand_dims(flags, tuple(range(flags.ndim, jnp.ndim(old)))), new, old)
            for new, old in zip(body(carry), carry, strict=True)
        ]

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), turn, carry)


def cond(equation: Equation, choice: jax.Array, branches: Sequence[Callable[[], PyTree]]) -> PyTree:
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
