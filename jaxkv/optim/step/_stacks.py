"""The boundary between stacks of tables and an optimizer, which sees each stack as one table."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxkv import sparse
from jaxkv.core import PyTree, Shape, by_name, flatten, map_with_name


@dataclasses.dataclass(frozen=True)
class Stacks:
    """Which parameters are stacks `(fields, rows, ...)`, and so tables of `fields * rows` rows.

    Attributes:
        shapes: The name and the shape of each stack, in the order of the names.
    """

    shapes: tuple[tuple[str, Shape], ...] = ()

    @classmethod
    def among(cls, params: PyTree, names: Collection[str]) -> Self:
        named = by_name(params)
        return cls(tuple((name, tuple(jnp.shape(named[name]))) for name in sorted(names)))

    def __bool__(self) -> bool:
        return bool(self.shapes)

    def __or__(self, other: Self) -> Self:
        return type(self)(tuple(sorted({*self.shapes, *other.shapes})))

    def __sub__(self, other: Self) -> Self:
        return type(self)(tuple(own for own in self.shapes if own not in other.shapes))

    @property
    def by_name(self) -> dict[str, Shape]:
        return dict(self.shapes)

    def shape_of(self, name: str) -> Shape | None:
        """None for any other parameter. Flax NNX has `.value` after a name in only some trees."""
        own = name.removesuffix(".value")
        return next((x for known, x in self.shapes if known.removesuffix(".value") == own), None)

    def as_tables(self, tree: PyTree) -> PyTree:
        """Parameters, their types or their gradients, with each stack as one table."""
        return self._mapped(tree, as_table)

    def as_stacks(self, tree: PyTree) -> PyTree:
        """The inverse of `as_tables`. It also takes updates, and views of the tables."""
        return self._mapped(tree, as_stack)

    def _mapped(self, tree: PyTree, change: Callable[[Any, Shape], Any]) -> PyTree:
        def changed(name: str, leaf: Any) -> Any:
            shape = self.shape_of(name)
            return leaf if shape is None or leaf is None else change(leaf, shape)

        return map_with_name(changed, tree, is_leaf=sparse.is_gradient_leaf) if self else tree


NO_STACKS = Stacks()


def stacks_in(grads: PyTree) -> Stacks:
    """The parameters whose gradients list single rows of stacks."""
    named = by_name(grads, sparse.is_row_sparse)
    return Stacks(tuple((x, named[x].shape) for x in sorted(named) if sparse.is_stacked(named[x])))


def as_table(value: Any, shape: Shape) -> Any:
    """A stack of `shape`, its type or its gradient, as that of one table."""
    if tuple(value.shape) != shape:
        raise ValueError(
            f"Expected stacked tables of shape {shape}, but got {value.shape}. Pass the tree that "
            "`init` was called on."
        )
    if sparse.is_row_sparse(value):
        return sparse.single_rows(value)
    return _reshaped(value, sparse.flat_shape(shape))


def as_stack(value: Any, shape: Shape) -> Any:
    """The inverse of `as_table`."""
    if sparse.is_row_sparse(value):
        return sparse.as_stacked(value, shape)
    if isinstance(value, sparse.TableView):
        return sparse.StackView(value, shape)
    return _reshaped(value, shape)


def _reshaped(value: Any, shape: Shape) -> Any:
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, value.dtype)
    if isinstance(value, sparse.FinalArray):
        return value.with_values(value.values.reshape(shape))
    return value.reshape(shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackedState:
    """The state of `stacked`. A checkpoint names its arrays as those of `inner_state`.

    Attributes:
        inner_state: The state of the optimizer, for which each stack is one table.
        stacks: The parameters that are stacks.
        owners: For each array of `inner_state`, the stack by whose rows it goes, or None.
    """

    inner_state: PyTree
    stacks: Stacks = dataclasses.field(metadata={"static": True})
    owners: tuple[str | None, ...] = dataclasses.field(metadata={"static": True})

    def holding(self, inner_state: PyTree) -> Self:
        return dataclasses.replace(self, inner_state=inner_state)

    def row_axes(self) -> list[Shape | None]:
        """For each array of `inner_state`, `(fields, rows)` if it goes by the rows of a stack."""
        shapes = self.stacks.by_name
        return [None if owner is None else shapes[owner][:2] for owner in self.owners]

    def by_fields(self) -> PyTree:
        """`inner_state`, with both axes of a stack's rows in each array that goes by them."""
        return self._mapped(lambda x, rows: _reshaped(x, (*rows, *x.shape[1:])), self.inner_state)

    def from_fields(self, state: PyTree) -> Self:
        """The inverse of `by_fields`, for other contents."""
        return self.holding(self._mapped(lambda x, _: as_table(x, tuple(x.shape)), state))

    def _mapped(self, change: Callable[[Any, Shape], Any], state: PyTree) -> PyTree:
        leaves, structure = flatten(state)
        pairs = zip(leaves, self.row_axes(), strict=True)
        return structure.unflatten(x if rows is None else change(x, rows) for x, rows in pairs)


def declared_stacks(state: PyTree) -> Stacks:
    """The parameters that an optimizer's state takes for stacks."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, StackedState))
    own = (node.stacks for node in nodes if isinstance(node, StackedState))
    return functools.reduce(operator.or_, own, NO_STACKS)
