"""Starting some rows of a table afresh."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.common import map_with_name, types_of
from jaxkv.optim.catch_up import Backlog
from jaxkv.optim.step import Pending
from jaxkv.sparse import put_rows, take_rows

from ._moved_rows import with_last_steps
from ._spec import Role, StateSpec


def reset_rows(
    optimizer: Any, params: Any, state: Any, name: str, ids: jax.Array, rows: jax.Array
) -> tuple[Any, Any]:
    """Gives the distinct `ids` of one table new weights, and the state that `init` gives those.

    They owe none of the steps so far, and a gradient that is pending for one becomes zero.
    """
    params = map_with_name(lambda own, x: put_rows(x, ids, rows) if own == name else x, params)
    if state is None:
        return params, None
    spec = StateSpec(optimizer, types_of(params), [name])
    fresh = jax.tree.map(_joining, optimizer.init(params), state, is_leaf=_is_running)

    def reset(old: Any, new: Any, role: Role) -> Any:
        return put_rows(old, ids, take_rows(new, ids)) if role is Role.ROWS else old

    leaves = map(reset, jax.tree.leaves(state), jax.tree.leaves(fresh), spec.roles)
    return params, jax.tree.unflatten(jax.tree.structure(state), leaves)


def _is_running(node: Any) -> bool:
    return isinstance(node, Pending | Backlog)


def _joining(new: Any, old: Any) -> Any:
    """A part of a new state, as it must be to join a run that is under way."""
    if isinstance(new, Pending):  # A row that is on the list must stay counted.
        return new._replace(listings=old.listings)
    if isinstance(new, Backlog):
        return with_last_steps(lambda steps: jnp.full_like(steps, old.history.now), new)
    return new
