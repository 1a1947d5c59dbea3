"""Gathers, dynamic slices and slices, as one kind of operation: windows into an array."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core import Shape, is_table_like
from jaxkv.core.tracing import Equation, jaxprs

from ._graph import ArrayNode, Places, both, select

_Modes = lax.GatherScatterMode
ByAxis = Mapping[int, Any]


def are_few(count: int, num_rows: int) -> bool:
    """Whether a run of rows is a lookup, unlike `w[:k]` and `w[k:]` that split a dense matrix."""
    return count <= 1 or 2 * count < num_rows


@dataclasses.dataclass(frozen=True)
class Windows:
    """An equation whose result is a batch of equal windows into its first operand.

    Attributes:
        shape: The operand's shape.
        sizes: A window's size along each of its axes.
        result_axes: For each of those axes that the result keeps, which it is there.
        indexed: The axes along which windows start elsewhere than at 0, or may.
        proven_row_axis: The axis of the operand's rows, if the program has shown that.
    """

    equation: Equation
    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    result_axes: Mapping[int, int]
    indexed: tuple[int, ...]
    proven_row_axis: int | None = None

    @classmethod
    def of(cls, node: ArrayNode) -> Self | None:
        equation = node.equation
        name, params = equation.primitive.name, equation.params
        if name not in ("gather", "dynamic_slice", "slice"):
            return None
        shape, result = map(jaxprs.shape_of, (equation.invars[0], equation.outvars[0]))
        axes = range(len(shape))
        if name != "gather":
            narrowed = tuple(axis for axis in axes if result[axis] < shape[axis])
            return cls(equation, shape, result, {axis: axis for axis in axes}, narrowed)
        numbers = params["dimension_numbers"]
        dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        kept = zip((x for x in axes if x not in dropped), numbers.offset_dims, strict=True)
        result_axes = {axis: int(own) for axis, own in kept}
        indexed = tuple(map(int, numbers.start_index_map))
        sizes = tuple(params["slice_sizes"])
        return cls(equation, shape, sizes, result_axes, indexed, node.row_axis)

    @property
    def batch_axes(self) -> list[int]:
        """The axes of the result that run over the windows."""
        rank = len(jaxprs.shape_of(self.equation.outvars[0]))
        return [axis for axis in range(rank) if axis not in self.result_axes.values()]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(jaxprs.shape_of(self.equation.outvars[0])[x] for x in self.batch_axes)

    @property
    def narrow_axes(self) -> list[int]:
        """The axes along which a window has only a few places."""
        return [axis for axis in self.indexed if are_few(self.sizes[axis], self.shape[axis])]

    @property
    def row_axis(self) -> int | None:
        """The axis along which this picks a few rows. In `table[ids, column]` it is the first."""
        if self.proven_row_axis is not None:
            return self.proven_row_axis
        axes = self.narrow_axes
        if len(axes) > 1 and not (len(self.shape) == 2 and is_stack_by_default(self.shape)):
            axes = [axis for axis in axes if axis != len(self.shape) - 1]
        return max(sorted(axes), key=self.shape.__getitem__, default=None)

    def starts(self, indices: Sequence[jax.Array]) -> dict[int, Any]:
        """By axis, where each window starts, in the shape of the batch."""
        name, params = self.equation.primitive.name, self.equation.params
        if name != "gather":
            given = params["start_indices"] if name == "slice" else indices
            return {axis: jnp.asarray(given[axis]) for axis in self.indexed}
        numbers, columns = params["dimension_numbers"], jnp.asarray(indices[0])
        paired = zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        )
        copies = {int(x): lax.broadcasted_iota(np.int32, self.batch_shape, y) for x, y in paired}
        return copies | {axis: columns[..., i] for i, axis in enumerate(self.indexed)}

    def whole(self, indices: Sequence[jax.Array], read: Callable[[Places], jax.Array]) -> jax.Array:
        """The equation's result, from the rows of its operand that `read` gives."""
        axis, batch = self.row_axis, self.batch_shape
        assert axis is not None
        run = self.sizes[axis]
        starts = {
            own: _spread(x[..., None], (*batch, run)) for own, x in self.starts(indices).items()
        }
        offsets = _spread(lax.iota(np.int32, run), (*batch, run))
        entries = self.entries(starts, Places({axis: offsets}, axis), read, run == 1)
        windows = entries.reshape(*batch, run, *entries.shape[1:])
        windows = jnp.swapaxes(windows, len(batch), len(batch) + 1 + axis)
        kept = windows.reshape(*batch, *(self.sizes[own] for own in self.result_axes))
        return jnp.moveaxis(kept, range(len(batch), kept.ndim), [*self.result_axes.values()])

    def entries(
        self,
        starts: ByAxis,
        within: Places,
        read: Callable[[Places], jax.Array],
        at_start: bool = False,
    ) -> jax.Array:
        """One place in each of a list of windows, along a new first axis.

        Args:
            starts: Where each window starts.
            within: The place in each. With `at_start`, they are known to be its first.
            read: Gives what is at some places of the operand.
        """
        starts, is_inside = self._clamped(starts)
        ids = {} if at_start else {x: own * self._stride(x) for x, own in within.ids.items()}
        # What follows the rows' axis is within a row, and is picked once the row has been read.
        for axis in range(len(self.shape)):
            if axis in within.ids or (axis < within.axis and self.sizes[axis] == 1):
                parts = [own[axis] for own in (starts, ids) if axis in own]
                ids[axis] = sum(parts[1:], parts[0]) if parts else jnp.zeros(len(within), np.int32)
        ids = {x: own for x, own in ids.items() if x == within.axis or self.shape[x] > 1}
        mode, places = self.equation.params.get("mode"), within.replace(ids=ids)
        if is_inside is None:
            return self._picked(places.listed(read(places)), starts, ids)
        fills = mode == _Modes.FILL_OR_DROP
        trained = both(places.trained, is_inside)
        places = places.only(is_inside) if fills else places.replace(trained=trained)
        rows = self._picked(places.listed(read(places)), starts, ids)
        fill = self.equation.params["fill_value"]
        # JAX reads the nearest row for an id out of range, and gives it no gradient.
        others = np.asarray(fill, rows.dtype) if fills else lax.stop_gradient(rows)
        return select(is_inside, 0, rows, others)

    def _clamped(self, starts: ByAxis) -> tuple[dict[int, jax.Array], jax.Array | None]:
        """The starts in range, and which windows were so if that makes a difference."""
        clamped, is_inside = dict(starts), None
        for axis in self.indexed:
            start = starts[axis]
            start = start if start.dtype.itemsize >= 4 else start.astype(np.int32)
            last = self.shape[axis] - (self.sizes[axis] - 1) * self._stride(axis) - 1
            own = jnp.clip(start, 0, last)
            clamped[axis], is_inside = own.astype(np.int32), both(is_inside, own == start)
        clips = self.equation.params.get("mode", _Modes.CLIP) == _Modes.CLIP
        return clamped, None if clips else is_inside

    def _picked(self, rows: jax.Array, starts: ByAxis, done: ByAxis) -> jax.Array:
        """Cuts each of a list of rows to its window."""
        cut = [x for x, size in enumerate(self.sizes) if x not in done and size < self.shape[x]]
        sizes = [self.sizes[x] if x in cut else size for x, size in enumerate(rows.shape[1:])]
        if self.equation.primitive.name == "slice":
            params = self.equation.params
            for axis in cut:
                bounds = params["start_indices"][axis], params["limit_indices"][axis]
                rows = lax.slice_in_dim(rows, *bounds, self._stride(axis), axis + 1)
            return rows
        if not any(axis in starts for axis in cut):
            return lax.slice(rows, [0] * rows.ndim, [len(rows), *sizes])

        def pick(row: jax.Array, own: ByAxis) -> jax.Array:
            first = [own.get(axis, np.int32(0)) for axis in range(row.ndim)]
            return lax.dynamic_slice(row, first, sizes, allow_negative_indices=False)

        return jax.vmap(pick)(rows, {axis: starts[axis] for axis in cut if axis in starts})

    def _stride(self, axis: int) -> int:
        strides = self.equation.params.get("strides")
        return int(strides[axis]) if strides else 1

    @property
    def size_of_rows(self) -> int:
        """How many numbers the rows that it picks have, before they are cut to its windows."""
        axis = self.row_axis
        assert axis is not None
        return math.prod((*self.batch_shape, *self.sizes[: axis + 1], *self.shape[axis + 1 :]))


def is_stack_by_default(shape: Shape) -> bool:
    """Whether an array that is looked up along its second axis is a stack, if nothing proves it.

    `stack[fields, ids]` and `table[ids, parts]` are one operation, and so are `stack[:, ids]` and
    a layer's `w[:, actions]`. Any fixed answer would give one of each pair a whole-table cost, or
    another optimizer. So the manual defines these proportions, under "Stacked tables".
    """
    return 2 * shape[1] > shape[0] if len(shape) > 2 else is_table_like(shape[::-1])


def _spread(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(array, shape).reshape(-1)
