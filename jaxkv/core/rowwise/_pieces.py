"""Making some rows of an array without the rest, from the function that makes all of it.

XLA does not push a slice back through a random draw. So the function is traced, and the wish for
some rows is passed from each equation to its operands until it meets a draw or a constant.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core import PyTree, is_table_like, warn
from jaxkv.core.tracing import Atom, EquationPath, evaluate_inlined, jaxprs

from . import _axes, _draws
from ._graph import ArrayNode, Places
from ._rows import RowMaker

_CHUNK = 2**17  # Elements. A chunk and its temporaries then stay in a processor's cache.
_MIN_CHUNKS = 16  # A draw of 16-bit floats needs about 10 times their size to work in.
_UNCHUNKED = 2**12  # Elements.


@dataclasses.dataclass(eq=False)
class _RecordedNode(ArrayNode):
    """An array of the traced function, whose calls are inlined.

    Attributes:
        value: The whole array, in the ambient trace.
        peak: The size of the largest array that it takes to make `value`.
    """

    value: Any = None
    peak: int = 0


class _Obstacle(Exception):
    """Says what cannot be made for some rows alone."""


class Piecewise:
    """An array that can be had whole or, unless it has an `obstacle`, a few rows at a time."""

    def __init__(self, node: _RecordedNode) -> None:
        self._node = node

    @property
    def whole(self) -> jax.Array:
        """The array. It is dead code unless it is used."""
        return jnp.asarray(self._node.value)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Names what prevents making rows alone, if anything does."""
        if not np.shape(self._node.value) or not _size(self._node.value):
            return "having no rows"
        try:
            jax.eval_shape(lambda ids: self.rows(ids), jax.ShapeDtypeStruct((2,), np.int32))
        except _Obstacle as obstacle:
            return str(obstacle)
        except RecursionError:
            return "a very long chain of operations"
        return None

    def rows(self, ids: jax.Array) -> jax.Array:
        """`whole[ids]`, given no `obstacle`. The rows of ids out of range are arbitrary."""
        size, width = _size(self._node.value), math.prod(np.shape(self._node.value)[1:])
        # Enough for a matrix that projects the rows, or for a number to each of wide rows.
        small = min(size - 1, max(1024, width**2, size // 16))
        return _SmallRowMaker(small).of(self._node, Places({0: jnp.asarray(ids, np.int32)}, 0))

    def warn_if_whole(self, name: str) -> None:
        """Warns if the array looks like a table, and can only be made whole."""
        shape = np.shape(self._node.value)
        if is_table_like(shape) and self.obstacle:
            warn(
                f"{name}, of shape {shape}, is made whole before it is split, because of "
                f"{self.obstacle}. To make each part where it lives, use constants and draws from "
                "JAX's default generator, followed by work on each row by itself. For weights that "
                "exist already, give `init` the arrays, or restore a checkpoint."
            )


def in_pieces(make: Callable[[], PyTree]) -> list[Piecewise]:
    """The leaves of `make()`. Call this inside a trace, which drops the wholes that go unused."""
    program = jax.make_jaxpr(lambda: jax.tree.leaves(make()))()
    return [Piecewise(node) for node in evaluate_inlined(program, [], _recorded, _constant)]


def fill_in_chunks(rows_from: Callable[[jax.Array], jax.Array], count: int) -> jax.Array:
    """`rows_from(arange(count))`, made a few places at a time so that little scratch is needed."""
    like = jax.eval_shape(lambda x: rows_from(x), jax.ShapeDtypeStruct((count,), np.int32))
    if like.size <= _UNCHUNKED:
        return rows_from(lax.iota(np.int32, count))
    size = max(1, min(count // _MIN_CHUNKS, _CHUNK * count // like.size))
    places = lax.iota(np.int32, size)

    def fill(start: jax.Array, result: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = rows_from(start + places)
        # The last chunk overlaps the one before it.
        following = start + jnp.minimum(size, count - size - start)
        return following, lax.dynamic_update_slice_in_dim(result, rows, start, 0)

    # The loop's result must have the type of its rows, which may be each device's own.
    empty, _ = jaxprs.varying_alike([jnp.zeros(like.shape, like.dtype), rows_from(places)])
    first = jnp.zeros((), np.int32), empty
    return lax.fori_loop(0, -(-count // size), lambda _, carry: fill(*carry), first)[1]


def _recorded(path: EquationPath, operands: list[_RecordedNode]) -> list[_RecordedNode]:
    """Runs an equation in the ambient trace, and notes how each of its results comes about."""
    values = jaxprs.bind(path[-1], [operand.value for operand in operands])
    peak = max([*map(_size, values), *(operand.peak for operand in operands)], default=0)
    return [
        _RecordedNode(var.aval, path, operands, i, value=values[i], peak=peak)
        for i, var in enumerate(path[-1].outvars)
    ]


def _constant(atom: Atom, value: Any) -> _RecordedNode:
    return _RecordedNode(atom.aval, value=value, peak=_size(value))


class _SmallRowMaker(RowMaker):
    """Makes rows, and raises `_Obstacle` where that needs an array larger than `small`."""

    def __init__(self, small: int) -> None:
        super().__init__()
        self._small = small

    def whole(self, node: Any) -> Any:
        if node.peak > self._small:
            raise _Obstacle(self._culprit(node))
        if node.operation not in _axes.ELEMENTWISE and node.operation != "broadcast_in_dim":
            return node.value
        # XLA folds the constants that it can see, which rounds differently. It must see the same.
        return _axes.bind_anywhere(node.equation, [self.of(x, None) for x in node.operands])[0]

    def _culprit(self, node: Any) -> str:
        """The operation that makes a large array, or that makes a small one from it."""
        for operand in node.operands:
            if _size(operand.value) <= self._small < operand.peak:
                return self._culprit(operand)
        if not node.path:
            return "a large array of constants"
        reason = node.operation == "random_bits" and _draws.why_not_by_position(node.equation)
        return jaxprs.describe(node.path) + (f", with {reason}" if reason else "")


def _size(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))
