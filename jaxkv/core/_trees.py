"""Walking pytrees. A leaf's *name* is its path, as `jax.tree_util.keystr` spells it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._types import PyTree, Shape

IsLeaf = Callable[[Any], bool] | None

# JAX's stubs do not describe the structure that these return.
flatten: Any = jax.tree.flatten
flatten_with_path: Any = jax.tree.flatten_with_path


def by_name(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, Any]:
    """The leaves of a tree under their names, in the tree's order."""
    is_given = is_leaf or (lambda _: False)
    places: dict[str, Any] = {}
    # A None takes its name too, so that gradients with gaps are named as their parameters are.
    for path, leaf in jax.tree.leaves_with_path(tree, lambda x: x is None or is_given(x)):
        name = jax.tree_util.keystr(path)
        while name in places:  # Different keys may print alike.
            name += "'"
        places[name] = leaf
    return {name: leaf for name, leaf in places.items() if leaf is not None or is_given(None)}


def labels_of(root: str, tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, str]:
    """For each leaf's name its *label*, by which users and exports know it, as in `mlp.0.w`."""
    paths, labels = (path for path, _ in jax.tree.leaves_with_path(tree, is_leaf)), {}
    taken: set[str] = set()
    for name, path in zip(by_name(tree, is_leaf), paths, strict=True):
        keys = (jax.tree_util.keystr(path, simple=True, separator="."),)
        label = ".".join(filter(None, keys if root == "params" else (root, *keys))) or root
        while label in taken:
            label += "'"
        labels[name] = label
        taken.add(label)
    return labels


def map_with_name(
    function: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """As `jax.tree.map`, with each leaf's name as the first argument."""
    names = iter(by_name(tree, is_leaf))
    return jax.tree.map(lambda *xs: function(next(names), *xs), tree, *rest, is_leaf=is_leaf)


def types_of(tree: PyTree) -> PyTree:
    """The shape and dtype of each array in a tree, and nothing of its placement."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), tree)


def shapes_by_name(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, Shape]:
    """The shape of each array in a tree."""
    return {name: getattr(leaf, "shape", ()) for name, leaf in by_name(tree, is_leaf).items()}


def is_trainable(leaf: Any) -> bool:
    """Whether a leaf of the parameters is a float or an array of them."""
    dtype = np.float32 if isinstance(leaf, float) else getattr(leaf, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def is_function(value: object) -> bool:
    """Whether `value` is a function, and not a tree that happens to be callable, like a model."""
    return callable(value) and all(map(callable, jax.tree.leaves(value)))


def picked(option: str, choice: PyTree, types: PyTree) -> PyTree:
    """A boolean for each parameter, from the pytree prefix that an option was given."""
    if not all(isinstance(flag, bool) for flag in jax.tree.leaves(choice)) or choice is None:
        raise ValueError(
            f"{option} must be True, False or a pytree prefix of them, not {choice!r}."
        )
    try:
        return jax.tree.broadcast(choice, types)
    except ValueError as error:
        raise ValueError(
            f"{option}={choice!r} is not a prefix of the parameters, {jax.tree.structure(types)}. "
            "Give it the same keys and nesting."
        ) from error


def holds(tree: PyTree, kind: type | tuple[type, ...]) -> bool:
    """Whether a tree has a node of some type."""
    is_kind = lambda node: isinstance(node, kind)  # noqa: E731
    return any(map(is_kind, jax.tree.leaves(tree, is_kind)))


def map_nodes(kind: type, change: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Applies `change` to the outermost nodes of some type."""
    is_kind = lambda node: isinstance(node, kind)  # noqa: E731
    return jax.tree.map(lambda x: change(x) if is_kind(x) else x, tree, is_leaf=is_kind)
