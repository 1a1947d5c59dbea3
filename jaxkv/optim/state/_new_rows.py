"""Keeping an optimizer's state right when rows start afresh, or join it from elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxkv.core import PyTree, Shaped, by_name, flatten, holds, map_nodes, map_with_name, types_of
from jaxkv.core.rowwise import in_pieces
from jaxkv.optim.catch_up import Backlog, Lag, lags
from jaxkv.optim.step import LISTED_WITHOUT_ENTRIES, Pending
from jaxkv.sparse import put_rows, take_rows

from ._spec import Role, StateSpec

_NEW_ROW = np.uint32(2**32 - 1)


def with_backlogs_of(new: PyTree, settled: PyTree) -> PyTree:
    """A settled state with the empty histories of a `new` one, which are the same anywhere."""
    is_backlog = lambda node: isinstance(node, Backlog)  # noqa: E731
    return jax.tree.map(lambda a, b: a if is_backlog(a) else b, new, settled, is_leaf=is_backlog)


def _with_last_steps(change: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Applies `change` to each array that says when the rows of a table were last stepped."""
    return map_nodes(Lag, lambda x: x._replace(last_step=jax.tree.map(change, x.last_step)), tree)


def with_new_rows_up_to_date(restore: Callable[[PyTree], PyTree], template: PyTree) -> PyTree:
    """`restore(template)`, where rows that come from the template count as up to date."""

    def mark(steps: jax.Array) -> Any:
        return steps if isinstance(steps, jax.ShapeDtypeStruct) else steps | _NEW_ROW

    def admit(backlog: Backlog) -> Backlog:
        now = backlog.history.now
        return _with_last_steps(lambda steps: jnp.where(steps == _NEW_ROW, now, steps), backlog)

    if not lags(template):
        return restore(template)
    return map_nodes(Backlog, admit, restore(_with_last_steps(mark, template)))


def relisted(
    tree: PyTree, to_host: Callable[[Any], np.ndarray], place: Callable[[np.ndarray, Any], Any]
) -> PyTree:
    """`tree` in which `accumulate` lists its pending rows at the places where they now are.

    A list does not go by row, so it is wrong once rows have been repeated or split anew. One
    that is right keeps its order, on which the last bits of a resumed run can depend. Each
    shard of a table has a list of its own.
    """

    def read(field: Any) -> np.ndarray:
        (array,) = jax.tree.leaves(field)  # Of a sharded table, this is the stored array.
        return to_host(array)

    def written(field: Any, values: np.ndarray) -> Any:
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
            rows = np.flatnonzero(listed)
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


def stored_rows(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    name: str,
    ids: jax.Array,
) -> list[jax.Array]:
    """Some rows of one table as they are stored, and then those of each array of their state."""
    leaves = jax.tree.leaves(state)
    own = [leaves[index] for index in _by_row(optimizer, params, state, name)]
    return [take_rows(array, ids) for array in (by_name(params)[name], *own)]


def with_stored_rows(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    name: str,
    ids: jax.Array,
    rows: Sequence[jax.Array],
) -> tuple[PyTree, PyTree]:
    """The inverse of `stored_rows`, for distinct ids. Padding changes nothing."""
    leaves, structure = flatten(state)
    for index, own in zip(_by_row(optimizer, params, state, name), rows[1:], strict=True):
        leaves[index] = put_rows(leaves[index], ids, own)
    params = map_with_name(lambda own, x: put_rows(x, ids, rows[0]) if own == name else x, params)
    return params, structure.unflatten(leaves)


def reset_rows(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    name: str,
    ids: jax.Array,
    rows: jax.Array,
) -> tuple[PyTree, PyTree]:
    """Gives the distinct `ids` of one table new weights, and the state that `init` gives those.

    They count as up to date, and a gradient that is pending for one becomes zero.
    """
    indices, (leaves, structure) = _by_row(optimizer, params, state, name), flatten(state)
    fresh: Any = first_state_of_rows(optimizer, types_of(params), name, indices, ids, rows)
    numbered = structure.unflatten(range(len(leaves)))
    for node in jax.tree.leaves(numbered, lambda node: isinstance(node, Pending | Backlog)):
        if isinstance(node, Pending) and node.listings in fresh:
            is_listed = take_rows(leaves[node.listings], ids) != 0
            fresh[node.listings] = jnp.where(is_listed, LISTED_WITHOUT_ENTRIES, 0)
        elif isinstance(node, Backlog):
            lags = jax.tree.leaves(node.lags, lambda node: isinstance(node, Lag))
            for index in fresh.keys() & {lag.last_step for lag in lags}:
                fresh[index] = jnp.full_like(fresh[index], leaves[node.history.now])
    return with_stored_rows(optimizer, params, state, name, ids, [rows, *fresh.values()])


def first_state_of_rows(
    optimizer: optax.GradientTransformation,
    types: PyTree,
    name: str,
    indices: Sequence[int],
    ids: jax.Array,
    rows: jax.Array,
) -> dict[int, jax.Array]:
    """The rows `ids` of some arrays of a new state, by their numbers, if the weights are `rows`.

    `init` sees the real shapes, by which its masks may go, but no whole array is ever made.
    """

    def state_of(id: jax.Array, row: jax.Array) -> list[jax.Array]:
        def weights(own: str, like: Shaped) -> jax.Array:
            return lax.broadcast(row, like.shape[:1]) if own == name else jnp.zeros_like(like)

        pieces = in_pieces(lambda: optimizer.init(map_with_name(weights, types)))
        if obstacle := next(filter(None, (pieces[index].obstacle for index in indices)), None):
            raise ValueError(
                f"The optimizer's first state for a row of params{name} cannot be made by itself, "
                f"because of {obstacle}. Use an optimizer that treats each row alike."
            )
        return [pieces[index].rows(id[None])[0] for index in indices]

    rows = jnp.asarray(rows, by_name(types)[name].dtype)
    return (
        dict(zip(indices, jax.jit(jax.vmap(state_of))(ids, rows), strict=True)) if indices else {}
    )


def _by_row(
    optimizer: optax.GradientTransformation, params: PyTree, state: PyTree, name: str
) -> list[int]:
    """The numbers of the state's arrays that have an entry for each row of a table."""
    if state is None:
        return []
    spec = StateSpec(optimizer, types_of(params), [name])
    if not spec.goes_by_row():
        raise ValueError(f"Cannot reset rows of {name}: its optimizer state is not kept by row.")
    return [index for index, role in enumerate(spec.roles) if role is Role.ROWS]
