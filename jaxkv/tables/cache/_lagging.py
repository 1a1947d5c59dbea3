"""Keeping the rows that stay at home from outliving the history of `sparse_mode="catch_up"`.

A step's own sweep reaches only the slots. So now and then, the rows that have lagged for long catch
up at home. That is the same work as the sweep of a whole table, in fewer turns.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import flatten
from jaxkv.distributed import capacity_for, chunk_bounds
from jaxkv.optim.catch_up import SWEEP_STEPS, Backlog, Lag, settle
from jaxkv.sparse import MAX_ROWS, put_rows, take_rows
from jaxkv.tables import LocalTable

# No row lags by more than `SWEEP_STEPS`, so a run without a cache can take over at any step.
SWEEP_INTERVAL = SWEEP_STEPS // 4


@dataclasses.dataclass(frozen=True)
class CatchUp:
    """Brings some distinct rows of a table up to date.

    Attributes:
        name: The table's.
        indices: The numbers of the leaves that go by its rows.
    """

    name: str
    indices: tuple[int, ...]

    def __call__(self, table: LocalTable, ids: jax.Array) -> tuple[LocalTable, None]:
        leaves, structure = flatten(table.arrays())
        few = [take_rows(x, ids) if i in self.indices else x for i, x in enumerate(leaves)]
        settled = jax.tree.leaves(settle(*structure.unflatten(few)))
        for last_step, now in _clocks(structure).items():
            settled[last_step] = jnp.full_like(settled[last_step], leaves[now])
        for index in self.indices:
            if settled[index] is not few[index]:
                leaves[index] = put_rows(leaves[index], ids, settled[index])
        return table.with_arrays(*structure.unflatten(leaves)), None


def overdue_rows(
    leaves: list[Any], structure: Any, owners: Mapping[int, str]
) -> Iterator[tuple[CatchUp, np.ndarray]]:
    """The rows that would lag too far by the next turn, a few at a time and with padding."""
    for last_step, now in _clocks(structure).items():
        if last_step not in owners:
            continue
        name = owners[last_step]
        indices = tuple(index for index, owner in owners.items() if owner == name)
        lags = np.asarray(leaves[now]) - np.asarray(leaves[last_step])
        ids = np.flatnonzero(lags > SWEEP_STEPS - SWEEP_INTERVAL).astype(np.int32)
        _, size = chunk_bounds(leaves[indices[0]])[0]
        size = min(size, capacity_for(max(len(ids), 1), sizes_per_doubling=1))
        for start in range(0, len(ids), size):
            own = ids[start : start + size]
            yield (
                CatchUp(name, indices),
                np.pad(own, (0, size - len(own)), constant_values=MAX_ROWS),
            )


def _clocks(structure: Any) -> dict[int, Any]:
    """By the number of each leaf that has rows' last steps, that of the present step."""
    numbered = structure.unflatten(range(structure.num_leaves))
    return {
        lag.last_step: node.history.now
        for node in jax.tree.leaves(numbered, lambda node: isinstance(node, Backlog))
        if isinstance(node, Backlog)
        for lag in jax.tree.leaves(node.lags, lambda node: isinstance(node, Lag))
    }
