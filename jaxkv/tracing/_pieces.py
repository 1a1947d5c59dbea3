"""Making some rows of an array without the rest, from the function that makes all of it.

XLA does not push a slice back through a random draw. So the function is traced, and the wish for
some rows is passed from each equation to its operands until it meets a draw or a constant.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.common import is_table_like, warn

from . import _draws, _jaxpr, _rowwise
from ._jaxpr import Equation, Var

_CHUNK = 2**17  # Elements. A chunk and its temporaries then stay in a processor's cache.
_MIN_CHUNKS = 16  # A draw of 16-bit floats needs about 10 times their size to work in.
_UNCHUNKED = 2**12  # Elements.
_MOST_WRITES = 32  # Each id is compared with each place that `.at[places].set` writes.


@dataclasses.dataclass(eq=False)
class _Node:
    """An array of the traced function, whose calls are inlined.

    Attributes:
        value: The whole array, in the ambient trace.
        peak: The size of the largest array that it takes to make `value`.
        path: The equation that makes it, after the calls that this is in. Empty for a constant.
        operands: That equation's operands.
        index: Which of its results this is.
    """

    value: Any
    peak: int
    path: tuple[Equation, ...] = ()
    operands: Sequence["_Node"] = ()
    index: int = 0


class _Obstacle(Exception):
    """Says what cannot be made for some rows alone."""


class Piecewise:
    """An array that can be had whole or, unless it has an `obstacle`, a few rows at a time."""

    def __init__(self, node: _Node) -> None:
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
        return _Rows(jnp.asarray(ids, np.int32), small).of(self._node, 0)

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


def in_pieces(make: Callable[[], Any]) -> list[Piecewise]:
    """The leaves of `make()`. Call this inside a trace, which drops the wholes that go unused."""
    program = jax.make_jaxpr(lambda: jax.tree.leaves(make()))()
    return [Piecewise(node) for node in _record(program, [], ())]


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
    empty, _ = _jaxpr.varying_alike([jnp.zeros(like.shape, like.dtype), rows_from(places)])
    first = jnp.zeros((), np.int32), empty
    return lax.fori_loop(0, -(-count // size), lambda _, carry: fill(*carry), first)[1]


def _record(program: Any, inputs: Sequence[_Node], calls: tuple[Equation, ...]) -> list[_Node]:
    """Runs a program in the ambient trace, and notes how each array comes about."""
    jaxpr, constants = _jaxpr.open_program(program)
    given = [*(_Node(value, _size(value)) for value in constants), *inputs]
    nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Sequence[Any]) -> list[_Node]:
        return [nodes[x] if isinstance(x, Var) else _Node(x.val, _size(x.val)) for x in atoms]

    for equation in jaxpr.eqns:
        operands, path = read(equation.invars), (*calls, equation)
        if (body := _jaxpr.body_of_call(equation)) is not None:
            results = _record(body, operands, path)
        else:
            values = _jaxpr.bind(equation, [operand.value for operand in operands])
            peak = max([*map(_size, values), *(operand.peak for operand in operands)], default=0)
            results = [_Node(value, peak, path, operands, i) for i, value in enumerate(values)]
        nodes.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


class _Rows:
    """Makes the rows `ids` of nodes. An array may be made whole if its peak is at most `small`."""

    def __init__(self, ids: jax.Array, small: int) -> None:
        self._ids, self._small = ids, small
        self._made: dict[tuple[_Node, int | None], Any] = {}

    def of(self, node: _Node, axis: int | None) -> Any:
        """The rows along an axis, or with None the whole of an array that all rows share."""
        if (node, axis) not in self._made:
            self._made[node, axis] = self._shared(node) if axis is None else self._rows(node, axis)
        return self._made[node, axis]

    def _at(self, ids: jax.Array, node: _Node, axis: int) -> jax.Array:
        return _Rows(ids, self._small).of(node, axis)

    def _shared(self, node: _Node) -> Any:
        if node.peak > self._small:
            raise _Obstacle(self._culprit(node))
        name = node.path[-1].primitive.name if node.path else None
        if name not in _rowwise.ELEMENTWISE and name != "broadcast_in_dim":
            return node.value
        # XLA folds the constants that it can see, which rounds differently. It must see the same.
        return _rowwise.bind_anywhere(node.path[-1], [self.of(x, None) for x in node.operands])[0]

    def _culprit(self, node: _Node) -> str:
        """The operation that makes a large array, or that makes a small one from it."""
        for operand in node.operands:
            if _size(operand.value) <= self._small < operand.peak:
                return self._culprit(operand)
        return _jaxpr.describe(node.path) if node.path else "a large array of constants"

    def _rows(self, node: _Node, axis: int) -> Any:
        if node.path:
            equation = node.path[-1]
            if (axes := _rowwise.operand_axes(equation, axis)) is not None:
                operands = [self.of(*pair) for pair in zip(node.operands, axes, strict=True)]
                return _rowwise.bind_rows(equation, operands, axis, len(self._ids))[node.index]
            if (rows := self._by_place(node, equation, axis)) is not None:
                return rows
        return jnp.take(self.of(node, None), self._ids, axis, mode="clip")

    def _by_place(self, node: _Node, equation: Equation, axis: int) -> jax.Array | None:
        """The rows of the operations that go by a row's place, where that is known."""
        ids, params, operands = self._ids, equation.params, node.operands
        shape = _rowwise.with_size(np.shape(node.value), axis, len(ids))
        match equation.primitive.name:
            case "iota" if axis == params["dimension"]:
                return lax.broadcast_in_dim(ids.astype(params["dtype"]), shape, [axis])
            case "random_bits":
                if not (reason := _draws.why_not_by_position(equation)):
                    return _draws.drawn_rows(equation, self.of(operands[0], None), axis, ids)
                if node.peak > self._small:
                    raise _Obstacle(f"{_jaxpr.describe(node.path)}, with {reason}")
            case "concatenate" if axis == params["dimension"]:
                return self._joined(operands, axis, 0, jnp.zeros(shape, node.value.dtype))
            case "pad":
                config = params["padding_config"]
                before, _, between = config[axis]
                if not between and not np.any(np.delete(config, axis, 0)):
                    filler = jnp.full(shape, self.of(operands[1], None), node.value.dtype)
                    return self._joined(operands[:1], axis, int(before), filler)
            case "slice" if np.shape(operands[0].value)[axis] < 2**31:
                starts, strides = params["start_indices"], params["strides"] or [1] * len(shape)
                rows = self._at(int(starts[axis]) + ids * int(strides[axis]), operands[0], axis)
                limits = _rowwise.with_size(params["limit_indices"], axis, len(ids))
                starts = _rowwise.with_size(starts, axis, 0)
                return lax.slice(rows, starts, limits, _rowwise.with_size(strides, axis, 1))
            case "tile" if tuple(params["reps"]) == _rowwise.with_size(
                [1] * np.ndim(operands[0].value), axis, params["reps"][axis]
            ):
                return self._at(ids % np.shape(operands[0].value)[axis], operands[0], axis)
            case "reshape" if params["dimensions"] is None:
                return self._unflattened(operands[0], np.shape(node.value), axis)
            case "scatter" if axis == 0:
                return self._overwritten(equation, *operands)
        return None

    def _joined(self, parts: Sequence[_Node], axis: int, start: int, rows: jax.Array) -> jax.Array:
        """Puts in the rows of arrays that follow one another from `start` on."""
        for part in parts:
            if count := np.shape(part.value)[axis]:
                places = self._ids - start
                own = self._at(jnp.clip(places, 0, count - 1), part, axis)
                rows = _where((places >= 0) & (places < count), axis, own, rows)
            start += count
        return rows

    def _unflattened(self, flat: _Node, shape: tuple[int, ...], axis: int) -> jax.Array | None:
        """A reshape that makes each row from several, as `arange(n * d).reshape(n, d)` does."""
        before = np.shape(flat.value)
        for own in _rowwise.aligned_axes(before, shape, axis):
            run, rest = divmod(before[own], shape[axis])
            if not rest and before[own] < 2**31:
                places = self._ids[:, None] * run + lax.iota(np.int32, run)[None]
                rows = self._at(places.reshape(-1), flat, own)
                return rows.reshape(_rowwise.with_size(shape, axis, len(self._ids)))
        return None

    def _overwritten(
        self, equation: Equation, table: _Node, indices: _Node, updates: _Node
    ) -> jax.Array | None:
        """`table.at[places].set(updates)`, for a few whole rows or runs of them."""
        numbers, (count, *row) = equation.params["dimension_numbers"], np.shape(table.value)
        leading = np.ndim(indices.value) - 1
        window = (1,) * len(numbers.inserted_window_dims) + np.shape(updates.value)[leading:]
        if not (
            tuple(numbers.scatter_dims_to_operand_dims) == (0,)
            and tuple(numbers.inserted_window_dims) in ((), (0,))
            and tuple(numbers.update_window_dims) == tuple(range(leading, np.ndim(updates.value)))
            and not numbers.operand_batching_dims
            and list(window[1:]) == row
            and 0 < _size(indices.value) <= _MOST_WRITES
            and window[0] > 0
        ):
            return None
        given = jnp.reshape(self.of(indices, None), (1, -1))
        given = given if given.dtype.itemsize >= 4 else given.astype(np.int32)
        starts = jnp.clip(given, 0, count - window[0])
        offsets = self._ids[:, None] - starts.astype(np.int32)
        hits = (offsets >= 0) & (offsets < window[0])
        if equation.params["mode"] != lax.GatherScatterMode.CLIP:
            hits &= starts == given
        sources = offsets + window[0] * lax.broadcasted_iota(np.int32, hits.shape, 1)
        source = jnp.where(hits, sources, -1).max(axis=1)  # The last write wins.
        if leading == 0 and not numbers.inserted_window_dims:  # One run, which may be long.
            written = self._at(jnp.maximum(source, 0), updates, 0)
        else:
            written = jnp.asarray(self.of(updates, None)).reshape(-1, *row)[jnp.maximum(source, 0)]
        return _where(source >= 0, 0, written, self.of(table, 0))


def _where(flags: jax.Array, axis: int, chosen: jax.Array, others: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(flags, others.shape, [axis]), chosen, others)


def _size(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))
