"""One server's rows of a table."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import KVStoreError, PyTree, by_name
from jaxkv.distributed import capacity_for, placed_like
from jaxkv.distributed.reducers import HostRows, Message
from jaxkv.distributed.streams import to_host
from jaxkv.optim.catch_up import lags, settle
from jaxkv.optim.state import (
    Unapplied,
    relisted,
    stacked_state,
    with_backlogs_of,
    with_new_rows_up_to_date,
)
from jaxkv.optim.step import StackedState, Stacks
from jaxkv.tables import LocalTable, LookupTarget, Policy

from ._partitioner import Partitioner, declaring, undeclared
from ._shipping import run_exported

Clock = tuple[int, float]
"""A worker's last rendezvous, and its pushes since. All start level after a rendezvous."""

Request = Mapping[LookupTarget, Any]
"""For each array that is read, `WHOLE` or some rows."""


class Shard:
    """One server's blocks of a table, in a `LocalTable`. Arrays go by their order in `arrays()`."""

    def __init__(self, types: PyTree, partitioner: Partitioner, server: int, make: bytes | None):
        self._clocks: dict[int, Clock] = {}
        self.bookmarks: dict[int, Any] = {}  # Where each rank is in its batches.
        self._names, self._structure = list(by_name(types)), jax.tree.structure(types)
        self._shapes = [partitioner.block_shape(like, server) for like in jax.tree.leaves(types)]
        self._staged: dict[int, list[np.ndarray]] = {}
        self._capacities: dict[tuple[str, int], int] = {}
        layouts = partitioner.split_layouts(types)
        row_ids = {name: functools.partial(x.ids_on, server) for name, x in layouts.items()}

        def made(program: bytes) -> PyTree:
            return jax.tree.unflatten(self._structure, run_exported(program, server, self._shapes))

        self._push = jax.jit(functools.partial(LocalTable.push, row_ids=row_ids), donate_argnums=0)
        self._table = LocalTable(make and jax.jit(functools.partial(made, make))(), None, Policy())
        self._lags, self._policy, self._stacks = False, Policy(), set[str]()

    def set_policy(self, policy: Policy) -> None:
        """Starts the optimizer's state afresh."""
        params = self._settled()[0]
        if params is None:
            params = jax.tree.unflatten(self._structure, map(self._unstaged, sorted(self._staged)))
        policy, declared = undeclared(policy)
        self._table = LocalTable(params, jax.tree.map(jnp.asarray, policy.init(params)), policy)
        self._lags, self._policy, self._stacks = lags(self._table.opt_state), policy, set()
        self.with_stacks(declared(params).by_name)

    def with_stacks(self, names: Collection[str]) -> set[str]:
        """Steps these parameters by single rows from now on. Returns all that are so stepped."""
        if not self._stacks.issuperset(names):
            (params, state), every = _by_fields(self._table.arrays()), self._stacks.union(names)
            stacks = Stacks.among(params, every)
            state = stacked_state(self._policy.optimizer, params, stacks, state)
            self._table = LocalTable(params, state, declaring(self._policy, params, every))
            self._stacks = every
        return self._stacks

    def num_bytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self._table))

    def set_clock(self, rank: int, clock: Clock) -> None:
        self._clocks[rank] = clock

    def clocks(self) -> dict[int, Clock]:
        """For each rank, how far its pushes have come."""
        return self._clocks

    def set_bookmark(self, rank: int, bookmark: Any) -> None:
        self.bookmarks[rank] = bookmark

    def change_opt_state(self, change: Callable[[PyTree], PyTree]) -> None:
        self._table = self._table.with_opt_state(change)

    def unapplied(self) -> Unapplied:
        return self._table.unapplied()

    def checked(self, messages: Sequence[Message | None]) -> dict[str, Message]:
        """A push's messages by name, padded to sizes that recur. This changes nothing."""
        if not isinstance(messages, list) or len(messages) != len(self._names):
            raise KVStoreError(f"A push needs a list of messages for {len(self._names)} arrays.")
        given = [(i, message) for i, message in enumerate(messages) if message is not None]
        return {self._names[i]: self._checked(i, message) for i, message in given}

    def push(self, checked: dict[str, Message]) -> None:
        self._table = self._push(self._table, checked)

    def pull(self, request: Request) -> dict[LookupTarget, np.ndarray]:
        arrays = dict(zip(self._names, jax.tree.leaves(self._table.params), strict=True))
        return {x: self._read(x, arrays[x.name], ids) for x, ids in request.items()}

    def reset(self, index: int, ids: np.ndarray, rows: np.ndarray) -> None:
        extra = self._capacity("reset", index, len(ids)) - len(ids)
        ids = np.pad(ids, (0, extra), constant_values=self._shapes[index][0])
        rows = np.pad(rows, [(0, extra)] + [(0, 0)] * (rows.ndim - 1))
        self._table = _reset(self._table, self._names[index], ids, rows)

    def snapshot(self) -> list[np.ndarray]:
        """A copy of every array."""
        arrays = _without_history(self._table) if self._lags else self._table.arrays()
        return [np.array(leaf) for leaf in jax.tree.leaves(_by_fields(arrays))]

    def stage(self, index: int, block: np.ndarray, is_first: bool) -> None:
        """Takes the next rows of an array, which `commit` or the first `set_policy` puts in."""
        self._staged[index] = [*([] if is_first else self._staged[index]), np.array(block)]

    def commit(self, indices: Sequence[int]) -> None:
        """Writes what was staged over the first rows of some arrays."""

        def overlaid(tree: PyTree) -> PyTree:
            leaves, structure = jax.tree.flatten(_by_fields(tree))
            for index in indices:
                leaves[index] = self._unstaged(index, leaves[index])
            params, state = jax.tree.unflatten(structure, leaves)
            return params, tree[1].from_fields(state) if self._stacks else state

        self.bookmarks = {}  # They described the rows that are replaced.
        arrays = with_new_rows_up_to_date(overlaid, self._settled())
        self._table = self._table.with_arrays(*relisted(arrays, to_host, placed_like))

    def _settled(self) -> tuple[PyTree, PyTree]:
        return jax.jit(settle)(*self._table.arrays()) if self._lags else self._table.arrays()

    def _unstaged(self, index: int, old: jax.Array | None = None) -> jax.Array:
        chunks = self._staged.pop(index)
        if chunks[0].ndim == 0:
            return jnp.array(chunks[0])
        if old is not None:
            chunks.append(np.asarray(old)[sum(map(len, chunks)) :])
        return jnp.array(np.concatenate(chunks))

    def _capacity(self, use: str, index: int, size: int) -> int:
        self._capacities[use, index] = capacity_for(size, self._capacities.get((use, index), 0))
        return self._capacities[use, index]

    def _checked(self, index: int, message: Any) -> Message:
        shape = self._shapes[index]
        if not (isinstance(message, Message) and message.is_valid_for(shape)):
            raise KVStoreError(
                f"Part of a push does not fit array {index}, whose block is {shape}."
            )
        if (rows := message.rows) is None:
            return message
        capacity = self._capacity("push", index, len(rows.ids))
        return message.replace(rows=HostRows.joined([rows], capacity))

    def _read(self, source: LookupTarget, array: jax.Array, wanted: Any) -> np.ndarray:
        ids = None if isinstance(wanted, str) else wanted
        if self._lags and ids is not None:
            capacity = self._capacity("pull", self._names.index(source.name), len(ids))
            padded = np.pad(ids, (0, capacity - len(ids)))
            return np.asarray(_pull_rows(self._table, source, padded))[: len(ids)]
        if ids is None:
            return np.array(_pull(self._table, source.name) if self._lags else array)
        return np.asarray(array).reshape(source.shape(array)).take(ids, axis=0)


@functools.partial(jax.jit, static_argnums=1)
def _pull_rows(table: LocalTable, source: LookupTarget, ids: jax.Array) -> jax.Array:
    return source.rows_in(by_name(table.views())[source.name], ids)


_pull = jax.jit(LocalTable.pull, static_argnums=1)
_reset = jax.jit(LocalTable.reset, static_argnums=1, donate_argnums=0)


@jax.jit
def _without_history(table: LocalTable) -> tuple[PyTree, PyTree]:
    """Catches all rows up, and empties the history: each server's may end at a different push."""
    params, state = settle(*table.arrays())
    return params, with_backlogs_of(table.policy.init(params), state)


def _by_fields(arrays: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
    """Weights and state as they travel, in which a stack's state is split as its fields are."""
    params, state = arrays
    return params, state.by_fields() if isinstance(state, StackedState) else state
