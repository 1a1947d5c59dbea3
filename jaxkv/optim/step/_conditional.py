"""Stepping an optimizer only if a condition holds, without copying its tables."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import PyTree, is_trainable, map_nodes
from jaxkv.core.tracing import is_traced, trusted, untrusted
from jaxkv.sparse import FinalArray, varying_like

from ._rounds import PendingRows


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _InState:
    """Stands in an update for the leaf of the new state that has this number."""

    index: int


def update_if(
    condition: jax.Array | bool, update: Callable[[PyTree], tuple[PyTree, PyTree]], state: PyTree
) -> tuple[PyTree, PyTree]:
    """`update(state)` if `condition` holds; otherwise updates that change nothing, and `state`.

    This is a `cond`, since XLA would copy every table of the state to serve a `where`.
    """

    def keeping_types(state: PyTree) -> tuple[PyTree, PyTree]:
        updates, new_state = update(state)
        new_state = jax.tree.map(_typed_like, new_state, state)
        return _without_state(updates, new_state), new_state

    # Both branches call it, and share one trace. Outside `jit`, it would be compiled at every call.
    stepped = jax.jit(keeping_types) if is_traced(condition) else keeping_types

    def vary(tree: PyTree, like: PyTree) -> PyTree:
        return jax.tree.map(lambda x, other: varying_like(x, other, condition), tree, like)

    @trusted
    def step(state: PyTree) -> tuple[PyTree, PyTree]:
        with untrusted():
            updates, new_state = stepped(state)
        return vary(updates, updates), vary(new_state, state)

    @trusted
    def rest(state: PyTree) -> tuple[PyTree, PyTree]:
        updates, new_state = stepped(state)  # Only their types are used, so XLA drops the work.
        return vary(_zeros_like(updates), updates), vary(state, new_state)

    if is_traced(condition):
        with untrusted():
            updates, state = lax.cond(condition, step, rest, state)
    else:
        updates, state = (step if condition else rest)(state)
    return _with_state(updates, state), state


def _zeros_like(updates: PyTree) -> PyTree:
    """Zeros that may stand in for final updates, since the state is left as it was too."""

    def zeros(leaf: jax.Array | FinalArray) -> jax.Array | FinalArray:
        if isinstance(leaf, FinalArray):
            return leaf.with_values(jnp.zeros_like(leaf.values))
        return jnp.zeros_like(leaf)

    return jax.tree.map(zeros, updates, is_leaf=lambda node: isinstance(node, FinalArray))


@trusted
def _typed_like(new: Any, old: Any) -> Any:
    """Undoes the widening of a stock optimizer's narrow state by a float32 gradient."""
    is_widened = is_trainable(old) and jnp.result_type(new) != jnp.result_type(old)
    return jnp.asarray(new, jnp.result_type(old)) if is_widened else new


def _without_state(updates: PyTree, state: PyTree) -> PyTree:
    """Takes out the tables that accumulated updates share with the state.

    A `cond` that returned one array twice would copy it.
    """
    shared = {id(x): _InState(i) for i, x in enumerate(jax.tree.leaves(state)) if jnp.ndim(x)}
    detach = functools.partial(jax.tree.map, lambda x: shared.get(id(x), x))
    return map_nodes(PendingRows, detach, updates)


def _with_state(updates: PyTree, state: PyTree) -> PyTree:
    leaves = jax.tree.leaves(state)
    return map_nodes(_InState, lambda shared: leaves[shared.index], updates)
