"""Keeping an optimizer's state right when rows start afresh, or join it from elsewhere."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxkv import kernels
from jaxkv.core import (
    PyTree,
    Shaped,
    by_name,
    flatten,
    holds,
    is_float,
    is_narrow,
    map_nodes,
    map_with_name,
    types_of,
    widen,
)
from jaxkv.core.rowwise import in_pieces
from jaxkv.kernels import NewRows, Start, Started, Undo
from jaxkv.optim.catch_up import Backlog, Lag, lags
from jaxkv.optim.step import LISTED_WITHOUT_ENTRIES, Pending, round_to_nearest
from jaxkv.sparse import put_rows, take_rows

from ._spec import Role, StateSpec

_NEW_ROW = np.uint32(2**32 - 1)

Draw = Callable[[jax.Array], jax.Array]
"""Gives the first weights of one key's row."""

Backup = dict[str, list[jax.Array]]
"""For each table, what its new rows held before: the weights, and then their optimizer state."""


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
    return [take_rows(x, ids) for x in _Stored(optimizer, params, state, [name]).arrays(name)]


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
    stored = _Stored(optimizer, params, state, [name])
    arrays = stored.arrays(name)
    rows, old = jnp.asarray(rows, arrays[0].dtype), [take_rows(x, ids) for x in arrays]
    new = jax.jit(jax.vmap(functools.partial(stored.restarted, name)))(ids, rows, old)
    return stored.holding([[put_rows(x, ids, own) for x, own in zip(arrays, new, strict=True)]])


def start_new_rows(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    new: Mapping[str, NewRows],
    draws: Mapping[str, Draw],
) -> tuple[tuple[PyTree, PyTree], Backup]:
    """`reset_rows` for the rows of new keys, in each table that `new` names. It adds a backup."""

    def restarted(name: str, id: jax.Array, key: jax.Array, old: list[jax.Array]) -> list[Any]:
        return stored.restarted(name, id, draws[name](key), old)

    stored = _Stored(optimizer, params, state, new)
    started = kernels.start_rows(
        [Start(own, stored.arrays(x), functools.partial(restarted, x)) for x, own in new.items()]
    )
    backup = {name: own.backup for name, own in zip(new, started, strict=True)}
    return stored.holding([own.arrays for own in started]), backup


def put_old_rows_back(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: PyTree,
    new: Mapping[str, NewRows],
    backup: Backup,
) -> tuple[PyTree, PyTree]:
    """Undoes `start_new_rows`."""
    stored = _Stored(optimizer, params, state, new)
    undos = [Undo(x.ids, x.number, Started(stored.arrays(k), backup[k])) for k, x in new.items()]
    return stored.holding(kernels.put_back(undos))


def first_state_of_rows(
    optimizer: optax.GradientTransformation,
    types: PyTree,
    name: str,
    indices: Sequence[int],
    ids: jax.Array,
    rows: jax.Array,
) -> dict[int, jax.Array]:
    """The rows `ids` of some arrays of a new state, by their numbers, if the weights are `rows`."""
    state_of = functools.partial(_first_state_of_row, optimizer, types, name, indices)
    return jax.jit(jax.vmap(state_of))(ids, jnp.asarray(rows, by_name(types)[name].dtype))


def _first_state_of_row(
    optimizer: optax.GradientTransformation,
    types: PyTree,
    name: str,
    indices: Sequence[int],
    id: jax.Array,
    row: jax.Array,
) -> dict[int, jax.Array]:
    """`init` sees the real shapes, by which its masks may go, but no whole array is ever made."""

    def weights(own: str, like: Shaped) -> jax.Array:
        return lax.broadcast(row, like.shape[:1]) if own == name else jnp.zeros_like(like)

    if not indices:
        return {}
    pieces = in_pieces(lambda: optimizer.init(map_with_name(weights, types)))
    if obstacle := next(filter(None, (pieces[index].obstacle for index in indices)), None):
        raise ValueError(
            f"The optimizer's first state for a row of params{name} cannot be made by itself, "
            f"because of {obstacle}. Use an optimizer that treats each row alike."
        )
    return {index: lax.squeeze(pieces[index].rows(id[None]), [0]) for index in indices}


class _Stored:
    """Some tables of a model, each with the arrays of the optimizer's state that go by its rows."""

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        params: PyTree,
        state: PyTree,
        names: Iterable[str],
    ) -> None:
        self._optimizer, self._params = optimizer, params
        self._leaves, self._structure = flatten(state)
        self._indices = {name: _by_row(optimizer, params, state, name) for name in names}

    def arrays(self, name: str) -> list[jax.Array]:
        """A table's weights, and then its state."""
        return [by_name(self._params)[name], *(self._leaves[i] for i in self._indices[name])]

    def holding(self, arrays: Sequence[Sequence[jax.Array]]) -> tuple[PyTree, PyTree]:
        """The parameters and the state, with other `arrays` for each of the tables."""
        weights, leaves = {}, list(self._leaves)
        for name, own in zip(self._indices, arrays, strict=True):
            weights[name] = own[0]
            for index, array in zip(self._indices[name], own[1:], strict=True):
                leaves[index] = array
        return map_with_name(weights.get, self._params), self._structure.unflatten(leaves)

    def restarted(
        self, name: str, id: jax.Array, row: jax.Array, old: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """What each of a table's arrays holds for an id that gets the weights `row`."""
        indices, types = self._indices[name], types_of(self._params)
        if is_float(row) and is_narrow(row.dtype):  # Or a master could keep what a cast drops.
            row = round_to_nearest(widen(row), row.dtype).astype(row.dtype)
        fresh: Any = _first_state_of_row(self._optimizer, types, name, indices, id, row)
        stored: Any = dict(zip(indices, old[1:], strict=True))
        numbered = self._structure.unflatten(range(len(self._leaves)))
        for node in jax.tree.leaves(numbered, lambda node: isinstance(node, Pending | Backlog)):
            if isinstance(node, Pending) and node.listings in fresh:
                is_listed = stored[node.listings] != 0
                fresh[node.listings] = jnp.where(is_listed, LISTED_WITHOUT_ENTRIES, 0)
            elif isinstance(node, Backlog):
                lags = jax.tree.leaves(node.lags, lambda node: isinstance(node, Lag))
                for index in fresh.keys() & {lag.last_step for lag in lags}:
                    fresh[index] = jnp.full_like(fresh[index], self._leaves[node.history.now])
        return [row, *fresh.values()]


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
