"""Running a traced step, with the work on each table done only for the touched rows."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import sparse
from jaxkv.core import PyTree, flatten
from jaxkv.core.tracing import Environment, Equation, EquationPath, Var, evaluate_inlined, jaxprs
from jaxkv.kernels import STEPPING
from jaxkv.optim.wrappers import MEASURING
from jaxkv.sparse import RowSparse

from ._plan import RowPlan, Total, plan_rows
from ._table import TableRun
from ._window import Rounds


class TracedStep:
    """A step that is written for dense gradients, traced at the types of `params` and `state`.

    Args:
        step: Takes lists of gradients and parameters, and a state. Returns the new parameters and
            the new state.
        params: The parameters.
        state: A tree of arrays.
    """

    def __init__(self, step: Callable[..., PyTree], params: list[jax.Array], state: PyTree) -> None:
        self._count, self._kept = len(params), (params, state)
        traced = jax.make_jaxpr(step)(params, params, state)
        straight = jax.make_jaxpr(lambda *x: evaluate_inlined(traced, x, _without_branches))
        self._program = jaxprs.without_dead_code(straight(*traced.in_avals))
        self._jaxpr, _ = jaxprs.open_program(self._program)

    def plan(
        self, leaf: int, grad: RowSparse, accumulator: int | None, has_partial_totals: bool
    ) -> RowPlan:
        """How to step one parameter on its rows. Raises `MixesRowsError` if there is no way.

        `accumulator` numbers a leaf of the state. The last two arguments are as in `plan_rows`.
        """
        inputs, row_axes = self._jaxpr.invars, 1 + sparse.is_stacked(grad)
        gradient, weight = inputs[leaf], inputs[self._count + leaf]
        state = inputs[2 * self._count :]
        sums = None if accumulator is None else state[accumulator]
        return plan_rows(self._jaxpr, row_axes, gradient, weight, state, sums, has_partial_totals)

    def run(
        self, grads: Sequence[Any], plans: Mapping[int, RowPlan], earlier: Mapping[int, Rounds]
    ) -> tuple[list[jax.Array], PyTree]:
        """Returns the new parameters and the new state.

        Args:
            grads: A RowSparse for each leaf that has a plan, and an array for each other.
            plans: The plans, by leaf.
            earlier: For some of those leaves, further rows to step with a zero gradient.
        """
        kept, structure = flatten(self._kept)
        values = Environment(self._program, [*grads, *kept])
        tables = [TableRun(plan, grads[i], earlier.get(i), values) for i, plan in plans.items()]
        for equations, totals in _stages(self._jaxpr.eqns, tables):
            for equation in equations:
                values.write(equation, jaxprs.bind(equation, values.read(equation.invars)))
            visits = sparse.visit_rows([table.measure(total) for table, total in totals], MEASURING)
            for (table, total), (parts, _) in zip(totals, visits, strict=True):
                values.write(total.equation, [table.summed(total, *parts)])
            for table in tables:
                table.order_writes_after([total for own, total in totals if own is table])

        new: dict[Var, jax.Array] = {}
        stepped = sparse.visit_rows([table.step() for table in tables], STEPPING)
        for table, (_, arrays) in zip(tables, stepped, strict=True):
            new |= table.finished(arrays)
        pairs = zip(self._jaxpr.invars[self._count :], self._jaxpr.outvars, strict=True)
        results = (new[x] if x in new else jnp.asarray(*values.read([y])) for x, y in pairs)
        return structure.unflatten(results)


def _without_branches(path: EquationPath, operands: list[Any]) -> list[Any]:
    """Takes every branch of a `cond` and then chooses, which can be done row by row."""
    equation = jaxprs.located(path)
    if equation.primitive.name != "cond" or equation.effects:
        return jaxprs.bind(equation, operands)
    index, *given = operands
    branches = jaxprs.bodies_of(equation)
    results = [evaluate_inlined(x, given, _without_branches, calls=path) for x in branches]
    with jaxprs.at_line_of(equation):
        index = index > 0 if len(branches) == 2 else index  # A kernel chooses by a flag.
        return [
            first if all(x is first for x in others) else lax.select_n(index, first, *others)
            for first, *others in zip(*results, strict=True)
        ]


def _stages(
    equations: Sequence[Equation], tables: Sequence[TableRun]
) -> list[tuple[list[Equation], list[tuple[TableRun, Total]]]]:
    """The work on whole arrays, in stages. Each ends with totals, which can share one pass."""
    totals = {id(x.equation): (own, x) for own in tables for x in own.plan.totals}
    on_rows = {var for own in tables for var in own.plan.on_rows}
    stage_of: dict[Var, int] = {}
    stages: dict[int, Any] = collections.defaultdict(lambda: ([], []))
    for equation in equations:
        stage = max((stage_of.get(x, 0) for x in equation.invars if isinstance(x, Var)), default=0)
        if total := totals.get(id(equation)):
            stages[stage][1].append(total)
        elif on_rows.isdisjoint(equation.outvars):
            stages[stage][0].append(equation)
        stage_of |= dict.fromkeys(equation.outvars, stage + bool(total))
    return [stages[stage] for stage in sorted(stages)]
