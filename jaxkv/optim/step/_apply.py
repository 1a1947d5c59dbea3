"""Adding updates to parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv import sparse
from jaxkv.core import flatten_with_path, is_trainable, widen
from jaxkv.sparse import is_row_sparse


def apply_updates(params: Any, updates: Any) -> Any:
    """Like `optax.apply_updates`, but None leaves a parameter, or a subtree of them, unchanged."""
    named_updates, structure = flatten_with_path(updates, sparse.is_gradient_leaf)
    weights = sparse.aligned_leaves(structure, params, "the parameters have")
    sparse.refuse_views(weights)

    def apply(path: Any, update: Any, weight: Any) -> Any:
        if weight is None or not sparse.has_gradient(update):
            return weight
        update = sparse.unchanged(update)
        if is_trainable(weight) or is_trainable(update):
            sparse.check_gradient(jax.tree_util.keystr(path), update, weight)
        weight = jnp.asarray(weight)
        if is_row_sparse(update):
            return weight + update
        return (widen(weight) + widen(jnp.asarray(update))).astype(weight.dtype)

    pairs = zip(named_updates, weights, strict=True)
    return structure.unflatten(apply(path, update, weight) for (path, update), weight in pairs)
