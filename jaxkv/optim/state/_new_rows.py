"""Keeping an optimizer's state right when rows start afresh, or join it from elsewhere."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.common import holds, map_nodes, map_with_name, types_of
from jaxkv.optim.catch_up import Backlog, Lag, lags
from jaxkv.optim.step import Pending
from jaxkv.sparse import put_rows, take_rows

from ._spec import Role, StateSpec

_NEW_ROW = np.uint32(2**32 - 1)


def with_backlogs_of(new: Any, settled: Any) -> Any:
    """A settled state with the empty histories of a `new` one, which are the same anywhere."""
    is_backlog = lambda node: isinstance(node, Backlog)  # noqa: E731
    return jax.tree.map(lambda a, b: a if is_backlog(a) else b, new, settled, is_leaf=is_backlog)


def _with_last_steps(change: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `change` to each array that says when the rows of a table were last stepped."""
    return map_nodes(Lag, lambda x: x._replace(last_step=jax.tree.map(change, x.last_step)), tree)


def with_new_rows_up_to_date(restore: Callable[[Any], Any], template: Any) -> Any:
    """`restore(template)`, where rows that come from the template count as up to date."""

    def mark(steps: Any) -> Any:
        return steps if isinstance(steps, jax.ShapeDtypeStruct) else steps | _NEW_ROW

    def admit(backlog: Backlog) -> Backlog:
        now = backlog.history.now
        return _with_last_steps(lambda steps: jnp.where(steps == _NEW_ROW, now, steps), backlog)

    if not lags(template):
        return restore(template)
    return map_nodes(Backlog, admit, restore(_with_last_steps(mark, template)))


def relisted(
    tree: Any, to_host: Callable[[jax.Array], np.ndarray], place: Callable[[np.ndarray, Any], Any]
) -> Any:
    """`tree` in which `accumulate` lists its pending rows at the places where they now are.

    A list does not go by row, so it is wrong once rows have been repeated or split anew. One
    that is right keeps its order, on which the last bits of a resumed run can depend. Each
    shard of a table has a list of its own.
    """

    def read(field: Any) -> np.ndarray:
        (array,) = jax.tree.leaves(field)  # Of a sharded table, this is the stored array.
        return to_host(array) if isinstance(array, jax.Array) else np.asarray(array)

    def written(field: Any, values: Any) -> Any:
        def write(old: Any) -> Any:
            host = np.asarray(values, jnp.result_type(old))
            return place(host, old) if isinstance(old, jax.Array) else host

        return jax.tree.map(write, field)

    def relist(pending: Pending) -> Pending:
        if pending.listings is None:  # It is kept elsewhere, as on servers, and listed there.
            return pending
        counts, touched, count = map(read, (pending.listings, pending.touched, pending.num_touched))
        if counts.ndim != 1 or count.ndim > 1:  # A scalar's, or several under `vmap`.
            return pending
        lists, lengths = touched.reshape(count.size, -1).copy(), []
        for own, listed in zip(lists, counts.reshape(lists.shape), strict=True):
            rows = np.flatnonzero(listed > 0)
            lengths.append(len(rows))
            if not np.array_equal(np.sort(own[: len(rows)]), rows):
                own[:] = np.pad(rows, (0, len(own) - len(rows)))
        if np.array_equal(lists.ravel(), touched) and np.array_equal(lengths, count.ravel()):
            return pending
        return pending._replace(
            touched=written(pending.touched, lists.ravel()),
            num_touched=written(pending.num_touched, np.reshape(lengths, count.shape)),
        )

    return map_nodes(Pending, relist, tree) if holds(tree, Pending) else tree


def reset_rows(
    optimizer: Any, params: Any, state: Any, name: str, ids: jax.Array, rows: jax.Array
) -> tuple[Any, Any]:
    """Gives the distinct `ids` of one table new weights, and the state that `init` gives those.

    They count as up to date, and a gradient that is pending for one becomes zero.
    """
    params = map_with_name(lambda own, x: put_rows(x, ids, rows) if own == name else x, params)
    if state is None:
        return params, None
    spec = StateSpec(optimizer, types_of(params), [name])
    if not spec.goes_by_row():
        raise ValueError(f"Cannot reset rows of {name}: its optimizer state is not kept by row.")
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
        return _with_last_steps(lambda steps: jnp.full_like(steps, old.history.now), new)
    return new
