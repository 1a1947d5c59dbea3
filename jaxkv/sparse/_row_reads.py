"""Recognising the operations that read whole rows of their first operand."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.sparse._ids import as_ids, pad_out_of_range
from jaxkv.sparse._jaxpr import Equation


class RowRead(abc.ABC):
    """An equation whose result is made of whole rows of a table."""

    def __init__(self, equation: Equation, id_axes: Sequence[int]) -> None:
        table, result = equation.invars[0].aval, equation.outvars[0].aval
        self.params = equation.params
        self.table_shape: tuple[int, ...] = table.shape  # type: ignore[attr-defined]
        self.result_shape: tuple[int, ...] = result.shape  # type: ignore[attr-defined]
        # The axes of the result that run over the rows read. The others run within a row.
        self.id_axes = tuple(map(int, id_axes))
        self.ids_shape = tuple(self.result_shape[axis] for axis in self.id_axes)

    @abc.abstractmethod
    def ids(self, index_operands: Sequence[Any]) -> jax.Array:
        """The rows that JAX's own derivative would add to, as ids in the internal form."""

    def clamped_ids(self, index_operands: Sequence[Any]) -> jax.Array:
        """The rows that are read, before any are replaced by a fill value."""
        return self.ids(index_operands)

    def restore_fill(self, result: jax.Array, ids: jax.Array) -> jax.Array:
        """Fills in the out-of-range rows of a result that the equation itself did not make."""
        return result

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
    def __init__(self, equation: Equation) -> None:
        offsets = equation.params["dimension_numbers"].offset_dims
        rank = equation.outvars[0].aval.ndim  # type: ignore[attr-defined]
        super().__init__(equation, [axis for axis in range(rank) if axis not in offsets])

    def ids(self, index_operands: Sequence[Any]) -> jax.Array:
        if self.params["mode"] == lax.GatherScatterMode.CLIP:
            return self.clamped_ids(index_operands)
        # In the other modes the derivative drops a read that is out of range on any axis.
        starts, num_rows = self._starts_by_axis(index_operands), self.table_shape[0]
        ids = pad_out_of_range(starts.pop(0), num_rows)
        for start in starts.values():
            ids = jnp.where(start == 0, ids, num_rows)
        return ids

    def clamped_ids(self, index_operands: Sequence[Any]) -> jax.Array:
        rows = self._starts_by_axis(index_operands)[0]
        return jnp.clip(rows, 0, self.table_shape[0] - 1).astype(jnp.int32)

    def _starts_by_axis(self, index_operands: Sequence[Any]) -> dict[int, jax.Array]:
        starts = jnp.asarray(as_ids(index_operands[0]))
        axes = self.params["dimension_numbers"].start_index_map
        return {int(axis): starts[..., column] for column, axis in enumerate(axes)}

    def restore_fill(self, result: jax.Array, ids: jax.Array) -> jax.Array:
        if self.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return result
        in_range = lax.broadcast_in_dim(ids < self.table_shape[0], result.shape, self.id_axes)
        return jnp.where(in_range, result, jnp.asarray(self.params["fill_value"], result.dtype))


class _DynamicSlice(RowRead):
    def ids(self, index_operands: Sequence[Any]) -> jax.Array:
        (count,) = self.ids_shape
        start = jnp.clip(as_ids(jnp.asarray(index_operands[0])), 0, self.table_shape[0] - count)
        return start.astype(jnp.int32) + jnp.arange(count, dtype=jnp.int32)


class _Slice(RowRead):
    def ids(self, index_operands: Sequence[Any]) -> jax.Array:
        stride = (self.params["strides"] or (1,))[0]
        start, limit = self.params["start_indices"][0], self.params["limit_indices"][0]
        return jnp.asarray(np.arange(start, limit, stride, dtype=np.int32))


def match_row_read(equation: Equation) -> RowRead | None:
    """Describes `equation` if it reads whole rows of its first operand, and not most of them."""
    name = equation.primitive.name
    if name not in ("gather", "slice", "dynamic_slice"):
        return None
    shape = equation.invars[0].aval.shape  # type: ignore[attr-defined]
    if name == "gather":
        numbers = equation.params["dimension_numbers"]
        whole_rows = tuple(equation.params["slice_sizes"]) == (1, *shape[1:])
        by_row = 0 in numbers.start_index_map and not numbers.operand_batching_dims
        return _Gather(equation) if whole_rows and by_row else None
    count, *row_shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    # `w[:k]` and `w[k:]` split a dense matrix; they are not lookups.
    if tuple(row_shape) != shape[1:] or (count > 1 and 2 * count >= shape[0]):
        return None
    return (_Slice if name == "slice" else _DynamicSlice)(equation, id_axes=[0])
