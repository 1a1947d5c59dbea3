"""The one loop that runs a traced program, on arrays or on whatever stands for them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import _jaxpr
from ._jaxpr import Atom, Equation, EquationPath, Program, Var

Value = TypeVar("Value")

PLACEMENTS = frozenset({"reshard", "sharding_constraint"})
"""The primitives that only say on which devices an array lies."""

IDENTITIES = PLACEMENTS | {"copy", "name", "pvary", "stop_gradient"}
"""The primitives whose result has the shape, the dtype and the values of their one operand."""


def _as_it_is(atom: Atom, value: Any) -> Any:
    return value


def evaluate(
    program: Program,
    inputs: Sequence[Value],
    apply: Callable[[Equation, list[Value]], Sequence[Value]],
    constant: Callable[[Atom, Any], Value] = _as_it_is,
) -> list[Value]:
    """Runs a program's equations in order, and returns the values of its outputs.

    Args:
        program: A jaxpr, closed or not.
        inputs: A value for each of its inputs.
        apply: Gives the values of an equation's results from those of its operands. With
            `jaxprs.bind`, the program runs as it was traced.
        constant: Gives the value of a constant or a literal from its atom and its array.
    """
    jaxpr, constants = _jaxpr.open_program(program)
    given = [*map(constant, jaxpr.constvars, constants), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Value]:
        return [values[x] if isinstance(x, Var) else constant(x, x.val) for x in atoms]

    for equation in jaxpr.eqns:
        results = apply(equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def evaluate_inlined(
    program: Program,
    inputs: Sequence[Value],
    apply: Callable[[EquationPath, list[Value]], Sequence[Value]],
    constant: Callable[[Atom, Any], Value] = _as_it_is,
    calls: EquationPath = (),
) -> list[Value]:
    """As `evaluate`, with the body of each call run in its place.

    This drops what a call adds to its body, such as a derivative of its own. `apply` is given each
    equation after the calls that it is in, which start with `calls`.
    """

    def inlining(equation: Equation, operands: list[Value]) -> Sequence[Value]:
        path, body = (*calls, equation), _jaxpr.body_of_call(equation)
        if body is None:
            return apply(path, operands)
        return evaluate_inlined(body, operands, apply, constant, path)

    return evaluate(program, inputs, inlining, constant)
