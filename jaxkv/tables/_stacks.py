"""Turning the stacks that a table holds into plain tables, and showing them as stacks again."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxkv.core import PyTree, Shape, flatten, map_with_name
from jaxkv.core.tracing import ProgramCache
from jaxkv.distributed import placed_like
from jaxkv.distributed.streams import ArrayStream, DeviceStream, HostStream, Reshaped, to_host
from jaxkv.optim.state import check_same_state, for_each_row, goes_by_field, relisted, stacked_types
from jaxkv.optim.step import Stacks
from jaxkv.sparse import flat_shape

Blank = Callable[[Any, jax.ShapeDtypeStruct], Any]
"""Takes an array of a table and another type. Gives an array of that type to fill, kept alike."""

_programs: ProgramCache[Callable[[jax.Array], jax.Array]] = ProgramCache()


class Transfer(enum.Enum):
    """How the values of a stack and of its optimizer state get into their flat arrays."""

    NONE = enum.auto()  # The flat arrays are abstract, and the old ones stay valid.
    COPY = enum.auto()  # The old arrays stay valid.
    MOVE = enum.auto()  # Each old array gives its memory to the flat one, or is deleted after it.


def flat_arrays(
    arrays: tuple[PyTree, PyTree],
    optimizer: optax.GradientTransformation | None,
    stacks: Stacks,
    blank: Blank,
    transfer: Transfer,
) -> tuple[PyTree, PyTree]:
    """Weights and state in which each of `stacks` is one table. The other arrays are shared.

    Where the state has one value for each field, each of the field's rows gets it. An optimizer
    that cannot take the stacks is refused before any array is moved.
    """
    (params, state), shapes = arrays, stacks.by_name
    like = optimizer and stacked_types(optimizer, stacks.as_tables(_types_of(params)), stacks)
    if like:
        check_same_state(_types_of(state), like)

    def flat(old: Any, shape: Shape) -> Any:
        new = blank(old, jax.ShapeDtypeStruct(flat_shape(shape), old.dtype))
        if transfer is Transfer.NONE:
            return new
        new = _filled(new, old, shape, transfer)
        if transfer is Transfer.MOVE:
            jax.block_until_ready(new)  # So that only one array at a time exists twice.
            _delete(old)
        return new

    params = map_with_name(
        lambda name, x: flat(x, shapes[name]) if name in shapes else x, params, is_leaf=_is_stream
    )
    if not like:
        return params, state
    leaves, structure = flatten(state, _is_stream)
    triples = zip(leaves, jax.tree.leaves(like.by_fields()), like.row_axes(), strict=True)
    state = structure.unflatten(flat(x, y.shape) if rows else x for x, y, rows in triples)
    return params, state if transfer is Transfer.NONE else relisted(state, to_host, placed_like)


def streamed_as_stacks(params: PyTree, stacks: Stacks) -> PyTree:
    """Weights in which those stacks are tables, as they are saved and exported."""
    shapes = stacks.by_name
    return map_with_name(
        lambda name, x: Reshaped(_stream(x), shapes[name]) if name in shapes else x,
        params,
        is_leaf=_is_stream,
    )


def _filled(new: Any, old: Any, shape: Shape, transfer: Transfer) -> Any:
    """An array laid out as `new`, with the values of `old`.

    Rows that change their devices or their packing go through the host, a few at a time.
    """
    if goes_by_field(old.shape, shape):
        source: ArrayStream = HostStream(for_each_row(_stream(old).to_host(), shape[1]))
    elif isinstance(old, jax.Array) and isinstance(new, jax.ShapeDtypeStruct):
        return _reshaped(old, new.shape, transfer)
    else:
        source = _stream(old)
    return _stream(new).filled(Reshaped(source, new.shape))


def _reshaped(array: jax.Array, shape: Shape, transfer: Transfer) -> jax.Array:
    def make() -> Callable[[jax.Array], jax.Array]:
        donated = (0,) if transfer is Transfer.MOVE else ()
        return jax.jit(
            lambda own: own.reshape(shape), out_shardings=sharding, donate_argnums=donated
        )

    sharding = array.sharding
    return _programs.get((sharding, transfer), shape, make, None)(array)


def _delete(array: Any) -> None:
    for leaf in jax.tree.leaves(array):
        if not isinstance(leaf, np.ndarray):  # It is a JAX array, or one in a file.
            leaf.delete()


def _is_stream(node: object) -> bool:
    return isinstance(node, ArrayStream)


def _stream(array: Any) -> ArrayStream:
    return array if isinstance(array, ArrayStream) else DeviceStream(array)


def _types_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree, is_leaf=_is_stream)
