"""Stepping the rows that gradients list."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxkv import kernels

from ._derivation import Derivation, SteppedTable
from ._row_sparse import RowSparse, kernel_entries, with_derivation


class RowStep(NamedTuple):
    """A `kernels.KernelStep` whose gradient is a RowSparse."""

    grad: RowSparse
    weight: Any
    state: Any
    function: Callable[[jax.Array, jax.Array, Any, Any], tuple[jax.Array, Any]]


def step_rows(steps: Sequence[RowStep]) -> list[tuple[RowSparse, Any]]:
    """Each step's update and new state."""
    return list(map(_as_update, steps, kernels.step(list(map(_for_kernels, steps)))))


def step_unfused(step: RowStep) -> tuple[RowSparse, Any]:
    """The same for one step, whose function is called on the rows where they stand in the trace."""
    return _as_update(step, *kernels.step_unfused([_for_kernels(step)]))


def _for_kernels(step: RowStep) -> kernels.KernelStep:
    return kernels.KernelStep(kernel_entries(step.grad), *step[1:])


def _as_update(step: RowStep, result: kernels.StepResult) -> tuple[RowSparse, Any]:
    stepped = None if result.added is None else SteppedTable(step.weight, result.added)
    update = RowSparse(result.ids, result.update, step.grad.shape)
    return with_derivation(update, Derivation(result.ids, stepped=stepped)), result.state
