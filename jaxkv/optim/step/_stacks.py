"""Stepping tables that are stacked in one array, as one table where the rule's state allows."""

import dataclasses
from typing import Any

import jax

from jaxkv import sparse
from jaxkv.core import is_stack_like

from ._rule import Context
from ._shared_step import Block

Job = tuple[Context, Any, Block]
"""A leaf with its context and its gradient. None is no gradient."""


def flattened(context: Context, grad: Any, leaf: Block) -> Job:
    """A job whose gradient has plain rows."""
    if sparse.is_stacked(grad) and any(x.shape[:2] != grad.shape[:2] for x in leaf.slots.values()):
        grad = sparse.by_field(grad, "a row-wise rule keeps one number for each field")
    if not sparse.is_stacked(grad):
        has_fields = sparse.provenance_of(grad).has_fields or is_stack_like(
            getattr(grad, "shape", ())
        )
        return dataclasses.replace(context, row_axes=1 + has_fields), grad, leaf
    rows, field_ids = grad.shape[1], context.row_ids

    def row_ids(places: jax.Array) -> jax.Array:
        return field_ids(places // rows) * rows + places % rows

    flat = jax.tree.map(sparse.flat_table, leaf) if context.options.sparse_mode == "dense" else leaf
    return dataclasses.replace(context, row_ids=row_ids), sparse.as_flat(grad), flat


def restacked(update: Any, new: Block, leaf: Block, shape: Any) -> tuple[Any, Block]:
    """The results of a `flattened` job, for the `leaf` whose gradient has `shape`."""
    new = new._replace(weight=leaf.weight)
    if update is None or update.shape == shape:
        return update, new
    new = jax.tree.map(lambda x, old: x.reshape(old.shape), new, leaf)._replace(weight=leaf.weight)
    if sparse.is_row_sparse(update):
        return sparse.as_stacked(update, shape), new
    return update.reshape(shape), new
