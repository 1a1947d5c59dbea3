"""Telling an edit of the script from a change that was made while training.

`optax.inject_hyperparams` keeps its settings in the state, where a checkpoint's would hide those of
the script. So a state also has a checksum of each value that its optimizer was made with.
"""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import as_bytes
from jaxkv.distributed import placed_like
from jaxkv.distributed.streams import HostLeaf, to_host
from jaxkv.optim.state import injected, with_injected
from jaxkv.tables import Table

_UNKNOWN = 0


class InjectedSettings:
    """The injected values that a table's optimizer starts with.

    Attributes:
        checksums: A checksum of each value, or None if there are none.
    """

    def __init__(self, table: Table) -> None:
        def first_values() -> list[jax.Array]:  # XLA drops the arrays.
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), table.types)
            return injected(table.policy.init(zeros))

        self._table, has_any = table, bool(injected(table.arrays()[1]))
        self._values = jax.device_get(jax.jit(first_values)()) if has_any else []
        sums = [zlib.crc32(as_bytes(x, np.float32).data) or 1 for x in self._values]
        self.checksums = np.array(sums, np.uint32) if sums else None

    def with_edits(self, recorded: Any) -> Table:
        """The table with each value that differs from the one that its run was made with."""
        if self.checksums is None or len(recorded) != len(self.checksums):
            return self._table
        before = to_host(recorded)
        edited = np.flatnonzero((before != _UNKNOWN) & (before != self.checksums)).tolist()
        change = functools.partial(with_injected, values={i: self._values[i] for i in edited})
        return self._table.with_opt_state(change) if edited else self._table


class SavedSettings(HostLeaf):
    """`TrainState.settings`. With a checkpoint that has none, no value counts as edited."""

    dtype, optional = np.dtype(np.uint32), True

    def __init__(self, array: Any) -> None:
        self._array, self.shape = array, array.shape

    def to_host(self) -> np.ndarray:
        return to_host(self._array)

    def from_host(self, saved: np.ndarray) -> Any:
        return placed_like(saved, self._array)

    def missing(self, checkpoint_id: str) -> Any:
        return self.from_host(np.full(self.shape, _UNKNOWN, self.dtype))
