"""The rows that a worker has pulled, and the views through which a program reads them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.sparse._view import TableView
from jaxkv.store.servers import _exchange
from jaxkv.store.servers._holding import WHOLE
from jaxkv.store.servers._remote_tree import RemoteTree

Wanted = dict[int, Any]
"""By an array's number, `WHOLE` or distinct ids in order."""


class PulledRows:
    """Some rows of a tree on the servers. Rows that were not foreseen are pulled when read.

    Attributes:
        wholes: The arrays that were pulled whole, by number.
        failure: What went wrong inside a program, which cannot pass an exception on.
    """

    def __init__(self, tree: RemoteTree, step: int) -> None:
        self.wholes: dict[int, np.ndarray] = {}
        self.failure: Exception | None = None
        self._tree, self._step = tree, step
        self._rows: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def start(self, wanted: Wanted) -> Callable[[], None]:
        """Asks for rows, and returns a function that waits for them and puts them over any here."""
        requests = [wanted.get(index) for index in range(len(self._tree.leaf_types))]
        arrays = _exchange.start_pull({self._tree: requests}, self._step)
        return lambda: self._add(wanted, arrays()[0])

    def read(self, index: int, ids: Any) -> np.ndarray:
        """The rows of any vector of ids."""
        ids, like = np.asarray(ids), self._tree.leaf_types[index]
        try:
            if len(missing := ids[~self._holds(index, ids)]):
                self.start({index: np.unique(missing)})()
            if len(ids):
                known, rows = self._rows[index]
                return rows.take(np.searchsorted(known, ids), axis=0)
        except Exception as error:
            self.failure = error
        return np.zeros((len(ids), *like.shape[1:]), like.dtype)

    def _holds(self, index: int, ids: np.ndarray) -> np.ndarray:
        known = self._rows[index][0] if index in self._rows else ids[:0]
        if not len(known):
            return np.zeros(len(ids), bool)
        return known.take(np.searchsorted(known, ids), mode="clip") == ids

    def _add(self, wanted: Wanted, arrays: list[Any]) -> None:
        for index, ids in wanted.items():
            rows = arrays[index]
            if ids is WHOLE:
                self.wholes[index] = rows
                continue
            if index in self._rows:  # `unique` keeps the first of a repeat, which is the new one.
                old_ids, old_rows = self._rows[index]
                ids, first = np.unique(np.concatenate([ids, old_ids]), return_index=True)
                rows = np.concatenate([rows, old_rows]).take(first, axis=0)
            self._rows[index] = ids, rows


class _Table(TableView):
    def __init__(self, index: int, like: jax.ShapeDtypeStruct) -> None:
        self._index, self._like = index, like

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return self._like

    def _rows_type(self, ids: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(ids), *self._like.shape[1:]), self._like.dtype)


class ListeningTable(_Table):
    """Reads as zeros, and tells which rows were asked for. XLA drops all work but the ids'."""

    def __init__(
        self, index: int, like: Any, hear: Callable[[int, Any], None], wholes: dict[int, Any]
    ) -> None:
        super().__init__(index, like)
        self._hear, self._wholes = hear, wholes

    def rows(self, ids: jax.Array) -> jax.Array:
        jax.debug.callback(functools.partial(self._hear, self._index), ids)
        return jnp.zeros_like(self._rows_type(ids))

    def whole(self) -> jax.Array:
        self._wholes[self._index] = ()
        return jnp.zeros_like(self._like)


class PulledTable(_Table):
    """Reads rows through a callback, which also works for a lookup inside a loop or a branch."""

    def __init__(
        self, index: int, like: Any, read: Callable[[int, Any], Any], wholes: Mapping[int, Any]
    ) -> None:
        super().__init__(index, like)
        self._read, self._wholes = read, wholes

    def rows(self, ids: jax.Array) -> jax.Array:
        read = functools.partial(self._read, self._index)
        return jax.pure_callback(read, self._rows_type(ids), ids, vmap_method="sequential")

    def whole(self) -> jax.Array:
        return self._wholes[self._index]
