"""Saving and restoring what servers hold, under the names that it would have on one machine."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxkv.store.servers._remote_tree import RemoteTree
from jaxkv.store.servers._store import ServerStore
from jaxkv.train._checkpoint_protocol import ChunkedLeaf, Portable


class PortableTree(Portable):
    """A tree on the servers, as `(params, optimizer state)`. One serves one save or restore.

    A save reads a snapshot. A restore stages arrays, and changes nothing until all are verified.
    """

    def __init__(self, tree: RemoteTree) -> None:
        self._tree = tree
        self._leads = tree.link.team.leads(tree.link.timeout)
        self._take_snapshot = functools.cache(tree.take_snapshot)

    def to_portable(self) -> Any:
        tree = self._tree
        leaves = [
            _ServerLeaf(tree, index, self._take_snapshot, self._leads)
            for index in range(len(tree.all_types))
        ]
        return jax.tree.unflatten(jax.tree.structure((tree.types, tree.state_types)), leaves)

    def from_portable(self, tree: Any) -> Any:
        remote = self._tree
        indices = range(len(remote.all_types))
        remote.link.once("restore", {}, lambda: remote.call("restore", "commit", indices))
        return self


class PortableStore(Portable):
    """A `"dist_async"` store, as the records of a `KVStore`."""

    def __init__(self, store: ServerStore) -> None:
        self._store = store
        self._trees = {key: PortableTree(tree) for key, tree in store._trees.items()}

    def to_portable(self) -> Any:
        def record(key: Any) -> Any:
            params, state = self._trees[key].to_portable()
            return self._store._records[key]._replace(value=params[key], optimizer_state=state)

        return {key: record(key) for key in self._trees}

    def from_portable(self, tree: Any) -> Any:
        records = self._store._records
        for key, portable in self._trees.items():
            portable.from_portable(None)
            records[key] = records[key]._replace(residual=tree[key].residual)
        return self._store


class _ServerLeaf(ChunkedLeaf):
    def __init__(
        self, tree: RemoteTree, index: int, take_snapshot: Callable[[], None], leads: bool
    ) -> None:
        self._tree, self._index, self._take_snapshot, self._leads = (
            tree,
            index,
            take_snapshot,
            leads,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tree.all_types[self._index].shape

    @property
    def dtype(self) -> Any:
        return self._tree.all_types[self._index].dtype

    def chunks(self) -> Iterator[np.ndarray]:
        self._take_snapshot()
        return self._tree.snapshot_chunks(self._index)

    def from_chunks(self, chunks: Iterable[np.ndarray]) -> None:
        if self._leads:
            self._tree.stage(self._index, chunks)
