"""The boundary between stacks of tables and an optimizer, which sees each stack as one table."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jaxkv import sparse
from jaxkv.core import PyTree, Shape, by_name, flatten, holds, is_trainable, map_with_name, types_of
from jaxkv.optim.step import Pending

from ._spec import StateSpec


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

    def as_tables(self, tree: PyTree) -> PyTree:
        """Parameters, their types or their gradients, with each stack as one table."""
        return self._mapped(tree, as_table)

    def as_stacks(self, tree: PyTree) -> PyTree:
        """The inverse of `as_tables`. It also takes updates, and views of the tables."""
        return self._mapped(tree, as_stack)

    def _mapped(self, tree: PyTree, change: Any) -> PyTree:
        shapes = self.by_name

        def changed(name: str, leaf: Any) -> Any:
            return change(leaf, shapes[name]) if name in shapes and leaf is not None else leaf

        return map_with_name(changed, tree, is_leaf=sparse.is_gradient_leaf) if shapes else tree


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
        inner_state: The optimizer's state. An array with an entry for each row of a stack has the
            stack's first two axes, so that it can be split or grown by fields as the stack is.
        stacks: The parameters that are stacks.
        owners: For each array of `inner_state`, the stack by whose rows it goes, or None.
    """

    inner_state: Any
    stacks: Stacks = dataclasses.field(metadata={"static": True})
    owners: tuple[str | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, optimizer: optax.GradientTransformation, tables: PyTree, stacks: Stacks) -> Self:
        """The types of the state, for parameters in which the stacks are `tables`."""
        rows = {name: sparse.flat_shape(shape)[0] for name, shape in stacks.shapes}
        spec = StateSpec(optimizer, _array_types(tables), rows)
        owners = tuple(
            owner if owner in rows and like.shape[0] == rows[owner] else None
            for owner, like in zip(spec.owners, jax.tree.leaves(spec.state_types), strict=True)
        )
        return cls(None, stacks, owners).holding(spec.state_types)

    @property
    def is_by_row(self) -> list[bool]:
        """For each array of `inner_state`, whether it goes by the rows of a stack."""
        return [owner is not None for owner in self.owners]

    def without_arrays(self) -> Self:
        return dataclasses.replace(self, inner_state=None)

    def flat(self) -> Any:
        """The state as the optimizer has it."""
        return self.mapped(lambda x, _: _reshaped(x, sparse.flat_shape(x.shape)), self.inner_state)

    def holding(self, flat: Any) -> Self:
        """The inverse of `flat`, for other contents."""
        inner = self.mapped(lambda x, rows: _reshaped(x, (*rows, *x.shape[1:])), flat)
        return dataclasses.replace(self, inner_state=inner)

    def mapped(self, change: Any, state: Any, is_leaf: Any = None) -> Any:
        """`state` with `change(array, (fields, rows))` for each array that goes by a stack."""
        (leaves, structure), shapes = flatten(state, is_leaf), self.stacks.by_name
        return structure.unflatten(
            leaf if owner is None else change(leaf, shapes[owner][:2])
            for leaf, owner in zip(leaves, self.owners, strict=True)
        )


def _array_types(params: PyTree) -> PyTree:
    """A model may have other leaves too, such as functions."""
    arrays = jax.tree.map(lambda x: x if is_trainable(x) or hasattr(x, "dtype") else None, params)
    return types_of(arrays)


def check_same_state(old: PyTree, new: StackedState) -> None:
    """Refuses a state that was made for the stacks' own shapes, if it cannot become `new`."""
    if holds(old, StackedState):
        raise ValueError(
            "jaxkv.stacked must be around the whole optimizer, and not around a part of it. A "
            "Trainer does not need it."
        )
    shapes = ([jnp.shape(x) for x in jax.tree.leaves(tree)] for tree in (old, new))
    if jax.tree.structure(old) != jax.tree.structure(new.inner_state) or not all(
        own == needed or (is_by_row and goes_by_field(own, needed))
        for own, needed, is_by_row in zip(*shapes, new.is_by_row, strict=True)
    ):
        raise ValueError(
            f"The optimizer sees each of the stacks {new.stacks.by_name} as one table, of shape "
            "(fields * rows, ...). But the state that it made for the stacks' own shapes is of "
            "another kind. Choose labels and masks by name, and not by rank or shape."
        )


def stacked_state(
    optimizer: optax.GradientTransformation, params: PyTree, stacks: Stacks, state: Any
) -> StackedState:
    """Migrates a state that `optimizer` made for `params` without knowing of their stacks.

    Such a state has one value for each field where a table has one for each row: a row-wise rule's
    accumulator, a count of pending gradients, or the number of the last step. Each row gets its
    field's. `params` may be abstract.
    """
    like = StackedState.of(optimizer, stacks.as_tables(_array_types(params)), stacks)
    check_same_state(state, like)

    def by_row(old: Any, new: jax.ShapeDtypeStruct) -> Any:
        return for_each_row(old, new.shape[1]) if goes_by_field(jnp.shape(old), new.shape) else old

    def migrated(old: Any, new: Any) -> Any:
        own = jax.tree.map(by_row, old, new)
        if not isinstance(old, Pending) or old.touched.shape == new.touched.shape:
            return own
        rows = new.touched.shape[1]
        touched = own.touched * rows + jnp.arange(rows, dtype=jnp.int32)[None]
        return own._replace(touched=touched, num_touched=old.num_touched * rows)

    inner = jax.tree.map(
        migrated, state, like.inner_state, is_leaf=lambda x: isinstance(x, Pending)
    )
    return dataclasses.replace(like, inner_state=inner)


def goes_by_field(shape: Shape, by_row: Shape) -> bool:
    """Whether an array of a stack's state lacks only the axis of the rows."""
    return len(by_row) == len(shape) + 1 > 1 and tuple(shape[1:]) == tuple(by_row[2:])


def for_each_row(by_field: Any, rows: int) -> Any:
    """Gives each row its field's value. For a NumPy array, this takes no memory."""
    shape = len(by_field), rows, *by_field.shape[1:]
    return by_field.__array_namespace__().broadcast_to(by_field[:, None], shape)
