"""The one loop that runs a traced program, on arrays or on whatever stands for them."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from . import _jaxpr
from ._jaxpr import Atom, Equation, EquationPath, Program, Var

Value = TypeVar("Value")

PLACEMENTS = frozenset({"reshard", "sharding_constraint"})
"""The primitives that only say on which devices an array lies."""

IDENTITIES = PLACEMENTS | {"copy", "name", "pvary", "stop_gradient"}
"""The primitives whose result has the shape, the dtype and the values of their one operand."""


def _as_it_is(atom: Atom, value: Any) -> Any:
    return value


class Environment(Generic[Value]):
    """The values of a program's variables in one run of it.

    Attributes:
        jaxpr: The program, without its constants.
    """

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Value],
        constant: Callable[[Atom, Any], Value] = _as_it_is,
    ) -> None:
        self.jaxpr, constants = _jaxpr.open_program(program)
        variables = [*self.jaxpr.constvars, *self.jaxpr.invars]
        given = [*map(constant, self.jaxpr.constvars, constants), *inputs]
        self._values, self._constant = dict(zip(variables, given, strict=True)), constant

    def read(self, atoms: Sequence[Atom]) -> list[Value]:
        return [self._values[x] if isinstance(x, Var) else self._constant(x, x.val) for x in atoms]

    def write(self, equation: Equation, results: Sequence[Value]) -> None:
        self._values.update(zip(equation.outvars, results, strict=True))

    def is_ready(self, equation: Equation) -> bool:
        """Whether all of an equation's operands have values."""
        return all(x in self._values for x in equation.invars if isinstance(x, Var))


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
    values = Environment(program, inputs, constant)
    for equation in values.jaxpr.eqns:
        values.write(equation, apply(equation, values.read(equation.invars)))
    return values.read(values.jaxpr.outvars)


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
