"""Training through a store that jaxkv knows only by its interface. Its calls are eager."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxkv.optim._trees import is_gradient_leaf
from jaxkv.sparse._row_sparse import (
    concatenate,
    from_merged,
    is_row_sparse,
    listings,
    merge_entries,
)
from jaxkv.sparse._rows import take_rows
from jaxkv.store._base import KVStoreBase
from jaxkv.store._layout import replicated
from jaxkv.train._placement import copy_to_all


def broadcast(store: KVStoreBase, params: Any, mesh: Mesh) -> tuple[KVStoreBase, Any]:
    """Gives the store each parameter under its name, and takes what the store answers."""
    named, structure = jax.tree.flatten_with_path(params)
    values = []
    for path, weight in named:
        store, value = store.broadcast(jax.tree_util.keystr(path), weight)
        values.append(copy_to_all(value, mesh))
    return store, structure.unflatten(values)


def refuse_unsupported(store: KVStoreBase, grads: Any) -> None:
    """Refuses sparse gradients if the store cannot take them."""
    named = jax.tree.leaves_with_path(grads, is_row_sparse)
    sparse = [jax.tree_util.keystr(path) for path, grad in named if is_row_sparse(grad)]
    if sparse and not store.supports_sparse:
        raise ValueError(
            f"The gradients of {sparse} are sparse, but {type(store).__name__} does not support "
            "sparse gradients. Use a store that does, or make them dense with sparse=False."
        )


def exchange(
    store: KVStoreBase, parts: Sequence[Any], mesh: Mesh, updates_weights: bool
) -> tuple[KVStoreBase, Any]:
    """Pushes each device's gradients. Returns their sums, or the weights if the store updates."""
    named, structure = jax.tree.flatten_with_path(parts[0], is_gradient_leaf)
    results = []
    for (path, first), *values in zip(named, *map(structure.flatten_up_to, parts), strict=True):
        result = None
        if first is not None:
            store, result = store.pushpull(jax.tree_util.keystr(path), values)
            result = copy_to_all(result, mesh)
            if is_row_sparse(first) and not is_row_sparse(result) and not updates_weights:
                result = _listed_rows(result, jax.device_put(values, replicated(mesh)))
        results.append(result)
    return store, structure.unflatten(results)


@jax.jit
def _listed_rows(total: jax.Array, pushed: Sequence[Any]) -> Any:
    """Makes a dense answer sparse again, so that rows that nobody listed stay untouched."""
    listed = concatenate(pushed)
    plan, _ = merge_entries(listed)
    counts = jnp.maximum(plan.sum(listings(listed)), 1)
    return from_merged(plan.ids, take_rows(total, plan.ids), counts, listed.shape)
