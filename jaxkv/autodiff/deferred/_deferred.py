"""Work on each row of a view, which is put off until it is known which rows are wanted.

The rows of a sharded table are worked on where they are stored, in whatever order that is. Only a
result that is needed as an array is put in the order of the ids.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkv import sparse
from jaxkv.core import LARGE_TABLE, is_float, is_table_like, rowwise, warn
from jaxkv.core.tracing import Equation, if_computed, jaxprs
from jaxkv.sparse import Request, TableView

from ._waves import Task

_MOST_STEPS = 64  # A recipe is traced anew for each use, and by recursion.


class Cause(NamedTuple):
    """What needs an array in order.

    Attributes:
        path: The equation, after the calls that it is in. Empty for the function's result.
        reported: The shapes of the tables that this function has been warned of.
    """

    path: tuple[Equation, ...]
    reported: set[tuple[int, ...]]

    def within(self, equation: Equation) -> "Cause":
        return self._replace(path=(*self.path, equation))

    def noted(self, array: jax.Array, table: tuple[int, ...]) -> jax.Array:
        """The array, with a warning if it is about as large as the sharded `table` or larger."""
        if not is_table_like(table) or 4 * array.size <= 3 * math.prod(table):
            return array
        return if_computed(array, functools.partial(self._warn, array.shape, table))

    def whole(self, leaf: Any) -> Any:
        """The array itself, or the whole of a view."""
        is_remote = isinstance(leaf, TableView) and leaf.is_remote
        return self.noted(leaf.whole(), leaf.type.shape) if is_remote else sparse.as_array(leaf)

    def _warn(self, shape: tuple[int, ...], table: tuple[int, ...]) -> None:
        if table in self.reported:
            return
        self.reported.add(table)
        what = f"the sharded table of shape {table}"
        what = what if shape == table else f"an array as large as {what}, and made from it,"
        user = jaxprs.describe(self.path) if self.path else "the function's result"
        warn(
            f"Each call will put {what} together, because {user} needs all its rows in order. "
            "Look rows up, or make each row smaller first, as by scoring fewer queries at a time. "
            "`trainer.params(state)` gives whole tables, and `shard` can leave a table unsplit."
        )


class Order(NamedTuple):
    """An order of rows, as in `Unordered`. It holds no array, and so serves in any trace.

    Attributes:
        key: Equal for orders that are the same.
        table: The shape of the table that is stored in it.
    """

    key: Hashable
    table: tuple[int, ...]
    ids: Callable[[], jax.Array]
    ordered: Callable[[jax.Array, int], jax.Array]


class Recipe(NamedTuple):
    """How to make an array's rows for a vector of ids in range, or all of it, in so many steps."""

    rows: Callable[[jax.Array], Task[jax.Array]]
    whole: Callable[[Cause], jax.Array]
    steps: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """An array with an `axis` that runs over `count` rows. It has a `recipe`, an `order` or both.

    Attributes:
        stored: The array with its rows in that order. It is dead code unless it is used.
    """

    axis: int
    count: int
    recipe: Recipe | None = None
    order: Order | None = None
    stored: Any = None

    @property
    def weight(self) -> int:
        """The size of the sharded table that it comes from, if any."""
        return math.prod(self.order.table) if self.order else 0

    def whole(self, cause: Cause) -> jax.Array:
        if self.order is None:
            assert self.recipe
            return self.recipe.whole(cause)
        return cause.noted(self.order.ordered(self.stored, self.axis), self.order.table)

    def find(self, ids: jax.Array) -> Task[tuple[jax.Array, jax.Array]]:
        """An array that has the rows of a vector of ids in range, and their places in it."""
        if self.recipe:
            return (yield from self.recipe.rows(ids)), jnp.arange(len(ids), dtype=jnp.int32)
        assert self.order
        places = self.order.ordered(jnp.arange(self.stored.shape[self.axis], dtype=jnp.int32), 0)
        return self.stored, self.everywhere(places[ids])

    def rows(self, ids: jax.Array) -> Task[jax.Array]:
        array, places = yield from self.find(ids)
        return array if self.recipe else jnp.take(array, places, self.axis, mode="clip")

    def aligned(self, operand: Any, axis: int | None, cause: Cause) -> Any:
        """Another operand in this one's order along `axis`. With None, all rows share it."""
        assert self.order
        if not isinstance(operand, Deferred):
            whole = operand
        elif operand.order and (operand.order.key, operand.axis) == (self.order.key, axis):
            return operand.stored
        elif operand.order and operand.weight < self.weight:  # Such as a bias for each row.
            ordered = operand.order.ordered(operand.stored, operand.axis)
            whole = cause.noted(ordered, self.order.table)
        else:
            whole = operand.whole(cause)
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


def of_view(view: TableView, finish: Callable[[jax.Array], jax.Array], axis: int) -> Deferred:
    """A view after `finish`, which treats rows alike and leaves them along `axis`."""

    def rows(ids: jax.Array) -> Task[jax.Array]:
        [fetched] = (yield [Request(view, ids)]) if view.is_remote else [view.rows(ids)]
        return finish(fetched)

    def again() -> Any:
        return view.unordered()

    shape = view.type.shape
    deferred = Deferred(axis, shape[0], Recipe(rows, lambda cause: finish(cause.whole(view))))
    if math.prod(shape) < LARGE_TABLE or (unordered := view.unordered()) is None:
        return deferred
    key = id(view) if unordered.order is None else unordered.order
    order = Order(key, shape, lambda: again().ids, lambda *args: again().ordered(*args))
    return dataclasses.replace(deferred, order=order, stored=finish(unordered.rows))


def wholes(values: Sequence[Any], cause: Cause) -> list[Any]:
    return [value.whole(cause) if isinstance(value, Deferred) else value for value in values]


def row_by_row(
    equation: Equation, operands: Sequence[Any], lead: int, cause: Cause
) -> list[Deferred] | None:
    """The results of an equation, if it treats each row of the operand `lead` by itself."""
    first: Deferred = operands[lead]
    if (axis := rowwise.result_axis(equation, lead, first.axis)) is None:
        return None
    axes = rowwise.operand_axes(equation, axis)
    assert axes
    stored: Sequence[Any] = [None] * len(equation.outvars)
    if first.order:
        aligned = [first.aligned(x, own, cause) for x, own in zip(operands, axes, strict=True)]
        stored = _on_stored(equation, aligned, axes, axis, first)
        # If a later use wanted these split another way, XLA could move the whole table for it.
        stored = [first.split(result, axis) for result in stored]
    recipes = _recipes(equation, operands, axes, axis, cause)
    if not first.order and not all(recipes):
        return None
    pairs = zip(recipes, stored, strict=True)
    return [Deferred(axis, first.count, recipe, first.order, own) for recipe, own in pairs]


def _on_stored(
    equation: Equation, operands: list[Any], axes: rowwise.Axes, axis: int, like: Deferred
) -> Sequence[jax.Array]:
    """Applies an equation to rows in the order of `like`. Their padding has no derivative."""
    assert like.order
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
    return both(operands, like.order.ids() < like.count)  # type: ignore[no-any-return]


def padded_with(filler: Any, array: jax.Array, axis: int, is_row: jax.Array) -> jax.Array:
    """Fills in the places along an axis that hold no row."""
    flags = lax.broadcast_in_dim(is_row, array.shape, [axis])
    return lax.select(flags, array, lax.full_like(array, np.asarray(filler, array.dtype)))


def _recipes(
    equation: Equation, operands: Sequence[Any], axes: rowwise.Axes, axis: int, cause: Cause
) -> Sequence[Recipe | None]:
    # A sum that is made again for a few rows may round differently. A score that is looked up
    # would then not equal itself among all the scores, and its rank would be off by one.
    parents = [x for x in operands if isinstance(x, Deferred)]
    steps = 1 + sum(x.recipe.steps if x.recipe else _MOST_STEPS for x in parents)
    if steps > _MOST_STEPS or equation.primitive.name in rowwise.ACCUMULATING:
        return [None] * len(equation.outvars)
    operands = [
        x.whole(cause) if isinstance(x, Deferred) and x.axis != own else x
        for x, own in zip(operands, axes, strict=True)
    ]

    def rows(index: int, ids: jax.Array) -> Task[jax.Array]:
        parts = []
        for operand, own in zip(operands, axes, strict=True):
            if isinstance(operand, Deferred):
                parts.append((yield from operand.rows(ids)))
            else:
                parts.append(operand if own is None else jnp.take(operand, ids, own, mode="clip"))
        return rowwise.bind_rows(equation, parts, {axis: len(ids)})[index]  # type: ignore[no-any-return]

    def whole(index: int, cause: Cause) -> jax.Array:
        return jaxprs.bind(equation, wholes(operands, cause))[index]  # type: ignore[no-any-return]

    return [
        Recipe(functools.partial(rows, index), functools.partial(whole, index), steps)
        for index in range(len(equation.outvars))
    ]
