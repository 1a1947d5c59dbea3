"""Walking trees of gradients, in which a RowSparse is one leaf and None is no gradient."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkv.core import PyTree, is_trainable

from ._final_array import FinalArray
from ._row_sparse import RowSparse, is_row_sparse, with_provenance
from ._view import TableView

Gradient: TypeAlias = jax.Array | RowSparse
"""One leaf's gradient or update."""


def is_gradient_leaf(value: object) -> bool:
    """An `is_leaf` for trees of gradients or updates."""
    return value is None or isinstance(value, RowSparse | FinalArray)


def has_gradient(leaf: object) -> bool:
    """False for the None of a leaf that is not an array and the `float0` of an integer one."""
    return leaf is not None and getattr(leaf, "dtype", None) != jax.dtypes.float0


def gradient_leaves(tree: PyTree) -> list[Gradient]:
    """The arrays and RowSparse values of a tree of gradients."""
    given = filter(has_gradient, jax.tree.leaves(tree, is_gradient_leaf))
    leaves = (leaf.values if isinstance(leaf, FinalArray) else leaf for leaf in given)
    return [leaf if is_row_sparse(leaf) else jnp.asarray(leaf) for leaf in leaves]


def map_gradients(function: Callable[[Gradient], Gradient], tree: PyTree) -> PyTree:
    """Applies `function` to each of `gradient_leaves(tree)`."""

    def apply(leaf: Any) -> Any:
        if not has_gradient(leaf):
            return leaf
        return function(leaf if is_gradient_leaf(leaf) else jnp.asarray(leaf))

    return jax.tree.map(apply, tree, is_leaf=is_gradient_leaf)


def as_current(grads: PyTree) -> PyTree:
    """Declares that gradients were taken at up-to-date weights, and not at rows that lag."""
    return jax.tree.map(lambda x: with_provenance(x, at_array=False), grads, is_leaf=is_row_sparse)


def like_params(grads: PyTree) -> PyTree:
    """`grads` with the structure of the parameters, for a function that labels or masks them."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_row_sparse(leaf) else leaf,
        grads,
        is_leaf=is_row_sparse,
    )


def aligned_leaves(structure: Any, tree: PyTree, what: str) -> list[Any]:
    """The leaves of `tree` that go with those of the gradients, whose `structure` is given."""
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError as error:
        raise ValueError(
            f"The gradients have the structure {structure}, but {what} "
            f"{jax.tree.structure(tree, is_gradient_leaf)}. Differentiate with respect to the "
            "same tree that the optimizer was initialised with."
        ) from error


def refuse_views(weights: Iterable[object]) -> None:
    """Refuses what `current` returns, where the stored parameters are needed."""
    if any(isinstance(weight, TableView) for weight in weights):
        raise TypeError(
            "Got the views that `jaxkv.current` returns, which are only for `jaxkv.grad`. "
            "Pass the stored parameters here."
        )


def check_gradient(name: str, grad: Gradient, weight: Any) -> None:
    """Refuses a gradient or update that does not belong to `weight`."""
    if not is_trainable(weight):
        raise TypeError(
            f"params{name} has a gradient, but is "
            f"{getattr(weight, 'dtype', type(weight).__name__)} and not a float array. "
            "Cast it to float32, or give it None as its gradient."
        )
    shape = grad.shape if isinstance(grad, RowSparse) else jnp.shape(grad)
    if shape != jnp.shape(weight):
        raise ValueError(
            f"The gradient of params{name} has shape {shape}, but the weight has "
            f"{jnp.shape(weight)}. They must be equal; a RowSparse takes the whole table's shape."
        )


def idle_update(grad: Any, weight: Any) -> Any:
    """The update of a leaf with no gradient. Stock `apply_updates` cannot add a `float0`."""
    return None if grad is None or weight is None else jnp.zeros_like(weight)


def as_dense(value: RowSparse | ArrayLike, dtype: DTypeLike) -> jax.Array:
    """`value` as an array. It is never weakly typed, which would compile the next push anew."""
    if isinstance(value, RowSparse):
        return jnp.zeros(value.shape, dtype) + value
    return jnp.asarray(value, dtype) if isinstance(value, jax.Array) else jnp.array(value, dtype)
