"""Stepping a stack that nobody has declared, which is right if its state is like its weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxkv import sparse
from jaxkv.core import sum_dtype

from ._rule import Context
from ._shared_step import Block

Job = tuple[Context, Any, Block]
"""A leaf with its context and its gradient. None is no gradient."""

RowIds = Callable[[jax.Array], jax.Array]


def flattened(context: Context, grad: Any, leaf: Block) -> Job:
    """A job whose gradient is that of one table. The kernels take a stack's arrays as they are."""
    if not sparse.is_stacked(grad):
        return context, grad, leaf
    table = jax.ShapeDtypeStruct(sparse.flat_shape(grad.shape), sum_dtype(grad.dtype))
    for name, slot in leaf.slots.items():
        row = jax.eval_shape(context.rule.slots[name], table).shape[1:]
        if slot.shape != (*grad.shape[:2], *row):
            sparse.refuse_undeclared(grad, "a row-wise rule")
    context = dataclasses.replace(context, row_ids=ids_of_rows(context.row_ids, grad.shape[1]))
    flat = jax.tree.map(sparse.flat_table, leaf) if context.options.sparse_mode == "dense" else leaf
    return context, sparse.as_flat(grad), flat


def restacked(update: Any, new: Block, leaf: Block, grad: Any) -> tuple[Any, Block]:
    """The results of a `flattened` job, in the shapes of the `leaf` and the `grad` it came from."""
    new = new._replace(weight=leaf.weight)
    if not sparse.is_stacked(grad):
        return update, new
    new = jax.tree.map(lambda x, old: x.reshape(old.shape), new, leaf)._replace(weight=leaf.weight)
    if sparse.is_row_sparse(update):
        return sparse.as_stacked(update, grad.shape), new
    return update.reshape(grad.shape), new


def ids_of_rows(field_ids: RowIds, rows: int) -> RowIds:
    """The map from places to the ids of a stack's rows, given that map for its fields."""
    return functools.partial(_ids_of_rows, field_ids, rows)


def _ids_of_rows(field_ids: RowIds, rows: int, places: jax.Array) -> jax.Array:
    return field_ids(places // rows) * rows + places % rows
