"""Finding arrays inside leaves that a checkpoint does not save."""

import functools
from collections import deque
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxkv.common import warn

# A type such as np.float32 has `__array__`.
_CODE = FunctionType, BuiltinFunctionType, type, jax.stages.Compiled, jax.stages.Wrapped


def refuse_hidden_arrays(leaf: Any, name: str) -> None:
    """Refuses a container of arrays that is not a pytree."""
    if _hides_arrays(leaf, skip=callable):
        raise TypeError(
            f"{name} is a {type(leaf).__name__}, which holds data but is neither an array nor a "
            "pytree, so it would not be saved. Convert it to arrays, or register it as a pytree."
        )


def warn_of_hidden_arrays(leaves: Mapping[str, Any]) -> None:
    """Warns the caller of `save` about arrays in callable objects, which may be mere constants."""
    for name, leaf in leaves.items():
        if _hides_arrays(leaf, skip=_is_code_or_setting):
            warn(
                f"{name or 'The tree'} is a {type(leaf).__name__} that holds arrays but is not a "
                "pytree, so they are not saved, and restore will keep the template's. Register it "
                "as a pytree, or save its arrays in its place; if they never change, leave it out."
            )


def _is_code_or_setting(node: Any) -> bool:
    return isinstance(node, np.generic) or (callable(node) and isinstance(node, _CODE))


def _hides_arrays(value: Any, skip: Callable[[Any], bool]) -> bool:
    pending, seen = [value], {}  # Holding what was seen keeps its id from being reused.
    while pending:
        node = pending.pop()
        if id(node) in seen or skip(node) or isinstance(node, ModuleType):
            continue
        if hasattr(node, "__array__"):
            return True
        seen[id(node)] = node
        # JAX would fail on keys that it cannot sort, and on a list that holds itself.
        pending += jax.tree.leaves(tuple(_members(node)), lambda x: isinstance(x, dict | list))
    return False


def _members(node: Any) -> list[Any]:
    """The attributes and items of an object that JAX takes for a leaf."""
    if isinstance(node, MethodType):
        return [node.__self__]
    slots = [name for kind in type(node).__mro__ for name in vars(kind).get("__slots__", ())]
    members = [*getattr(node, "__dict__", {}).values(), *(getattr(node, s, None) for s in slots)]
    if isinstance(node, functools.partial):
        return [*members, node.func, node.args, node.keywords]
    if isinstance(node, Mapping):
        return [*members, *node.values()]
    return [*members, *node] if isinstance(node, list | tuple | deque) else members
