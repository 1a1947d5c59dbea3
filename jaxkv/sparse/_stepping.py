"""Stepping the rows that gradients list."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxkv import kernels
from jaxkv.core import PyTree

from ._derivation import Derivation, SteppedTable
from ._row_sparse import RowSparse, kernel_entries, with_derivation


class RowStep(NamedTuple):
    """One table's step. It is a `kernels.KernelStep` with a RowSparse as `grad`."""

    grad: RowSparse
    weight: jax.Array | None
    state: PyTree
    function: Callable[[jax.Array, jax.Array, Any, PyTree], tuple[jax.Array, PyTree]]


def step_rows(steps: Sequence[RowStep]) -> list[tuple[RowSparse, PyTree]]:
    """Returns each step's update and new state. Like tables share one call of a kernel."""
    return list(map(_as_update, steps, kernels.step(list(map(_for_kernels, steps)))))


def step_unfused(step: RowStep) -> tuple[RowSparse, PyTree]:
    """Takes one step by separate reads and writes, and calls its function in the present trace."""
    return _as_update(step, *kernels.step_unfused([_for_kernels(step)]))


def _for_kernels(step: RowStep) -> kernels.KernelStep:
    return kernels.KernelStep(kernel_entries(step.grad), *step[1:])


def _as_update(step: RowStep, result: kernels.StepResult) -> tuple[RowSparse, PyTree]:
    old, new = step.weight, result.added
    stepped = None if old is None or new is None else SteppedTable(old, new)
    update = RowSparse(result.ids, result.update, step.grad.shape)
    return with_derivation(update, Derivation(result.ids, stepped=stepped)), result.state
