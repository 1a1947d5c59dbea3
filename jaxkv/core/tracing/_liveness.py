"""Which variables of a program a gradient can flow back to.

Calling a variable live by mistake only costs speed, while the opposite loses a gradient. So any
operation that is not understood passes liveness on to all its inputs.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from . import _jaxpr
from ._jaxpr import Atom, Equation, Jaxpr, Var


def live_variables(jaxpr: Jaxpr, live_outputs: Sequence[bool]) -> set[Var]:
    """The variables that the outputs marked in `live_outputs` depend on differentiably."""
    live: set[Var] = set()

    def mark(atoms: Sequence[Any], flags: Sequence[bool]) -> None:
        pairs = zip(atoms, flags, strict=True)
        live.update(atom for atom, flag in pairs if flag and _can_carry_gradient(atom))

    mark(jaxpr.outvars, live_outputs)
    for equation in reversed(jaxpr.eqns):
        if not passes_gradient(equation, live):
            continue
        programs = _jaxpr.bodies_of(equation)
        if not programs:
            mark(equation.invars, [True] * len(equation.invars))
        for program in programs:
            body, _ = _jaxpr.open_program(program)
            inside = live_variables(body, live_body_outputs(equation, live))
            mark(_jaxpr.body_operands(equation), [var in inside for var in body.invars])
    return live


def passes_gradient(equation: Equation, live: set[Var]) -> bool:
    """Whether a gradient can flow back through `equation`."""
    if equation.primitive.name == "stop_gradient":
        return False
    # What is written to a mutable reference reaches the loss without being an output.
    return any(var in live for var in equation.outvars) or not all(
        map(_jaxpr.is_plain_array, [*equation.invars, *equation.outvars])
    )


def live_body_outputs(equation: Equation, live: set[Var]) -> list[bool]:
    """Which outputs of an equation's bodies are live, counting what a scan carries forward."""
    flags = [var in live for var in equation.outvars]
    if equation.primitive.name != "scan":
        return flags
    body, _ = _jaxpr.open_program(equation.params["jaxpr"])
    num_constants, num_carried = _jaxpr.scan_layout(equation)
    carried = body.invars[num_constants : num_constants + num_carried]
    while True:
        inside = live_variables(body, flags)
        newly_live = [i for i, var in enumerate(carried) if var in inside and not flags[i]]
        if not newly_live:
            return flags
        for i in newly_live:
            flags[i] = True


def _can_carry_gradient(atom: Atom) -> bool:
    return isinstance(atom, Var) and (
        not _jaxpr.is_plain_array(atom) or jnp.issubdtype(atom.aval.dtype, jnp.inexact)  # type: ignore[attr-defined]
    )
