"""Making an optimizer's state for stacks of tables, and migrating one that goes by fields."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.core import PyTree, Shape, flatten, holds, is_trainable, types_of
from jaxkv.optim.step import Pending, StackedState, Stacks
from jaxkv.sparse import flat_shape

from ._spec import StateSpec


def stacked_types(
    optimizer: optax.GradientTransformation, tables: PyTree, stacks: Stacks
) -> StackedState:
    """The types of the state, for parameters in which the stacks are `tables`."""
    rows = {name: flat_shape(shape)[0] for name, shape in stacks.shapes}
    spec = StateSpec(optimizer, _array_types(tables), rows)
    owners = tuple(
        owner if owner in rows and like.shape[0] == rows[owner] else None
        for owner, like in zip(spec.owners, jax.tree.leaves(spec.state_types), strict=True)
    )
    return StackedState(spec.state_types, stacks, owners)


def _array_types(params: PyTree) -> PyTree:
    """The types of a model's arrays, with None for its other leaves, such as functions."""
    arrays = jax.tree.map(lambda x: x if is_trainable(x) or hasattr(x, "dtype") else None, params)
    return types_of(arrays)


def check_same_state(old: PyTree, new: StackedState) -> None:
    """Refuses a state that was made for the stacks' own shapes, if it cannot become `new`."""
    if holds(old, StackedState):
        raise ValueError(
            "jaxkv.stacked must be around the whole optimizer, and not around a part of it. A "
            "Trainer does not need it."
        )
    shapes = ([jnp.shape(x) for x in jax.tree.leaves(tree)] for tree in (old, new.by_fields()))
    if flatten(old)[1] != flatten(new.inner_state)[1] or not all(
        own == needed or (rows and goes_by_field(own, needed))
        for own, needed, rows in zip(*shapes, new.row_axes(), strict=True)
    ):
        raise ValueError(
            f"The optimizer sees each of the stacks {new.stacks.by_name} as one table, of shape "
            "(fields * rows, ...). But the state that it made for the stacks' own shapes is of "
            "another kind. Choose labels and masks by name, and not by rank or shape. If the "
            "optimizer itself goes by an array's axes, pass sparse=False for those leaves."
        )


def stacked_state(
    optimizer: optax.GradientTransformation, params: PyTree, stacks: Stacks, state: PyTree
) -> StackedState:
    """Migrates a state that `optimizer` made for `params` without knowing of their stacks.

    Such a state has one value for each field where a table has one for each row: a row-wise rule's
    accumulator, a count of pending gradients, or the number of the last step. Each row gets its
    field's. `params` may be abstract.
    """
    like = stacked_types(optimizer, stacks.as_tables(_array_types(params)), stacks)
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

    is_pending = lambda node: isinstance(node, Pending)  # noqa: E731
    return like.from_fields(jax.tree.map(migrated, state, like.by_fields(), is_leaf=is_pending))


def goes_by_field(shape: Shape, by_row: Shape) -> bool:
    """Whether an array of a stack's state lacks only the axis of the rows."""
    return len(by_row) == len(shape) + 1 > 1 and tuple(shape[1:]) == tuple(by_row[2:])


def for_each_row(by_field: Any, rows: int) -> Any:
    """Gives each row its field's value. For a NumPy array, this takes no memory."""
    shape = len(by_field), rows, *by_field.shape[1:]
    return by_field.__array_namespace__().broadcast_to(by_field[:, None], shape)
