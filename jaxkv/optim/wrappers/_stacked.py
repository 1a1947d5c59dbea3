"""Telling an optimizer which parameters are stacks of tables."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from jaxkv import sparse
from jaxkv.core import PyTree, by_name, holds, is_function, is_trainable, picked
from jaxkv.core.tracing import trusted, untrusted
from jaxkv.optim.core import factory
from jaxkv.optim.settings import check_transformation
from jaxkv.optim.state import stacked_state, stacked_types
from jaxkv.optim.step import StackedState, Stacks, ids_of_rows


@factory
def stacked(
    optimizer: optax.GradientTransformation, stacks: PyTree = True
) -> optax.GradientTransformation:
    """Trains each stack `(fields, rows, ...)` as `optimizer` would train its separate tables.

    A `Trainer` finds stacks by itself. In a loop of your own, `init` sees no gradient, so declare
    them here if the optimizer keeps a number for each row: the row-wise rules, `accumulate` and
    `sparse_mode="catch_up"` do. The optimizer, with its masks, sees each stack as one table of
    shape `(fields * rows, ...)`.

    `update` also takes a state that `optimizer` itself made. Where that has one value for each
    field, each of the field's rows gets it.

    Args:
        optimizer: The whole optimizer.
        stacks: Which parameters are stacks: a pytree prefix of booleans, or a function from the
            parameters to one.

    Examples:
        >>> import jax, jaxkv
        >>> optimizer = stacked(jaxkv.rowwise_adagrad(0.1), {"tables": True, "head": False})
        >>> state = optimizer.init({"tables": jnp.ones((3, 100, 8)), "head": jnp.ones((8, 2))})
        >>> [x.shape for x in jax.tree.leaves(state.inner_state.slots)]
        [(8,), (300,)]
    """
    check_transformation("optimizer", optimizer)
    inner = optax.with_extra_args_support(optimizer)

    @trusted
    def init(params: PyTree) -> StackedState:
        own = _picked_stacks(stacks, params)
        tables = own.as_tables(params)
        with untrusted():
            state = inner.init(tables)
        if holds(state, StackedState):
            raise ValueError("Use jaxkv.stacked once, around the whole optimizer.")
        return stacked_types(inner, tables, own).holding(state)

    @trusted
    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if not isinstance(state, StackedState):
            like = sparse.like_params(grads) if params is None else params
            state = stacked_state(inner, like, _picked_stacks(stacks, like), state)
        own = state.stacks
        if field_ids := extra.get("row_ids"):  # A server holds some of the fields.
            extra["row_ids"] = field_ids | {
                name: ids_of_rows(field_ids[name], shape[1])
                for name, shape in own.shapes
                if name in field_ids
            }
        tables = None if params is None else own.as_tables(params)
        grads = own.as_tables(grads)
        with untrusted():
            updates, new = inner.update(grads, state.inner_state, tables, **extra)
        return own.as_stacks(updates), state.holding(new)

    return optax.GradientTransformationExtraArgs(init, update)


def without_declaration(
    optimizer: optax.GradientTransformation,
) -> tuple[optax.GradientTransformation, Callable[[PyTree], Stacks]]:
    """The optimizer inside `stacked`, and what gives the stacks that it declares, if any."""
    if getattr(optimizer, "factory", None) is not stacked:
        return optimizer, lambda params: Stacks()
    settings = optimizer.settings
    return settings["optimizer"], functools.partial(_picked_stacks, settings.get("stacks", True))


def _picked_stacks(choice: PyTree, params: PyTree) -> Stacks:
    choice = choice(params) if is_function(choice) else choice
    flags, named = by_name(picked("stacks", choice, params)), by_name(params)
    names = [name for name, leaf in named.items() if flags[name] and is_trainable(leaf)]
    for name in names:
        if len(shape := jnp.shape(named[name])) < 2:
            raise ValueError(
                f"params{name} has the shape {shape}, so it is no stack (fields, rows, ...). Pick "
                "only the stacks, as in stacks={'tables': True, 'head': False}."
            )
    return Stacks.among(params, names)
