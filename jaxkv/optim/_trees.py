"""Walking trees of gradients, in which a RowSparse is one leaf and None is no gradient."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.sparse._row_sparse import RowSparse, is_row_sparse
from jaxkv.sparse._view import TableView


def is_gradient_leaf(value: Any) -> bool:
    """An `is_leaf` for trees of gradients or updates."""
    return value is None or isinstance(value, RowSparse)


def is_trainable(leaf: Any) -> bool:
    """Whether a leaf of the parameters is a float or an array of them."""
    dtype = np.float32 if isinstance(leaf, float) else getattr(leaf, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def has_gradient(leaf: Any) -> bool:
    """False for the None of a leaf that is not an array and the `float0` of an integer one."""
    return leaf is not None and getattr(leaf, "dtype", None) != jax.dtypes.float0


def gradient_leaves(tree: Any) -> list[Any]:
    """The arrays and RowSparse values of a tree of gradients."""
    leaves = filter(has_gradient, jax.tree.leaves(tree, is_row_sparse))
    return [leaf if is_row_sparse(leaf) else jnp.asarray(leaf) for leaf in leaves]


def map_gradients(function: Any, tree: Any) -> Any:
    """Applies `function` to each of `gradient_leaves(tree)`."""

    def apply(leaf: Any) -> Any:
        if not has_gradient(leaf):
            return leaf
        return function(leaf if is_row_sparse(leaf) else jnp.asarray(leaf))

    return jax.tree.map(apply, tree, is_leaf=is_row_sparse)


def like_params(grads: Any) -> Any:
    """`grads` with the structure of the parameters, for a function that labels or masks them."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_row_sparse(leaf) else leaf,
        grads,
        is_leaf=is_row_sparse,
    )


def is_function(value: Any) -> bool:
    """Whether `value` is a function, and not a tree that happens to be callable, like a model."""
    return callable(value) and all(map(callable, jax.tree.leaves(value)))


def holds(tree: Any, kind: type | tuple[type, ...]) -> bool:
    """Whether a tree has a node of some type."""
    is_kind = lambda node: isinstance(node, kind)  # noqa: E731
    return any(map(is_kind, jax.tree.leaves(tree, is_kind)))


def map_nodes(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `change` to the outermost nodes of some type."""
    is_kind = lambda node: isinstance(node, kind)  # noqa: E731
    return jax.tree.map(lambda x: change(x) if is_kind(x) else x, tree, is_leaf=is_kind)


def aligned_leaves(structure: Any, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree` that go with those of the gradients, whose `structure` is given."""
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError as error:
        raise ValueError(
            f"The gradients have the structure {structure}, but {what} "
            f"{jax.tree.structure(tree, is_gradient_leaf)}. Differentiate with respect to the "
            "same tree that the optimizer was initialised with."
        ) from error


def refuse_views(weights: Iterable[Any]) -> None:
    """Refuses what `current` returns, where the stored parameters are needed."""
    if any(isinstance(weight, TableView) for weight in weights):
        raise TypeError(
            "Got the views that `jaxkv.current` returns, which are only for `jaxkv.grad`. "
            "Pass the stored parameters here."
        )


def check_gradient(name: str, grad: Any, weight: Any) -> None:
    """Refuses a gradient or update that does not belong to `weight`."""
    if not is_trainable(weight):
        raise TypeError(
            f"params{name} has a gradient, but is "
            f"{getattr(weight, 'dtype', type(weight).__name__)} and not a float array. "
            "Cast it to float32, or give it None as its gradient."
        )
    shape = grad.shape if is_row_sparse(grad) else jnp.shape(grad)
    if shape != jnp.shape(weight):
        raise ValueError(
            f"The gradient of params{name} has shape {shape}, but the weight has "
            f"{jnp.shape(weight)}. They must be equal; a RowSparse takes the whole table's shape."
        )
