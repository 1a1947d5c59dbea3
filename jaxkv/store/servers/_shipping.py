"""Parameters' types, and the function that makes them, in forms that need no user code."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import LARGE_TABLE, PyTree, by_name, flatten_with_path
from jaxkv.core.rowwise import Piecewise, fill_in_chunks, in_pieces

from ._partitioner import Partitioner


@jax.tree_util.register_pytree_with_keys_class
class ScriptNode:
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
    def tree_unflatten(cls, keys: Any, children: Any) -> "ScriptNode":
        return cls(keys, children)


def shippable_types(node: PyTree) -> PyTree:
    """The tree, with a `ScriptNode` for each node of a class that a server cannot import."""
    named, structure = flatten_with_path(node, lambda child: child is not node)
    if len(named) == 1 and not named[0][0]:
        return node
    children = [shippable_types(child) for _, child in named]
    kind = type(node)
    is_importable = kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
    if is_importable or isinstance(node, tuple):  # A named tuple needs no registering.
        return structure.unflatten(children)
    return ScriptNode(tuple(key for (key,), _ in named), children)


def exported(make: Callable[[], PyTree], types: PyTree, partitioner: Partitioner) -> bytes:
    """A program for the CPU that gives a server's blocks of `make()`, from the server's number.

    All servers run the same program, so each block is as long as the first server's.
    """

    def block(
        name: str, like: jax.ShapeDtypeStruct, piece: Piecewise, server: jax.Array
    ) -> jax.Array:
        layout = partitioner.layout(like)

        def ids_at(places: jax.Array) -> jax.Array:
            return jnp.minimum(layout.ids_on(server % layout.num_shards, places), like.shape[0] - 1)

        def rows_at(places: jax.Array) -> jax.Array:
            return piece.rows(ids_at(places)).astype(like.dtype)

        if like.size >= LARGE_TABLE and not piece.obstacle:
            return fill_in_chunks(rows_at, layout.shard_rows)
        whole = jnp.array(piece.whole, like.dtype)
        if layout.num_shards == 1:
            return whole
        piece.warn_if_whole(f"params{name}")
        return whole[ids_at(jnp.arange(layout.shard_rows, dtype=np.int32))]

    def blocks(server: jax.Array) -> list[jax.Array]:
        pairs = zip(by_name(types).items(), in_pieces(make), strict=True)
        return [block(name, like, piece, server) for (name, like), piece in pairs]

    export = jax.export.export(jax.jit(blocks), platforms=["cpu"])
    return bytes(export(jax.ShapeDtypeStruct((), np.int32)).serialize())


def run_exported(program: bytes, server: int, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Runs a program from `exported` for one server, and cuts its blocks to `shapes`."""
    blocks = jax.export.deserialize(bytearray(program)).call(np.int32(server))
    return [x[: shape[0]] if shape else x for x, shape in zip(blocks, shapes, strict=True)]
