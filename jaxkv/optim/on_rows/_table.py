"""The work of a traced step on the touched rows of one table."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import sparse
from jaxkv.core import PyTree, ordering, widen
from jaxkv.core.rowwise import bind_rows
from jaxkv.core.tracing import Atom, Environment, Var, jaxprs
from jaxkv.optim.step import rounds
from jaxkv.optim.wrappers import MEASURING
from jaxkv.sparse import RowSparse, RowStep

from ._plan import RowPlan, Total
from ._window import Rounds

_Arrays = list[jax.Array]


class TableRun:
    """One table in one run of the step.

    Args:
        plan: How the step works on it.
        grad: Its gradient.
        earlier: Further rows, whose gradient is zero.
        values: The arrays that are computed whole, which its rows share.
    """

    def __init__(
        self, plan: RowPlan, grad: RowSparse, earlier: Rounds | None, values: Environment[Any]
    ) -> None:
        self.plan, self._grad = plan, sparse.as_flat(grad)
        self._earlier, self._values = earlier, values
        self._arrays: _Arrays = values.read(list(plan.kept))

    def step(self) -> RowStep:
        """The visit that gives the listed rows their new values."""
        return RowStep(self._grad, None, self._arrays, self._stepped)

    def finished(self, arrays: _Arrays) -> dict[Var, jax.Array]:
        """The new value of each input that has its rows, from what `step` gave."""

        def stepped(ids: jax.Array, sums: jax.Array, _: None, old: _Arrays) -> PyTree:
            holds, (_, new) = self._holds_gradient(old), self._stepped(ids, sums, None, old)
            return None, [ordering.replacing(*pair, holds) for pair in zip(old, new, strict=True)]

        def step(ids: jax.Array, arrays: _Arrays) -> _Arrays:
            return sparse.visit_ids(ids, self._grad.shape, arrays, stepped)[1]

        arrays = self._earlier.fold(step, arrays) if self._earlier else arrays
        return dict(zip(self.plan.kept, arrays, strict=True))

    def measure(self, total: Total) -> RowStep:
        """The visit that gives each listed row's id and its part of a total."""

        def parts(ids: jax.Array, sums: jax.Array, _: None, old: _Arrays) -> PyTree:
            [rows] = self._rows_of(total.equation.invars, sums, old)
            # A test holds if the count of its failures is zero.
            rows = jnp.where(rows, jnp.float32(0), 1) if total.is_test else rows
            return (ids, jnp.sum(rows, total.axes_within_rows)), old

        return RowStep(self._grad, None, self._arrays, parts)

    def summed(self, total: Total, ids: jax.Array, parts: jax.Array) -> jax.Array:
        """A total's result, from what `measure` gave."""
        shape, parts_of = self._grad.shape, self.measure(total).function

        def add(sums: PyTree, ids: jax.Array, parts: jax.Array) -> PyTree:
            is_row = ids < shape[0]
            listed = jnp.where(sparse.per_row(is_row, parts), parts, 0).sum(0)
            return sums[0] + listed, sums[1] - jnp.sum(is_row, dtype=jnp.int32)

        def of_earlier(ids: jax.Array, sums: jax.Array, _: None, old: _Arrays) -> PyTree:
            return parts_of(jnp.where(self._holds_gradient(old), ids, shape[0]), sums, None, old)

        def add_earlier(ids: jax.Array, sums: PyTree) -> PyTree:
            return add(sums, *sparse.visit_ids(ids, shape, self._arrays, of_earlier, MEASURING)[0])

        result, absent = add((0, shape[0]), ids, parts)
        if self._earlier and total.reads:  # By their gradient alone, they are like absent rows.
            result, absent = self._earlier.fold(add_earlier, (result, absent))
        if total.counts_absent_rows:  # All that it reads of them is zero, so one stands for all.
            grad, *old = map(self._zero_row, [self.plan.gradient, *self.plan.kept])
            (_, one), _ = parts_of(ids, grad, None, old)
            result += jnp.where(absent > 0, absent.astype(jnp.float32) * one[0], 0)
        return result == 0 if total.is_test else result.astype(parts.dtype)

    def order_writes_after(self, totals: Sequence[Total]) -> None:
        """Keeps XLA from copying what these totals read in loops, as `core/ordering` explains."""
        if not self._earlier or not any(total.reads for total in totals):
            return
        results = self._values.read([total.equation.outvars[0] for total in totals])
        done = ordering.after(jnp.int32(0), *results)
        read = {self.plan.accumulator}.union(*(total.reads for total in totals))
        pairs = zip(self.plan.kept, self._arrays, strict=True)
        self._arrays = [rounds.rewritten(x, done) if var in read else x for var, x in pairs]

    def _holds_gradient(self, old: _Arrays) -> jax.Array:
        """Which earlier rows count. A `Window` that is made from the sums has no others."""
        sums = old[list(self.plan.kept).index(self.plan.accumulator)]  # type: ignore[arg-type]
        return jnp.sum(jnp.abs(widen(sums)), range(1, sums.ndim)) != 0

    def _zero_row(self, var: Var) -> jax.Array:
        return jnp.zeros((1, *jaxprs.shape_of(var)[self.plan.row_axes :]))

    def _stepped(self, ids: jax.Array, sums: jax.Array, _: None, old: _Arrays) -> PyTree:
        return None, self._rows_of(list(self.plan.kept.values()), sums, old)

    def _rows_of(self, wanted: Sequence[Atom], sums: jax.Array, old: _Arrays) -> _Arrays:
        """Some rows of the wanted arrays, from those of the gradient and of the kept inputs."""
        plan, stacked = self.plan, tuple(range(1, self.plan.row_axes))
        sizes = {0: len(sums)} | dict.fromkeys(stacked, 1)  # A stack's rows keep its rank.
        given: Any = zip([plan.gradient, *plan.kept], [sums, *old], strict=True)
        made = {var: lax.expand_dims(rows.astype(var.aval.dtype), stacked) for var, rows in given}

        def rows(var: Any) -> jax.Array:
            if var not in made:
                equation, flags = plan.makers[var]
                pairs = zip(equation.invars, flags, strict=True)
                operands = [rows(x) if flag else self._values.read([x])[0] for x, flag in pairs]
                results = bind_rows(equation, operands, sizes)
                made.update(zip(equation.outvars, results, strict=True))
            return made[var]

        return [lax.squeeze(rows(var), stacked) for var in wanted]
