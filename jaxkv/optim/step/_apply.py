"""Adding updates to parameters."""

import jax
import jax.numpy as jnp

from jaxkv import sparse
from jaxkv.core import PyTree, flatten_with_path, is_trainable, widen
from jaxkv.core.tracing import trusted
from jaxkv.sparse import RowSparse

from ._rounds import is_pending


@trusted
def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Like `optax.apply_updates`, but None leaves a parameter, or a subtree of them, unchanged."""
    named_updates, structure = flatten_with_path(updates, sparse.is_gradient_leaf)
    weights = sparse.aligned_leaves(structure, params, "the parameters have")
    sparse.refuse_views(weights)
    by_rows: dict[int, tuple[jax.Array, RowSparse]] = {}
    for i, (path, update) in enumerate(named_updates):
        if weights[i] is None or not sparse.has_gradient(update):
            continue
        update = sparse.unchanged(update)
        if is_trainable(weights[i]) or is_trainable(update):
            sparse.check_gradient(jax.tree_util.keystr(path), update, weights[i])
        weight = jnp.asarray(weights[i])
        if not isinstance(update, RowSparse):
            weights[i] = (widen(weight) + widen(jnp.asarray(update))).astype(weight.dtype)
        elif is_pending(sparse.as_flat(update)) or update.shape != weight.shape:  # `+` checks it.
            weights[i] = weight + update
        else:
            by_rows[i] = weight, sparse.as_flat(update)
    added = dict(zip(by_rows, sparse.add_each(list(by_rows.values())), strict=True))
    return structure.unflatten(added.get(i, weight) for i, weight in enumerate(weights))
