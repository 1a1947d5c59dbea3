"""Finding arrays in the parts of a tree that are not written: other leaves, and static fields."""

import array
import functools
import gc
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

_CODE = FunctionType, MethodType
# These lead to the whole program, or have arrays that only describe devices.
_NO_DATA = (
    ModuleType,
    type,
    FrameType,
    jax.stages.Compiled,
    jax.sharding.Mesh,
    jax.sharding.Sharding,
)


def refuse_hidden_arrays(leaf: object, name: str) -> None:
    """Refuses an object that holds arrays and is not a pytree, and a function that holds any."""
    if not _hides_arrays(leaf, _NO_DATA):
        return
    remedy = "Convert it to arrays, or register it as a pytree."
    if callable(leaf):
        remedy = (
            "Register it as a pytree, or bind its arrays with `jax.tree_util.Partial`. If they "
            "never change, leave it out of the tree."
        )
    raise TypeError(
        f"{name or 'The tree'} is a {type(leaf).__name__}, which holds data but is neither an "
        f"array nor a pytree, so it would not be saved. {remedy}"
    )


def refuse_static_arrays(structure: Any, name: str) -> None:
    """Refuses arrays in static fields. A function there, such as Flax's `apply_fn`, is code."""
    for kind, static in _nodes(structure):
        if _hides_arrays(static, _NO_DATA + _CODE):
            raise TypeError(
                f"{name or 'The tree'} has a {kind.__name__} with arrays in a static field, so "
                "they would not be saved. Make that field a child of the pytree."
            )


def _nodes(structure: Any) -> Iterator[tuple[type, Any]]:
    if (node := structure.node_data()) is not None:
        yield node
        for child in structure.children():
            yield from _nodes(child)


def _hides_arrays(value: object, passed_over: tuple[type, ...]) -> bool:
    pending, seen = [(value, False)], {}  # Holding what was seen keeps its id from being reused.
    while pending:
        node, is_in_callable = pending.pop()
        is_setting = is_in_callable and isinstance(node, np.generic)
        if id(node) in seen or is_setting or isinstance(node, passed_over):
            continue
        if hasattr(type(node), "__array__") or isinstance(node, array.array | memoryview):
            return True
        seen[id(node)] = node
        pending += [(member, is_in_callable or callable(node)) for member in _members(node)]
    return False


def _members(node: Any) -> list[Any]:
    """All that an object refers to, but for a function's globals and a wrapper's caches."""
    if isinstance(node, FunctionType):
        return [node.__closure__, node.__defaults__, node.__kwdefaults__, vars(node)]
    if isinstance(node, BuiltinFunctionType):
        return [node.__self__]
    is_wrapper = callable(node) and "__wrapped__" in getattr(node, "__dict__", ())
    if is_wrapper and not isinstance(node, functools.partial):
        return [vars(node)]
    return gc.get_referents(node)
