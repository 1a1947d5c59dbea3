"""An MXNet worker of the hosts benchmark."""

import os
import time

import mxnet as mx

from benchmarks.stores import hosts_inputs as inputs


class Mxnet:
    """Waits for each pull, and leaves each push to MXNet's engine."""

    def __init__(self) -> None:
        self._store = mx.kv.create(os.environ["STORE"])

    def versions(self) -> str:
        return f"mxnet {mx.__version__}"

    def use_optimizer(self) -> None:
        self._store.set_optimizer(mx.optimizer.SGD(learning_rate=inputs.LEARNING_RATE))
        self._store._barrier()

    def load(self, key: int, table_rows: int, num_ids: int | None) -> None:
        rank, shape = self._store.rank, (table_rows, inputs.WIDTH)
        storage = "row_sparse" if num_ids else "default"
        # A row-sparse key must start with all its rows, which `tostype` would drop if zero.
        zeros = mx.nd.zeros(shape)
        every_row = mx.nd.arange(table_rows, dtype="int64")
        first = mx.nd.sparse.row_sparse_array((zeros, every_row), shape) if num_ids else zeros
        self._store.init(key, first)
        self._key, self._count, self._out = key, 0, mx.nd.zeros(shape, stype=storage)
        gradient = mx.nd.array(inputs.gradient(rank, num_ids or table_rows))
        batches = inputs.batches(rank, table_rows, num_ids) if num_ids else []
        self._ids = [mx.nd.array(ids, dtype="int64") for ids in batches]
        rows = [mx.nd.sparse.row_sparse_array((gradient, ids), shape) for ids in self._ids]
        self._gradient, self._grads = gradient, rows

    def run(self, steps: int) -> float:
        store, key, out = self._store, self._key, self._out
        if not self._ids:  # MXNet pulls into the array that was pushed, which spoils it.
            self._grads = [self._gradient.copy()]
        self._finish()
        start = time.perf_counter()
        for count in range(self._count, self._count + steps):
            batch = count % len(self._grads)
            if self._ids:
                store.row_sparse_pull(key, out=out, row_ids=self._ids[batch])
                out.wait_to_read()
                store.push(key, self._grads[batch])
            else:
                store.pushpull(key, self._grads[batch], out=out)
                out.wait_to_read()
        self._finish()
        self._count += steps
        return time.perf_counter() - start

    def read(self, rows: list[int]) -> list[list[float]]:
        if not self._ids:
            self._store.pull(self._key, out=self._out)
            return self._out.asnumpy()[rows].tolist()
        ids = mx.nd.array(rows, dtype="int64")
        self._store.row_sparse_pull(self._key, out=self._out, row_ids=ids)
        return self._out.data.asnumpy().tolist()

    def _finish(self) -> None:
        mx.nd.waitall()
        self._store._barrier()
