"""Adding updates to parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.optim import _trees
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.sparse._rows import widen


def apply_updates(params: Any, updates: Any) -> Any:
    """Like `optax.apply_updates`, but None leaves a parameter, or a subtree of them, unchanged."""
    structure: Any
    named_updates, structure = jax.tree.flatten_with_path(updates, _trees.is_gradient_leaf)
    weights = _trees.aligned_leaves(structure, params, "the parameters have")
    _trees.refuse_views(weights)

    def apply(path: Any, update: Any, weight: Any) -> Any:
        if weight is None or not _trees.has_gradient(update):
            return weight
        if _trees.is_trainable(weight) or _trees.is_trainable(update):
            _trees.check_gradient(jax.tree_util.keystr(path), update, weight)
        weight = jnp.asarray(weight)
        if is_row_sparse(update):
            return weight + update
        return (widen(weight) + widen(jnp.asarray(update))).astype(weight.dtype)

    pairs = zip(named_updates, weights, strict=True)
    return structure.unflatten(apply(path, update, weight) for (path, update), weight in pairs)
