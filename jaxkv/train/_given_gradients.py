"""Gradients that the caller computed: one tree, or one for each device."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import PyTree, by_name
from jaxkv.sparse import as_flat, check_gradient, entries, is_gradient_leaf, is_row_sparse

from .state import Skeleton
from .step import without_trivial


def gradient_trees(grads: PyTree, skeleton: Skeleton) -> list[PyTree]:
    """Returns a list of gradient trees, each like the parameters and of the same kinds."""
    expected = skeleton.structure.unflatten([None] * skeleton.structure.num_leaves)
    structure: Any = jax.tree.structure(expected, is_gradient_leaf)

    def fits(tree: PyTree) -> bool:
        return jax.tree.structure(tree, is_gradient_leaf) == structure

    parts = [grads] if fits(grads) else grads
    if not (isinstance(parts, list | tuple) and parts and all(map(fits, parts))):
        raise ValueError(
            f"Expected gradients of the structure {structure}, or a list of them with one for "
            f"each device, but got {jax.tree.structure(grads, is_gradient_leaf)}."
        )
    parts = [without_trivial(part) for part in parts]
    kinds = [[_kind(leaf) for leaf in structure.flatten_up_to(part)] for part in parts]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"Each device's gradients must have the same kinds and shapes: {kinds}.")
    # The caller may refill a host array before the step has read it. A mask stays, to be refused.
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.array(x, subok=True), parts)


def check_gradients(grads: PyTree, types: PyTree) -> None:
    """Refuses gradients that do not belong to parameters of `types`."""
    weights = by_name(types)
    for name, grad in by_name(grads, is_row_sparse).items():
        check_gradient(name, grad, weights.get(name))


def gradient_signature(grads: PyTree) -> dict[str, str]:
    """What the workers' gradients must have in common."""
    named = by_name(grads, is_row_sparse).items()
    return {f"the gradient of params{k}": f"{jnp.result_type(g)} {_kind(g)}" for k, g in named}


def most_entries(trees: Sequence[PyTree]) -> list[int]:
    """For each gradient, the most entries that it has in any tree."""
    by_leaf = zip(*(jax.tree.leaves(tree, is_row_sparse) for tree in trees), strict=True)
    return [
        max(len(entries(as_flat(g))[0]) if is_row_sparse(g) else 0 for g in own) for own in by_leaf
    ]


def _kind(grad: Any) -> str:
    if grad is None:
        return "None"
    return f"RowSparse{as_flat(grad).shape}" if is_row_sparse(grad) else f"dense{jnp.shape(grad)}"
