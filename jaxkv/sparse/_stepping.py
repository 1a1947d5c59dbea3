"""Stepping the rows that gradients list."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv import kernels
from jaxkv.core import PyTree, Shape, flatten

from ._derivation import Derivation, SteppedTable
from ._row_sparse import (
    RowSparse,
    derivation_of,
    entries,
    entry_counts,
    from_merged,
    kernel_entries,
    with_derivation,
)

_Function = Callable[[jax.Array, Any, Any, PyTree], tuple[PyTree, PyTree]]


class RowStep(NamedTuple):
    """One table's step. It is a `kernels.KernelStep` with a RowSparse as `grad`.

    If it `counts_entries`, its function gets the pair of the sums and the `merged_counts`.
    """

    grad: RowSparse
    weight: jax.Array | None
    state: PyTree
    function: _Function | Any = None
    counts_entries: bool = False


def step_rows(steps: Sequence[RowStep]) -> list[tuple[Any, PyTree]]:
    """Returns each step's update, as a RowSparse, and its new state. Like tables share one call.

    If a function gives a tree for its update, the first array of that becomes the RowSparse.
    """
    return list(map(_as_update, steps, kernels.step(list(map(_for_kernels, steps)))))


def step_unfused(step: RowStep) -> tuple[RowSparse, PyTree]:
    """Takes one step by separate reads and writes, and calls its function in the present trace."""
    return _as_update(step, kernels.step_unfused([_for_kernels(step)])[0])


def step_jointly(
    steps: Sequence[RowStep], function: kernels.JointFunction
) -> tuple[list[tuple[RowSparse, PyTree]], PyTree]:
    """As `kernels.step_jointly`. Each update remembers how many entries its rows had."""
    results, shared = kernels.step_jointly(list(map(_for_kernels, steps)), function)
    counts = [merged_counts(step.grad) for step in steps]
    return list(map(_as_update, steps, results, counts)), shared


def visit_rows(steps: Sequence[RowStep], name: str) -> list[tuple[jax.Array, PyTree]]:
    """As `step_rows`, for functions that give any number for each row in place of an update.

    `name` is what `explain_kernels` calls the work.
    """
    return [(x.update, x.state) for x in kernels.step(list(map(_for_kernels, steps)), name)]


def visit_ids(
    ids: jax.Array, shape: Shape, tables: PyTree, function: _Function, name: str = kernels.STEPPING
) -> tuple[PyTree, PyTree]:
    """`visit_rows` with no gradient and no weight, for tables whose widest has this shape.

    Each id is visited by itself, so one may repeat only if `function` changes no table.
    """
    grad = kernels.Entries.of_zeros(ids.astype(jnp.int32), shape)
    [visited] = kernels.step([kernels.KernelStep(grad, None, tables, function)], name)
    return visited.update, visited.state


def merged_counts(rows: RowSparse) -> jax.Array:
    """How many times each row of a step on `rows` was listed, in the order of the step's block."""
    counts = entry_counts(rows)
    if derivation_of(rows).is_distinct:
        return counts
    return kernels.merge(rows.indices, rows.shape[0]).sum(counts)


def with_zero_rows(rows: RowSparse, ids: jax.Array) -> RowSparse:
    """These entries, and zeros for `ids`, which do not count as listed. A kernel copies nothing."""
    (own_ids, values), bags = entries(rows), kernel_entries(rows).shortest

    def padded(array: Any, value: float) -> Any:
        if array is None:
            return None
        return jnp.concatenate([array, jnp.full((len(ids), *array.shape[1:]), value, array.dtype)])

    counts, ids_of_all = padded(entry_counts(rows), 0), jnp.concatenate([own_ids, ids])
    joined = from_merged(ids_of_all, padded(values, 0), counts, rows.shape)
    bags = kernels.Bags(
        bags.values, padded(bags.sources, len(bags.values)), padded(bags.factors, 1)
    )
    return with_derivation(joined, Derivation(ids_of_all, factored=bags if len(values) else None))


def _for_kernels(step: RowStep) -> kernels.KernelStep:
    grad, function = kernel_entries(step.grad), step.function
    lookups = derivation_of(step.grad).lookups
    if step.counts_entries and lookups and all(own.counts is None for own in lookups):
        grad = dataclasses.replace(grad, is_counted=True)  # Each entry counts once.
    elif step.counts_entries:
        counts = merged_counts(step.grad)
        function = lambda ids, sums, *rows: step.function(ids, (sums, counts), *rows)  # noqa: E731
    return kernels.KernelStep(grad, step.weight, step.state, function)


def _as_update(
    step: RowStep, result: kernels.StepResult, counts: jax.Array | None = None
) -> tuple[Any, PyTree]:
    (values, *others), structure = flatten(result.update)
    old, new, shape = step.weight, result.added, step.grad.shape
    stepped = None if old is None or new is None else SteppedTable(old, new)
    if counts is None:
        update = RowSparse(result.ids, values, shape)
    else:
        update = from_merged(result.ids, values, counts, shape)
    derivation = Derivation(result.ids, stepped=stepped, is_distinct=True)
    return structure.unflatten([with_derivation(update, derivation), *others]), result.state
