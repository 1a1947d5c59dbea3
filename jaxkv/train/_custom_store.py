"""The calls that a trainer makes to a custom store, and the checks of its answers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxkv.optim._trees import is_gradient_leaf, is_trainable
from jaxkv.sparse._liveness import live_variables
from jaxkv.sparse._row_sparse import concatenate, entries, from_merged, is_row_sparse, listings
from jaxkv.store._base import KVStoreBase, KVStoreError
from jaxkv.store._layout import replicated
from jaxkv.train._placement import copy_to_all


def broadcast(store: KVStoreBase, params: Any, mesh: Mesh) -> tuple[KVStoreBase, Any]:
    """Gives the store each parameter under its name, and takes what the store answers."""
    structure: Any
    named, structure = jax.tree.flatten_with_path(params)
    values = []
    for path, weight in named:
        store, value = store.broadcast(jax.tree_util.keystr(path), weight)
        _check_answer(store, "broadcast", path, value, weight.shape)
        values.append(as_weight(weight, copy_to_all(value, mesh)))
    return store, structure.unflatten(values)


def as_weight(weight: jax.Array, answer: Any) -> jax.Array:
    """A store's answer in the weight's dtype, or the weight if there was no answer."""
    if answer is None:
        return weight
    return (answer.todense() if is_row_sparse(answer) else answer).astype(weight.dtype)


def refuse_coupling(optimizer: optax.GradientTransformation, params: Any) -> None:
    """Refuses an optimizer under which one parameter's gradient affects another's update."""
    structure: Any
    leaves, structure = jax.tree.flatten(params)

    def update(grads: list[Any], params: Any) -> list[Any]:
        pairs = zip(grads, leaves, strict=True)
        tree = structure.unflatten(grad if is_trainable(leaf) else None for grad, leaf in pairs)
        updates = structure.flatten_up_to(optimizer.update(tree, optimizer.init(params), params)[0])
        return [jnp.zeros(()) if update is None else update for update in updates]

    jaxpr = jax.make_jaxpr(update)(leaves, params).jaxpr
    for bit in range((len(leaves) - 1).bit_length()):  # Any two positions differ in some bit.
        chosen = [bool(index >> bit & 1) for index in range(len(leaves))]
        live = live_variables(jaxpr, chosen)
        if any(grad in live and not own for grad, own in zip(jaxpr.invars, chosen, strict=False)):
            raise KVStoreError(
                "A custom store updates each parameter by itself, but this optimizer combines "
                "their gradients, as clipping by a global norm does. Use update_on_kvstore=False."
            )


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
    structure: Any
    named, structure = jax.tree.flatten_with_path(parts[0], is_gradient_leaf)
    results = []
    for (path, first), *values in zip(named, *map(structure.flatten_up_to, parts), strict=True):
        result = None
        if first is not None:
            store, result = store.pushpull(jax.tree_util.keystr(path), values)
            _check_answer(store, "pushpull", path, result, first.shape)
            result = copy_to_all(result, mesh)
            if is_row_sparse(first) and not is_row_sparse(result) and not updates_weights:
                result = _listed_rows(result, jax.device_put(values, replicated(mesh)))
        results.append(result)
    return store, structure.unflatten(results)


def _check_answer(store: Any, call: str, path: Any, answer: Any, shape: tuple[int, ...]) -> None:
    if (found := getattr(answer, "shape", type(answer).__name__)) != shape:
        raise KVStoreError(
            f"{type(store).__name__}.{call} must return the store and one array of shape {shape} "
            f"for the key {jax.tree_util.keystr(path)!r}, but gave {found}."
        )


@jax.jit
def _listed_rows(total: jax.Array, pushed: Sequence[Any]) -> Any:
    """Makes a dense answer sparse again: the rows listed here, and those that others added to."""
    listed, rows = concatenate(pushed), len(total)
    counts = jax.ops.segment_sum(listings(listed), entries(listed)[0], rows)
    touched = (counts > 0) | jnp.any(total != 0, axis=tuple(range(1, total.ndim)))
    ids = jnp.where(touched, jnp.arange(rows), rows)
    return from_merged(ids, total, jnp.maximum(counts, 1), listed.shape)
