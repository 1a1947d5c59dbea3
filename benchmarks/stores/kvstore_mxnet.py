"""MXNet's side of the store benchmark."""

import mxnet as mx
import numpy as np

from benchmarks.contenders.base import LEARNING_RATE, Contender, Step
from benchmarks.stores.kvstore_inputs import dense_gradient, device_ids
from benchmarks.workloads import Problem


class _StoreStep(Step):
    def __init__(self, problem: Problem, rule: str, sparse: bool, count: int) -> None:
        (table,), devices = problem.initial_tables(), [mx.cpu(i) for i in range(count)]
        storage = "row_sparse" if sparse else "default"
        self._store = mx.kv.create("device")
        self._store.init(0, mx.nd.array(table).tostype(storage))
        self._store.set_optimizer(mx.optimizer.create(rule, learning_rate=LEARNING_RATE))
        self._sparse, self._shape = sparse, table.shape
        self._outs = [mx.nd.zeros(table.shape, device, stype=storage) for device in devices]
        if not sparse:
            self._grads = [[mx.nd.array(dense_gradient(problem), device) for device in devices]]
            return
        self._ids, self._grads = [], []
        for batch in device_ids(problem, count):
            shares = list(zip(batch, devices, strict=True))
            self._ids.append([mx.nd.array(ids, device, "int64") for ids, device in shares])
            self._grads.append(
                [
                    mx.nd.sparse.row_sparse_array(
                        (problem.targets[0, : len(ids)], ids), table.shape, device
                    )
                    for ids, device in shares
                ]
            )

    def __call__(self, batch: int) -> None:
        self._store.push(0, self._grads[batch % len(self._grads)])
        if self._sparse:
            ids = self._ids[(batch + 1) % len(self._ids)]
            self._store.row_sparse_pull(0, out=self._outs, row_ids=ids)
        else:
            self._store.pull(0, out=self._outs)

    def tables(self) -> list[np.ndarray]:
        table = mx.nd.zeros(self._shape)
        self._store.pull(0, out=table, ignore_sparse=False)
        return [table.asnumpy()]

    def wait(self) -> None:
        mx.nd.waitall()


class Mxnet(Contender):
    """The "device" store, with lazy updates of a row-sparse key."""

    def versions(self) -> str:
        return f"mxnet {mx.__version__}"

    def build(self, problem: Problem, rule: str, sparse: bool, count: int) -> Step:
        return _StoreStep(problem, rule, sparse, count)
