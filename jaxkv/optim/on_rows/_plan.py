"""Proving which arrays of a traced step have the rows of a table, and that it keeps them apart.

That the other rows may be left as they are is not proved. It is what a lazy step means.
"""

import dataclasses
from collections.abc import Collection, Mapping

from jaxkv.core.rowwise import operand_axes
from jaxkv.core.tracing import Atom, Equation, Jaxpr, Var, jaxprs

_TOTALS = "reduce_sum", "reduce_and"
"""The operations that may go over all rows: those of a norm, and of a test for NaN."""


class MixesRowsError(ValueError):
    """A step needs rows that a gradient does not list. The message names the operation."""


@dataclasses.dataclass(frozen=True)
class Total:
    """An equation that goes over all of a table's rows.

    Attributes:
        axes_within_rows: The other axes that it goes over, in a block of rows.
        reads: The inputs whose rows it depends on, beside the gradient.
        counts_absent_rows: Whether it covers them too, or only the rows that are stepped.
    """

    equation: Equation
    axes_within_rows: list[int]
    reads: Collection[Var]
    counts_absent_rows: bool

    @property
    def is_test(self) -> bool:
        return self.equation.primitive.name == "reduce_and"


@dataclasses.dataclass(frozen=True)
class RowPlan:
    """How a step works on one table.

    Attributes:
        row_axes: How many leading axes number the rows: 1, or 2 for a stack.
        gradient: The input that is the table's gradient.
        accumulator: The input that sums earlier gradients, if any. It is zero in absent rows.
        kept: For the table and each array of state with its rows, the input and the output.
        makers: For each array that is made row by row, its equation and which operands have rows.
        on_rows: The arrays that depend on the inputs above row by row. None is ever made whole.
        totals: What is summed over those.
    """

    row_axes: int
    gradient: Var
    accumulator: Var | None
    kept: Mapping[Var, Atom]
    makers: Mapping[Var, tuple[Equation, list[bool]]]
    on_rows: Collection[Var]
    totals: list[Total]


def plan_rows(
    jaxpr: Jaxpr,
    row_axes: int,
    gradient: Var,
    weight: Var,
    state: Collection[Var],
    accumulator: Var | None,
    has_partial_totals: bool,
) -> RowPlan:
    """Follows a table through a program whose outputs are the new values of its last inputs.

    Args:
        jaxpr: The program, with no calls or branches.
        row_axes: As in `RowPlan`.
        gradient: The table's gradient.
        weight: The table.
        state: The inputs that may turn out to have its rows.
        accumulator: As in `RowPlan`.
        has_partial_totals: Whether a total of other arrays is meant to leave out absent rows.
    """
    results = dict(zip(jaxpr.invars[::-1], jaxpr.outvars[::-1], strict=False))
    equations = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
    own, makers = {gradient, weight, *state}, {}
    sources: dict[Var, frozenset[Var]] = {}

    def sources_of(var: Atom) -> frozenset[Var]:
        """The inputs whose rows make those of an array."""
        if not isinstance(var, Var) or not (var in own or var in equations):
            raise MixesRowsError("its use of another array with as many rows")
        if var in own:
            return frozenset([var])
        if var not in sources:
            equation = equations[var]
            makers[var] = equation, (flags := _operands_with_rows(equation, row_axes))
            operands = (x for x, flag in zip(equation.invars, flags, strict=True) if flag)
            sources[var] = frozenset().union(*map(sources_of, operands))
        return sources[var]

    inputs: set[Var] = set()
    found = {gradient, weight}
    while found != inputs:  # State is found by the work that it shares with the table.
        inputs = set(found)
        on_rows, totals = _followed(jaxpr, inputs, row_axes)
        written = {x for x, new in results.items() if isinstance(new, Var) and new in on_rows}
        kept = {x: new for x, new in results.items() if x in inputs | written}
        found = found.union(*map(sources_of, [*on_rows, *kept, *kept.values()]))

    def total(equation: Equation) -> Total:
        reads = sources_of(equation.invars[0]) - {gradient}
        is_known = reads <= {accumulator}
        if not is_known and not has_partial_totals:
            raise _mixing(equation)
        axes = [axis - row_axes + 1 for axis in equation.params["axes"] if axis >= row_axes]
        return Total(equation, axes, reads, is_known)

    return RowPlan(row_axes, gradient, accumulator, kept, makers, on_rows, list(map(total, totals)))


def _followed(jaxpr: Jaxpr, inputs: set[Var], row_axes: int) -> tuple[set[Var], list[Equation]]:
    """The arrays that depend on these inputs row by row, and the totals over them."""
    on_rows, totals = set(inputs), []
    for equation in jaxpr.eqns:
        given = [isinstance(x, Var) and x in on_rows for x in equation.invars]
        if not any(given):
            continue
        name, summed = equation.primitive.name, equation.params.get("axes", ())
        if name in _TOTALS and set(range(row_axes)) <= set(summed):
            totals.append(equation)
            continue
        flags = _operands_with_rows(equation, row_axes)
        if any(has_rows and not flag for has_rows, flag in zip(given, flags, strict=True)):
            raise _mixing(equation)
        on_rows.update(equation.outvars)
    return on_rows, totals


def _operands_with_rows(equation: Equation, row_axes: int) -> list[bool]:
    """Which operands have the result's rows in the same axes. Every row shares the others."""
    by_axis = [
        axes for axis in range(row_axes) if (axes := operand_axes(equation, axis)) is not None
    ]
    by_operand = list(zip(*by_axis, strict=True))
    same, shared = tuple(range(row_axes)), (None,) * row_axes
    if len(by_axis) < row_axes or not set(by_operand) <= {same, shared}:
        raise _mixing(equation)
    return [axes == same for axes in by_operand]


def _mixing(equation: Equation) -> MixesRowsError:
    return MixesRowsError(jaxprs.describe([equation]))
