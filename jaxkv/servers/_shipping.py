"""Parameters' types, and the function that makes them, in forms that need no user code."""

from collections.abc import Callable
from typing import Any

import jax

from jaxkv.common import flatten_with_path


@jax.tree_util.register_pytree_with_keys_class
class StandIn:
    """Takes the place of a node whose class is in the script. Its children keep their paths.

    Such a class reaches a server as a copy, which is not the pytree that the original is.
    """

    def __init__(self, keys: tuple[Any, ...], children: Any) -> None:
        self._keys, self._children = keys, tuple(children)
        for key, child in zip(keys, self._children, strict=True):
            if isinstance(key, jax.tree_util.GetAttrKey):
                vars(self).setdefault(key.name, child)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return list(zip(self._keys, self._children, strict=True)), self._keys

    @classmethod
    def tree_unflatten(cls, keys: Any, children: Any) -> "StandIn":
        return cls(keys, children)


def shippable_types(node: Any) -> Any:
    """The tree, with a `StandIn` for each node of a class that a server cannot import."""
    named, structure = flatten_with_path(node, lambda child: child is not node)
    if len(named) == 1 and not named[0][0]:
        return node
    children = [shippable_types(child) for _, child in named]
    kind = type(node)
    is_importable = kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
    if is_importable or isinstance(node, tuple):  # A named tuple needs no registering.
        return structure.unflatten(children)
    return StandIn(tuple(key for (key,), _ in named), children)


def exported(make: Callable[[], Any]) -> bytes:
    """A program for the CPU that gives the leaves of `make()`."""
    leaves = jax.jit(lambda: jax.tree.leaves(make()))
    return bytes(jax.export.export(leaves, platforms=["cpu"])().serialize())


def run_exported(program: bytes) -> list[jax.Array]:
    return jax.export.deserialize(bytearray(program)).call()
