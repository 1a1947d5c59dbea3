"""Recognising the operations that read whole rows of their first operand."""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core.rowwise import are_few
from jaxkv.core.tracing import Equation, jaxprs
from jaxkv.sparse import as_ids, flat_shape, pad_out_of_range


class RowRead(abc.ABC):
    """An equation whose result is made of whole rows of a table.

    The operand may be copies of the table, stacked along leading axes. `copy_axes` then has the
    axis of the result that runs over each of those.
    """

    is_stacked = False

    def __init__(
        self, equation: Equation, index_axes: Sequence[int], copy_axes: Sequence[int]
    ) -> None:
        operand, result = equation.invars[0].aval, equation.outvars[0].aval
        self.params = equation.params
        self.row_axis = len(copy_axes)
        self.table_shape: tuple[int, ...] = operand.shape[self.row_axis :]  # type: ignore[attr-defined]
        self.result_shape: tuple[int, ...] = result.shape  # type: ignore[attr-defined]
        # The axes of the result that run over the rows read. The others run within a row.
        self.id_axes = tuple(sorted(map(int, {*index_axes, *copy_axes})))
        self.ids_shape = tuple(self.result_shape[axis] for axis in self.id_axes)
        self._index_axes, self._copy_axes = index_axes, copy_axes

    @abc.abstractmethod
    def ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        """The rows that JAX's own derivative would add to, as ids in the internal form."""

    def clamped_ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        """The rows that are read, before any are replaced by a fill value."""
        return self.ids(index_operands)

    @property
    def is_simple(self) -> bool:
        """Whether it is `table[ids]`: one index a row, and a result with the ids' axes first."""
        return False

    @property
    def fill(self) -> float | None:
        """What an id out of range reads, or None if it reads the nearest row."""
        is_filled = self.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
        return self.params["fill_value"] if is_filled else None

    def listed_ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        """As `ids`, but int32 padding may be any id that is out of range, which saves a pass."""
        is_clipped = self.params.get("mode") == lax.GatherScatterMode.CLIP
        if self.is_simple and not is_clipped and index_operands[0].dtype == jnp.int32:
            return jnp.asarray(index_operands[0]).reshape(self.ids_shape)
        return self.ids(index_operands)

    def restore_fill(self, result: jax.Array, ids: jax.Array) -> jax.Array:
        """Fills in the out-of-range rows of a result that the equation itself did not make."""
        return result

    def per_id(self, per_copy: jax.Array) -> jax.Array:
        """Gives each id the value of the copy of the table that it reads."""
        return self._spread(per_copy, self._copy_axes)

    def where(self, per_id: jax.Array, result: jax.Array, other: jax.Array) -> jax.Array:
        """Keeps the rows of `result` whose id is marked, and takes the rest from `other`."""
        return jnp.where(lax.broadcast_in_dim(per_id, result.shape, self.id_axes), result, other)

    def _spread(self, values: jax.Array, result_axes: Sequence[int]) -> jax.Array:
        if tuple(result_axes) == self.id_axes:
            return values
        axes = [self.id_axes.index(axis) for axis in result_axes]
        ordered = values.transpose(np.argsort(axes).tolist())
        return lax.broadcast_in_dim(ordered, self.ids_shape, sorted(axes))

    def from_entries(self, rows: jax.Array) -> jax.Array:
        """Arranges one row for each id as the equation's result."""
        within = [n for axis, n in enumerate(self.result_shape) if axis not in self.id_axes]
        ordered = rows.reshape((*self.ids_shape, *within))
        return jnp.moveaxis(ordered, range(len(self.id_axes)), self.id_axes)

    def as_entries(self, cotangent: jax.Array) -> jax.Array:
        """Rearranges the result's cotangent, perhaps stacked by scans, to one row for each id."""
        stack = cotangent.shape[: cotangent.ndim - len(self.result_shape)]
        sources = [len(stack) + axis for axis in self.id_axes]
        ordered = jnp.moveaxis(cotangent, sources, range(len(stack), len(stack) + len(sources)))
        return ordered.reshape(stack + self.ids_shape + self.table_shape[1:])


class _Gather(RowRead):
    @property
    def is_simple(self) -> bool:
        has_one_index = tuple(self.params["dimension_numbers"].start_index_map) == (0,)
        is_ordered = self.id_axes == tuple(range(len(self.id_axes)))
        is_whole = self.result_shape == self.ids_shape + self.table_shape[1:]
        return not self.row_axis and has_one_index and is_ordered and is_whole

    def ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        if self.params["mode"] == lax.GatherScatterMode.CLIP:
            return self.clamped_ids(index_operands)
        # In the other modes the derivative drops a read that is out of range on any axis.
        starts, num_rows = self._starts_by_axis(index_operands), self.table_shape[0]
        ids = pad_out_of_range(starts.pop(0), num_rows)
        for start in starts.values():
            ids = jnp.where(start == 0, ids, num_rows)
        return ids

    def clamped_ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        rows = self._starts_by_axis(index_operands)[0]
        return jnp.clip(rows, 0, self.table_shape[0] - 1).astype(jnp.int32)

    def _starts_by_axis(self, index_operands: Sequence[jax.Array]) -> dict[int, jax.Array]:
        starts = jnp.asarray(as_ids(index_operands[0]))
        axes = self.params["dimension_numbers"].start_index_map
        return {
            int(axis) - self.row_axis: self._spread(starts[..., column], self._index_axes)
            for column, axis in enumerate(axes)
        }

    def restore_fill(self, result: jax.Array, ids: jax.Array) -> jax.Array:
        if self.fill is None:
            return result
        return self.where(ids < self.table_shape[0], result, jnp.asarray(self.fill, result.dtype))


class _StackGather(RowRead):
    """`stack[fields, ids]` as rewriting makes it, which reads the stack as one table."""

    is_stacked = True

    def __init__(self, equation: Equation) -> None:
        super().__init__(equation, [0], [])
        self._rows, self.table_shape = self.table_shape[1], flat_shape(self.table_shape)

    def ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        is_listed = pad_out_of_range(index_operands[0][:, 1], self._rows) < self._rows
        return jnp.where(is_listed, self.clamped_ids(index_operands), self.table_shape[0])

    def clamped_ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        fields, rows = jnp.unstack(index_operands[0], axis=1)
        return fields * self._rows + jnp.clip(rows, 0, self._rows - 1)


class _DynamicSlice(RowRead):
    def ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        count = self.ids_shape[-1]
        start = as_ids(jnp.asarray(index_operands[self.row_axis]))
        start = jnp.clip(start, 0, self.table_shape[0] - count).astype(jnp.int32)
        return self._spread(start + jnp.arange(count, dtype=jnp.int32), self._index_axes)


class _Slice(RowRead):
    def ids(self, index_operands: Sequence[jax.Array]) -> jax.Array:
        axis, strides = self.row_axis, self.params["strides"]
        start, limit = self.params["start_indices"][axis], self.params["limit_indices"][axis]
        ids = np.arange(start, limit, strides[axis] if strides else 1, dtype=np.int32)
        return self._spread(jnp.asarray(ids), self._index_axes)


def match_row_read(equation: Equation, row_axis: int) -> RowRead | None:
    """Describes `equation` if it reads whole rows of its first operand, and not most of them.

    The axes before `row_axis` run over copies of the table.
    """
    name = equation.primitive.name
    if name == "gather" and not row_axis and _reads_stack(equation):
        return _StackGather(equation)
    if name == "gather":
        return _match_gather(equation, row_axis)
    if name not in ("slice", "dynamic_slice"):
        return None
    shape, result = equation.invars[0].aval.shape, equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    count = result[row_axis]
    whole_rows = result == (*shape[:row_axis], count, *shape[row_axis + 1 :])
    if not whole_rows or not are_few(count, shape[row_axis]):
        return None
    return (_Slice if name == "slice" else _DynamicSlice)(equation, [row_axis], range(row_axis))


def _reads_stack(gather: Equation) -> bool:
    """Whether rewriting made this gather of a stack, and no transformation has changed it."""
    numbers, shape = gather.params["dimension_numbers"], jaxprs.shape_of(gather.invars[0])
    return (
        tuple(numbers.start_index_map) == tuple(numbers.collapsed_slice_dims) == (0, 1)
        and jaxprs.shape_of(gather.outvars[0])[1:] == shape[2:]
        and len(jaxprs.shape_of(gather.invars[1])) == 2
        and jaxprs.is_in_scope(gather, jaxprs.STACKED_ROWS)
    )


def _match_gather(equation: Equation, row_axis: int) -> RowRead | None:
    shape, rank = equation.invars[0].aval.shape, equation.outvars[0].aval.ndim  # type: ignore[attr-defined]
    numbers, sizes = equation.params["dimension_numbers"], tuple(equation.params["slice_sizes"])
    if (
        sizes[row_axis:] != (1, *shape[row_axis + 1 :])
        or row_axis not in numbers.start_index_map
        or any(axis >= row_axis for axis in numbers.operand_batching_dims)
    ):
        return None
    index_axes = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    # Each copy either has ids of its own, or is read at the same ids as all the others.
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    result_axes = {axis: index_axes[partner] for axis, partner in paired}
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(shape)) if axis not in dropped]
    offsets = zip(kept, numbers.offset_dims, strict=True)
    result_axes |= {axis: offset for axis, offset in offsets if sizes[axis] == shape[axis]}
    if any(axis not in result_axes for axis in range(row_axis)):
        return None
    return _Gather(equation, index_axes, [result_axes[axis] for axis in range(row_axis)])
