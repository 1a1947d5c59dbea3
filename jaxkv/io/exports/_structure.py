"""A tree's structure as JSON. Only dicts, lists and tuples can be made again without code."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxkv.core import PyTree

_PLAIN = bool, int, float, str


def described(tree: PyTree, is_array: Callable[[Any], bool]) -> Any:
    """The tree as JSON, or None if it has other nodes. Arrays are identified by their order."""
    if is_array(tree):
        return "array"
    if tree is None or type(tree) in _PLAIN:
        return {"value": tree}
    is_dict = isinstance(tree, Mapping) and all(type(key) in (str, int) for key in tree)
    if not (is_dict or type(tree) in (list, tuple)) or jax.tree_util.all_leaves([tree]):
        return None
    children, _ = jax.tree.flatten_with_path(tree, lambda node: node is not tree)
    parts = [described(child, is_array) for _, child in children]
    if None in parts or (is_dict and not all(hasattr(path[0], "key") for path, _ in children)):
        return None
    if is_dict:
        return {"dict": [[path[0].key, x] for (path, _), x in zip(children, parts, strict=True)]}
    return {type(tree).__name__: parts}


def rebuilt(description: Any, arrays: Iterator[Any]) -> PyTree:
    """The inverse of `described`."""
    if description == "array":
        return next(arrays)
    ((kind, content),) = description.items()
    if kind == "dict":
        return {key: rebuilt(child, arrays) for key, child in content}
    if kind == "value":
        return content
    return {"list": list, "tuple": tuple}[kind]([rebuilt(child, arrays) for child in content])
