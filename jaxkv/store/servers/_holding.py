"""One server's rows of a tree of parameters, with their optimizer state."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv.optim._accumulate import accumulates
from jaxkv.optim._apply import apply_updates
from jaxkv.optim._catch_up import lags
from jaxkv.optim._current import current, settle
from jaxkv.optim._moved_rows import restore_with_new_rows, with_backlogs_of
from jaxkv.optim._rates import with_learning_rate
from jaxkv.optim._trees import gradient_leaves, is_trainable
from jaxkv.optim._unapplied import Unapplied, unapplied
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.sparse._view import as_array, rows_of
from jaxkv.store._base import KVStoreError
from jaxkv.store._host_rows import HostRows, room_for
from jaxkv.store._reduce import sum_list
from jaxkv.store._transfer import receive
from jaxkv.store._update import Policy, optimizer_step, replaced, unaliased
from jaxkv.store.servers._blocks import Dealer, Words
from jaxkv.store.servers._shipping import run_exported

WHOLE = "whole"
"""Asks for all of an array, where a pull otherwise gives ids or None."""


class Holding:
    """Arrays are numbered as the leaves of `(params, optimizer state)`, and ids count in a block.

    Attributes:
        clocks: For each rank, how far its pushes have come.
        is_lazy: Whether every push so far changed no other rows than it listed.
    """

    def __init__(self, types: Any, dealer: Dealer, server: int, make: bytes | None):
        self.clocks: dict[int, tuple[int, float]] = {}
        self._types, self._dealer, self._server = types, dealer, server
        self._blocks = [dealer.block_type(like, server) for like in jax.tree.leaves(types)]
        self._structure: Any = jax.tree.structure(types)
        self._staged: dict[int, list[np.ndarray]] = {}
        self._rooms: dict[tuple[str, int], int] = {}
        self._params: Any = None if make is None else self._made(make)
        self._state: Any = None
        self._lags = False

    def set_policy(self, policy: Policy) -> None:
        """Starts the optimizer's state afresh."""
        params = self._params
        if params is None:
            params = self._structure.unflatten(map(self._unstaged, range(len(self._blocks))))
        elif self._lags:
            params = jax.jit(settle)(params, self._state)[0]
        state = None
        if policy.optimizer is not None and any(map(is_trainable, self._blocks)):
            state = unaliased(jax.tree.map(jnp.asarray, policy.optimizer.init(params)), params)
        self._policy, self._params, self._state, self._lags = policy, params, state, lags(state)
        self.is_lazy = policy.optimizer is not None and not self._lags
        self._update = jax.jit(functools.partial(Holding._updated, self), donate_argnums=(0, 1))

    def set_learning_rate(self, learning_rate: float) -> None:
        self._state = with_learning_rate(self._state, learning_rate)

    def unapplied(self) -> Unapplied:
        return unapplied(self._state)

    def checked(self, parts: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """A push's parts for each array, padded to sizes that recur. This changes nothing."""
        if not isinstance(parts, list) or len(parts) != len(self._blocks):
            raise KVStoreError(f"A push needs a list of parts for {len(self._blocks)} arrays.")
        return [[self._checked(i, part) for part in own] for i, own in enumerate(parts)]

    def push(self, checked: list[list[Any]]) -> None:
        self._params, self._state = self._update(self._params, self._state, checked)

    def pull(self, requests: Sequence[Any]) -> list[np.ndarray | None]:
        """For each array None, all of it, or the rows of some ids."""
        tables = jax.tree.leaves(self._params)
        return [
            None if wanted is None else self._read(index, table, wanted)
            for index, (table, wanted) in enumerate(zip(tables, requests, strict=True))
        ]

    def snapshot(self) -> list[np.ndarray]:
        """A copy of every array."""
        params, state = self._params, self._state
        if self._lags:  # The servers may be a few pushes apart, so their histories would not fit.
            params, state = jax.jit(self._without_history)(params, state)
        return [np.array(leaf) for leaf in jax.tree.leaves((params, state))]

    def stage(self, index: int, block: np.ndarray, is_first: bool) -> None:
        """Takes the next rows of an array, which `commit` or the first `set_policy` puts in."""
        self._staged[index] = [*([] if is_first else self._staged[index]), np.array(block)]

    def commit(self, indices: Sequence[int]) -> None:
        """Writes what was staged over the first rows of some arrays."""

        def overlaid(tree: Any) -> Any:
            structure: Any
            leaves, structure = jax.tree.flatten(tree)
            for index in indices:
                leaves[index] = self._unstaged(index, leaves[index])
            return structure.unflatten(leaves)

        held = self._params, self._state
        held = jax.jit(settle)(*held) if self._lags else held
        self._params, self._state = restore_with_new_rows(overlaid, held)

    def _made(self, make: bytes) -> Any:
        def blocks() -> Any:
            def own(leaf: Any, like: Any) -> jax.Array:
                return self._dealer.block(jnp.array(leaf, like.dtype), self._server)

            return jax.tree.map(own, self._structure.unflatten(run_exported(make)), self._types)

        return jax.jit(blocks)()

    def _unstaged(self, index: int, old: jax.Array | None = None) -> jax.Array:
        chunks = self._staged.pop(index)
        if chunks[0].ndim == 0:
            return jnp.array(chunks[0])
        if old is not None:
            chunks.append(np.asarray(old)[sum(map(len, chunks)) :])
        return jnp.array(np.concatenate(chunks))

    def _without_history(self, params: Any, state: Any) -> tuple[Any, Any]:
        assert self._policy.optimizer is not None
        params, state = settle(params, state)
        return params, with_backlogs_of(self._policy.optimizer.init(params), state)

    def _room(self, use: str, index: int, size: int) -> int:
        room = self._rooms[use, index] = room_for(size, self._rooms.get((use, index), 0))
        return room

    def _checked(self, index: int, part: Any) -> Any:
        shape = self._blocks[index].shape
        if isinstance(part, Words):
            if part.words.shape[1:] == (part.compression.num_words(shape),):
                return part
        elif isinstance(part, np.ndarray):
            if part.shape == shape and jnp.issubdtype(part.dtype, jnp.number):
                return part
        elif isinstance(part, HostRows) and part.is_valid_for(shape):
            return HostRows.joined([part], self._room("push", index, len(part.ids)))
        raise KVStoreError(f"Part of a push does not fit array {index}, whose block is {shape}.")

    def _updated(self, params: Any, state: Any, parts: list[list[Any]]) -> tuple[Any, Any]:
        def value(part: Any, like: Any) -> Any:
            if isinstance(part, Words):
                return part.compression.decode_sum(part.words, like.shape)
            return receive(part)

        grads = self._structure.unflatten(
            sum_list([value(part, like) for part in own]) if own else None
            for own, like in zip(parts, self._blocks, strict=True)
        )
        policy = self._policy
        if policy.optimizer is None:
            return {k: replaced(policy.updater, k, grads[k], x) for k, x in params.items()}, state
        row_ids = {
            jax.tree_util.keystr(path): lambda ids: ids * self._dealer.num_servers + self._server
            for path, like in jax.tree.leaves_with_path(self._types)
            if self._dealer.splits(like)
        }
        update = optax.with_extra_args_support(policy.optimizer).update
        update = functools.partial(update, row_ids=row_ids) if row_ids else update
        updates, state = optimizer_step(update, grads, state, params)
        kinds = [list(map(is_row_sparse, gradient_leaves(tree))) for tree in (grads, updates)]
        self.is_lazy &= kinds[0] == kinds[1] and not accumulates(state)
        return apply_updates(params, updates), state

    def _read(self, index: int, table: jax.Array, wanted: Any) -> np.ndarray:
        ids = None if isinstance(wanted, str) else wanted
        if not self._lags:
            return np.array(table) if ids is None else np.asarray(table).take(ids, axis=0)
        if ids is None:
            return np.array(_current_rows(self._params, self._state, index, None))
        padded = np.pad(ids, (0, self._room("pull", index, len(ids)) - len(ids)))
        return np.asarray(_current_rows(self._params, self._state, index, padded))[: len(ids)]


@functools.partial(jax.jit, static_argnums=2)
def _current_rows(params: Any, state: Any, index: int, ids: jax.Array | None) -> jax.Array:
    table = jax.tree.leaves(current(params, state))[index]
    return as_array(table) if ids is None else rows_of(table, ids)
