"""Row-wise work on a sharded table, which is done on the rows in the order that they are stored.

Only a result that is needed as an array is put in the order of the ids.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxkv import sparse
from jaxkv.core import LARGE_TABLE, Shape, is_float, rowwise
from jaxkv.core.tracing import Equation

from ._converted import ConvertedView
from ._gathering import Consumer, DerivedView


class RowOrder(NamedTuple):
    """An order of rows, as in `Unordered`. It holds no array, so it can be used in any trace.

    Attributes:
        key: Equal for orders that are the same.
        table: The shape of the table that is stored in it.
        num_rows: The number of rows, without the padding.
        ids: Gives the id of each stored row. That of padding is `num_rows` or more.
        ordered: Takes an array and its axis of stored rows, and gives the rows by id.
    """

    key: Hashable
    table: Shape
    num_rows: int
    ids: Callable[[], jax.Array]
    ordered: Callable[[jax.Array, int], jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class StoredOrderView(DerivedView):
    """An array that is made from a sharded table row by row, and lies as that table does.

    Attributes:
        stored: The array with its rows in `order`. It is dead code unless it is used.
        stored_axis: The axis of `stored` that runs over the rows.
    """

    stored: jax.Array
    stored_axis: int
    order: RowOrder

    @property
    def axis(self) -> int:
        return self.stored_axis

    @property
    def count(self) -> int:
        return self.order.num_rows

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        shape = rowwise.with_size(self.stored.shape, self.axis, self.count)
        return jax.ShapeDtypeStruct(shape, self.stored.dtype)

    @property
    def table_size(self) -> int:
        """The size of the sharded table that it comes from."""
        return math.prod(self.order.table)

    def whole(self) -> jax.Array:
        return self.order.ordered(self.stored, self.axis)

    def whole_for(self, consumer: Consumer) -> jax.Array:
        return consumer.gathered(self.whole(), self.order.table)

    def places(self, ids: jax.Array) -> jax.Array:
        """Where `stored` has the rows of a vector of ids in range."""
        places = self.order.ordered(jnp.arange(self.stored.shape[self.axis], dtype=jnp.int32), 0)
        return self.everywhere(places[ids])

    def rows(self, ids: jax.Array) -> jax.Array:
        return jnp.take(self.stored, self.places(ids), self.axis, mode="clip")

    def aligned(self, operand: Any, axis: int | None, consumer: Consumer) -> Any:
        """Another operand with its `axis` in this view's order. With None, all rows share it."""
        is_stored = isinstance(operand, StoredOrderView)
        if is_stored and (operand.order.key, operand.axis) == (self.order.key, axis):
            return operand.stored
        if is_stored and operand.table_size < self.table_size:  # Such as a bias for each row.
            whole = consumer.gathered(operand.whole(), self.order.table)
        else:
            whole = consumer.array(operand)
        return whole if axis is None else jnp.take(whole, self.order.ids(), axis, mode="clip")

    def everywhere(self, array: Any) -> Any:
        """Copies indices to all devices. If they stayed split, XLA could move the rows to them."""
        if self.mesh is None:
            return array
        return lax.with_sharding_constraint(array, NamedSharding(self.mesh, PartitionSpec()))

    def split(self, array: jax.Array, axis: int) -> jax.Array:
        """Splits an array over all devices along an axis, as the stored rows are."""
        if self.mesh is None:
            return array
        spec = PartitionSpec(*[None] * axis, self.mesh.axis_names)
        return lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))

    @property
    def mesh(self) -> AbstractMesh | None:
        """The devices of the stored rows, if there are several and XLA lays arrays out on them."""
        mesh = sparse.mesh_of(self.stored)
        return mesh if mesh.size > 1 and mesh.are_all_axes_auto else None


def in_stored_order(value: Any) -> Any:
    """A view of a large table as a `StoredOrderView`, if its rows can be had so. Else the value."""
    if not isinstance(value, ConvertedView):
        return value
    table: Any = value.source
    shape = sparse.type_of(table).shape
    if math.prod(shape) < LARGE_TABLE or (found := value.unordered()) is None:
        return value
    order = RowOrder(
        table if found.order is None else found.order,  # Such a view lines up only with itself.
        shape,
        value.count,
        lambda: table.unordered().ids,
        lambda array, axis: table.unordered().ordered(array, axis),
    )
    return StoredOrderView(found.rows, value.axis, order)


def row_by_row(
    equation: Equation, operands: Sequence[Any], lead: int, consumer: Consumer
) -> list[StoredOrderView] | None:
    """The results of an equation, if it treats each row of the operand `lead` by itself."""
    like: StoredOrderView = operands[lead]
    if (axis := rowwise.result_axis(equation, lead, like.axis)) is None:
        return None
    axes = rowwise.operand_axes(equation, axis)
    assert axes
    aligned = [like.aligned(x, own, consumer) for x, own in zip(operands, axes, strict=True)]
    results = _on_stored(equation, aligned, axes, axis, like)
    # If a later use wanted these split another way, XLA could move the whole table for it.
    return [StoredOrderView(like.split(result, axis), axis, like.order) for result in results]


def _on_stored(
    equation: Equation, operands: list[Any], axes: rowwise.Axes, axis: int, like: StoredOrderView
) -> Sequence[jax.Array]:
    """Applies an equation to rows in the order of `like`. Their padding has no derivative."""
    count = like.stored.shape[like.axis]

    def plain(operands: list[Any]) -> list[jax.Array]:
        return rowwise.bind_rows(equation, operands, {axis: count})

    def derivative(values: Any, tangents: Any) -> Any:
        # Padding may have become NaN, which would spread even if multiplied by zero.
        def safe(arrays: list[Any], axes: rowwise.Axes) -> list[Any]:
            return [
                padded_with(1, x, own, values[1]) if own is not None and is_float(x) else x
                for x, own in zip(arrays, axes, strict=True)
            ]

        def masked(operands: list[Any]) -> list[jax.Array]:
            return safe(plain(safe(operands, axes)), [axis] * len(equation.outvars))

        return plain(values[0]), jax.jvp(masked, values[:1], tangents[:1])[1]

    if count == like.count:
        return plain(operands)
    both = jax.custom_jvp(lambda operands, _: plain(operands))
    both.defjvp(derivative)
    return both(operands, like.order.ids() < like.count)


def padded_with(filler: ArrayLike, array: jax.Array, axis: int, is_row: jax.Array) -> jax.Array:
    """Fills in the places along an axis that hold no row."""
    flags = lax.broadcast_in_dim(is_row, array.shape, [axis])
    return lax.select(flags, array, lax.full_like(array, np.asarray(filler, array.dtype)))
