"""Running an operation that was traced for plain tables on packed ones.

A packed table is a pytree whose one leaf holds the rows, and whose `in_lines` describes them. Its
owner gives a function that runs plain JAX on it, which is how the reference is run.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree
from jaxkv.core.tracing import Equation
from jaxkv.kernels.core import (
    Backend,
    Bags,
    Declined,
    Lines,
    Lookup,
    Visit,
    attempt,
    without_kernels,
)

from ._primitive import Work

CallOnPacked: TypeAlias = Callable[[Callable[[Any], Any], PyTree], PyTree]
"""Calls a function on a tree, in which it sees a plain array for each packed table."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Task:
    """One task of the traced equation, as its `work`, with some of its `operands` packed."""

    operands: list[Any]
    work: Work = dataclasses.field(metadata={"static": True})
    call: CallOnPacked = dataclasses.field(metadata={"static": True})

    def reference(self) -> list[Any]:
        return self.call(self.work.reference, self.operands)

    def types(self) -> list[Any]:
        with without_kernels():
            return jax.eval_shape(self.reference)

    def table(self) -> jax.Array | None:
        position = self.work.members[0].table
        return None if position is None else jax.tree.leaves(self.operands[position])[0]


def run_on_packed(equation: Equation, operands: Sequence[Any], call: CallOnPacked) -> list[Any]:
    """The results of an operation's equation. Those that replace a packed table are packed."""
    work: Work = equation.params["work"]
    pairs = zip(work.members, work.by_operands(operands), strict=True)
    operation = dataclasses.replace(
        work.operation,
        name=lambda task: task.work.members[0].name,
        types=_Task.types,
        reference=lambda tasks: [task.reference() for task in tasks],
        native=_natively,
        table=_Task.table,
        unpruned=None,
    )
    results = operation([_Task(own, work.of([member]), call) for member, own in pairs])
    return [result for own in results for result in own]


def _natively(backend: Backend, tasks: Sequence[_Task], wanted: Sequence[PyTree]) -> list[Any]:
    pairs = zip(tasks, map(jax.tree.leaves, wanted), strict=True)
    work = tasks[0].work.of(task.work.members[0].narrowed(flags) for task, flags in pairs)
    operands = [x if isinstance(x, jax.Array) else x.in_lines() for y in tasks for x in y.operands]
    results = attempt(work.native, _ForTables(backend), work.tasks(operands), work.wanted())
    if isinstance(results, Declined):
        return [results] * len(tasks)

    def packed(task: _Task, member: Any, result: Any, wanted: PyTree) -> Any:
        if isinstance(result, Declined):
            return result
        made = iter(member.chosen(result))
        arrays = jax.tree.map(lambda is_wanted: next(made) if is_wanted else None, wanted)
        types = itertools.compress(jax.tree.leaves(task.types()), jax.tree.leaves(wanted))
        # The reference keeps a list packed if it was given the entries of all rows packed.
        if [x.shape for x in types] != [x.shape for x in jax.tree.leaves(arrays)]:
            return Declined("its entries are the whole of a packed table")
        return arrays

    return list(map(packed, tasks, work.members, results, wanted))


class _ForTables(Backend):
    """Another backend, which is given packed arrays only as tables."""

    def __init__(self, inner: Backend) -> None:
        self._inner, self.name, self.reads_late = inner, inner.name, inner.reads_late
        self.waits_for_loops = inner.waits_for_loops

    def look_up(self, lookups: Sequence[Lookup]) -> list[jax.Array | Declined]:
        _refuse_lines([lookup.factors for lookup in lookups])
        return self._inner.look_up(lookups)

    def merge(self, lists: Sequence[tuple[jax.Array, int]]) -> list[list[jax.Array] | Declined]:
        return self._inner.merge(lists)

    def visit(self, visits: Sequence[Visit]) -> list[list[jax.Array] | Declined]:
        _refuse_lines([(visit.constants, visit.listed) for visit in visits])
        return self._inner.visit(list(map(self._with_plain_entries, visits)))

    def _with_plain_entries(self, visit: Visit) -> Visit:
        """Looks up the entries that are rows of a packed array, as `accumulate`'s sums are."""
        values, sources, factors = visit.entries
        if not isinstance(values, Lines):
            return visit
        sources = jnp.arange(visit.ids.size, dtype=jnp.int32) if sources is None else sources
        [rows] = self._inner.look_up([Lookup(values, sources, fill=0)])
        if isinstance(rows, Declined):
            raise rows
        return visit._replace(entries=Bags(rows, None, factors))


def _refuse_lines(tree: PyTree) -> None:
    if any(isinstance(leaf, Lines) for leaf in jax.tree.leaves(tree)):
        raise Declined("it reads the whole of a packed table")
