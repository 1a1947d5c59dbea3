"""The least that a step in XLA must do: read the rows that its rule needs, and write them back."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders.base import Contender, Step
from benchmarks.workloads import Problem

# How many arrays a rule has of the table's shape, and how many with one number a row.
_ARRAYS = {"adam": (3, 0), "adagrad": (2, 0), "rowwise_adagrad": (1, 1), "sgd": (1, 0)}


class _FloorStep(Step):
    def __init__(self, problem: Problem, rule: str) -> None:
        wide, narrow = _ARRAYS[rule]
        width = problem.initial_rows.shape[1]
        distinct = np.full_like(problem.ids, problem.rows.max())  # Past the end, and so dropped.
        for batch, table in np.ndindex(problem.ids.shape[:2]):
            ids = problem.ids[batch, table]
            first = np.sort(np.unique(ids, return_index=True)[1])  # In the order that they come.
            distinct[batch, table, : len(first)] = ids[first]
        most = (distinct < problem.rows.max()).sum(-1).max(0)
        self._ids = jax.device_put(list(distinct))

        def touch(arrays: list[list[jax.Array]], ids: jax.Array) -> list[list[jax.Array]]:
            return [
                [array.at[ids[table, :count]].add(1.0, mode="drop") for array in own]
                for table, (own, count) in enumerate(zip(arrays, most, strict=True))
            ]

        self._touch = jax.jit(touch, donate_argnums=0)
        shapes = [[(rows, width)] * wide + [(rows,)] * narrow for rows in problem.rows]
        self._arrays = jax.jit(lambda: [[jnp.ones(shape) for shape in own] for own in shapes])()

    def __call__(self, batch: int) -> None:
        self._arrays = self._touch(self._arrays, self._ids[batch])

    def tables(self) -> list[np.ndarray]:
        return [np.asarray(own[0]) for own in self._arrays]

    def wait(self) -> None:
        jax.block_until_ready(self._arrays)


class Floor(Contender):
    """Adds one to each distinct row, with no lookup, no merging and no rule."""

    def versions(self) -> str:
        return f"jax {jax.__version__}"

    def build(self, problem: Problem, rule: str) -> Step:
        return _FloorStep(problem, rule)
