"""A tree's structure as JSON. Only dicts, lists and tuples can be made again without code."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxkv.core import PyTree, by_name, map_with_name
from jaxkv.distributed.streams import ArrayStream
from jaxkv.sparse import TableView

ROOTS = "params", "model_state"
_PLAIN = bool, int, float, str


def is_array(leaf: object) -> bool:
    kinds = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct
    return isinstance(leaf, kinds | ArrayStream | TableView)


def structure_of(tree: PyTree) -> Any:
    """The tree as JSON, or None if it has other nodes. Arrays are identified by their order."""
    if is_array(tree):
        return "array"
    if tree is None or type(tree) in _PLAIN:
        return {"value": tree}
    is_dict = isinstance(tree, Mapping) and all(type(key) in (str, int) for key in tree)
    if not (is_dict or type(tree) in (list, tuple)) or jax.tree_util.all_leaves([tree]):
        return None
    children, _ = jax.tree.flatten_with_path(tree, lambda node: node is not tree)
    parts = [structure_of(child) for _, child in children]
    if None in parts or (is_dict and not all(hasattr(path[0], "key") for path, _ in children)):
        return None
    if is_dict:
        return {"dict": [[path[0].key, x] for (path, _), x in zip(children, parts, strict=True)]}
    return {type(tree).__name__: parts}


def rebuilt(description: Any, arrays: Iterator[Any]) -> PyTree:
    """The inverse of `structure_of`."""
    if description == "array":
        return next(arrays)
    ((kind, content),) = description.items()
    if kind == "dict":
        return {key: rebuilt(child, arrays) for key, child in content}
    if kind == "value":
        return content
    return {"list": list, "tuple": tuple}[kind]([rebuilt(child, arrays) for child in content])


def filler(
    saved: Mapping[str, Any], root: str, like: PyTree, file_name: str
) -> Callable[[Mapping[str, Any]], PyTree]:
    """A function from a file's arrays by name to their tree. `saved` describes that in the file."""
    structure, arrays, numbers = saved["structure"], saved["arrays"], saved["numbers"]
    subject = f"The {root} of the export at {file_name}"
    option = "like" if root == "params" else f"{root}_like"
    if like is None and structure is None:
        raise ValueError(
            f"{subject} are not plain dicts, lists and tuples, and a file holds no code. Give "
            f"`load` such a tree as `{option}=`. Its arrays need no values."
        )
    if like is None:
        return lambda values: rebuilt(structure, map(values.get, arrays))
    leaves = by_name(like)
    problems = [f"{name or 'the root'} is not in it" for name in arrays if name not in leaves]
    for name, leaf in leaves.items():
        if name not in arrays:
            problems += [f"{name} is not in the file"] * (is_array(leaf) and name not in numbers)
        elif not arrays[name]["key"] and np.shape(leaf) != (shape := tuple(arrays[name]["shape"])):
            problems.append(f"{name} has shape {np.shape(leaf)}, not {shape}")
    if problems:
        raise ValueError(
            f"{subject} do not match `{option}`: {'; '.join(problems[:8])}. Build that the way the "
            "exported tree was built."
        )
    rest = map_with_name(lambda name, x: 0 if name in arrays else numbers.get(name, x), like)
    return lambda values: map_with_name(values.get, rest)
