"""jaxkv's side of the store benchmark."""

import jax
import numpy as np

import jaxkv
from benchmarks.contenders.base import LEARNING_RATE, Contender, Step
from benchmarks.stores.kvstore_inputs import dense_gradient, device_ids
from benchmarks.workloads import Problem


class _StoreStep(Step):
    def __init__(self, problem: Problem, rule: str, sparse: bool, count: int) -> None:
        (table,), devices = problem.initial_tables(), jax.devices()[:count]
        optimizer = getattr(jaxkv, rule)(LEARNING_RATE)
        self._store = jaxkv.create("device", optimizer=optimizer, donate=True).init(0, table)
        self._sparse, self._pulled = sparse, None
        if not sparse:
            self._grads = [[jax.device_put(dense_gradient(problem), d) for d in devices]]
            return
        size = problem.ids.shape[-1] // count
        rows = [jax.device_put(problem.targets[0, :size], device) for device in devices]
        # Padded to one size, or each batch would be compiled anew.
        self._ids = [
            [
                jax.device_put(np.pad(ids, (0, size - len(ids)), constant_values=-1), device)
                for ids, device in zip(batch, devices, strict=True)
            ]
            for batch in device_ids(problem, count)
        ]
        self._grads = [
            [jaxkv.RowSparse(*pair, table.shape) for pair in zip(batch, rows, strict=True)]
            for batch in self._ids
        ]

    def __call__(self, batch: int) -> None:
        grads = self._grads[batch % len(self._grads)]
        self._store = self._store.push(0, grads)
        if self._sparse:
            ids = self._ids[(batch + 1) % len(self._ids)]
            self._pulled = self._store.row_sparse_pull(0, ids, out=grads)
        else:
            self._pulled = self._store.pull(0, out=grads)

    def tables(self) -> list[np.ndarray]:
        return [np.asarray(self._store.pull(0))]

    def wait(self) -> None:
        jax.block_until_ready((self._store, self._pulled))


class Jaxkv(Contender):
    """Eager calls on a donating "device" store."""

    def versions(self) -> str:
        return f"jax {jax.__version__}"

    def build(self, problem: Problem, rule: str, sparse: bool, count: int) -> Step:
        return _StoreStep(problem, rule, sparse, count)
