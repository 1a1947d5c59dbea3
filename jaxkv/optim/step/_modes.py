"""Stepping one leaf: all of it, or only the rows that its gradient lists."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv import sparse
from jaxkv.core import ordering, sum_dtype, widen
from jaxkv.optim.settings import Options
from jaxkv.sparse import Gradient, RowSparse

from ._rounds import PendingRows, first_round, fold_rows, step_in_rounds
from ._rule import Context
from ._shared_step import Block, BlockGradient, shared_step
from ._undeclared_stacks import Job, flattened, restacked


def step_leaves(jobs: Sequence[Job]) -> list[tuple[Gradient | None, Block]]:
    """Each leaf's update, and the leaf with its new state. Like tables are stepped together."""
    given, jobs = jobs, [flattened(*job) for job in jobs]
    lazy = {
        index: _row_step(context, grad, leaf, leaf._replace(weight=None))
        for index, (context, grad, leaf) in enumerate(jobs)
        if _is_lazy(context, grad) and not isinstance(grad, PendingRows)
    }
    stepped = dict(zip(lazy, sparse.step_rows(list(lazy.values())), strict=True))
    results = (stepped.get(index) or _step_alone(*job) for index, job in enumerate(jobs))
    return [
        restacked(update, new, leaf, grad)
        for (update, new), (_, grad, leaf) in zip(results, given, strict=True)
    ]


def step_leaf(context: Context, grad: Gradient | None, leaf: Block) -> tuple[Any, Block]:
    """Returns one leaf's update, and the leaf with its new state."""
    return step_leaves([(context, grad, leaf)])[0]


def _is_lazy(context: Context, grad: Gradient | None) -> bool:
    return isinstance(grad, RowSparse) and context.options.sparse_mode != "dense"


def _step_dtype(grad: Gradient, leaf: Block) -> jnp.dtype:
    return sum_dtype(jnp.result_type((grad if leaf.weight is None else leaf.weight).dtype, float))


def _row_step(context: Context, grad: RowSparse, leaf: Block, state: Block) -> sparse.RowStep:
    """Makes any rule lazy: the listed rows are stepped as a block."""
    counts = None
    if context.options.decay_per == "entry":
        counts = sparse.merged_counts(grad)

    def step(
        ids: jax.Array, sums: jax.Array, weight: jax.Array | None, old: Block
    ) -> tuple[jax.Array, Block]:
        rows = BlockGradient(sums.astype(_step_dtype(grad, leaf)), ids, ids < grad.shape[0], counts)
        update, new = shared_step(context, rows, old._replace(weight=weight), leaf.exact_weight)
        return update, new._replace(weight=None)

    return sparse.RowStep(grad, leaf.weight, state, step)


def _step_alone(context: Context, grad: Any, leaf: Block) -> tuple[Gradient | None, Block]:
    """Steps a whole leaf, or accumulated rows in rounds."""
    if grad is None:
        return None, leaf
    if not _is_lazy(context, grad):
        rows = _all_rows(grad, context.options, _step_dtype(grad, leaf))
        return shared_step(context, rows, leaf, leaf.exact_weight)

    state = leaf._replace(weight=None)  # A loop that carried the weight would copy it.
    grad, context = _with_whole_norms(
        lambda rows, own: sparse.step_unfused(_row_step(own, rows, leaf, state)), grad, context
    )
    return step_in_rounds(lambda rows, own: _row_step(context, rows, leaf, own), grad, state)[:2]


def _with_whole_norms(
    step: Callable[[RowSparse, Context], Any], grad: PendingRows, context: Context
) -> tuple[PendingRows, Context]:
    """Works out each of a rule's norms in a pass over all rounds, for a context to hand out."""
    totals: list[jax.Array] = []

    def knowing_totals(parts: list[jax.Array]) -> Context:
        def over_rounds(part: jax.Array) -> jax.Array:
            parts.append(part)
            return [*totals, *parts[len(totals) :]][len(parts) - 1]

        return dataclasses.replace(context, over_rounds=over_rounds)

    def parts_of(rows: RowSparse) -> list[jax.Array]:
        parts: list[jax.Array] = []
        step(rows, knowing_totals(parts))
        return parts

    for like in jax.eval_shape(parts_of, first_round(grad)):
        zero = jnp.zeros((), like.dtype)
        own = fold_rows(lambda rows, sum: sum + parts_of(rows)[len(totals)], grad, zero)
        totals.append(sparse.over_owners(own))
    upcoming = itertools.cycle(totals)  # A round may be traced more than once.
    grad = grad.after(jnp.sum(jnp.stack(totals))) if totals else grad
    return grad, dataclasses.replace(context, over_rounds=lambda _: next(upcoming))


@jax.named_scope(ordering.KEEPS_ROWS_APART)
@functools.partial(jax.jit, static_argnums=0)
def _row_places(num_rows: int) -> jax.Array:
    """The places of all rows. Rules turn them into ids with `row_ids`, which knows the layout."""
    return jnp.arange(num_rows, dtype=jnp.int32)


def _all_rows(grad: Gradient, options: Options, dtype: jnp.dtype) -> BlockGradient:
    ids = _row_places(grad.shape[0]) if grad.shape else jnp.int32(0)
    if not isinstance(grad, RowSparse):
        return BlockGradient(widen(grad).astype(dtype), ids)
    counts = None
    if options.decay_per == "entry":  # An absent row is a zero gradient, listed once.
        counts = fold_rows(
            lambda rows, counts: sparse.add_rows(counts, rows.indices, sparse.entry_counts(rows)),
            grad,
            jnp.zeros_like(ids),
        )
        counts = jnp.maximum(counts, 1)
    return BlockGradient(grad.astype(dtype).todense(), ids, counts=counts)
