"""A jaxkv worker of the hosts benchmark."""

import os
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.stores import hosts_inputs as inputs
from jaxkv.store.servers import start_on_loopback


class Jaxkv:
    """Pulls and pushes eagerly, as the MXNet worker does."""

    def __init__(self) -> None:
        self._store: Any = jaxkv.create(os.environ["STORE"], donate=True)

    def versions(self) -> str:
        return f"jax {jax.__version__}"

    def use_optimizer(self) -> None:
        self._store = self._store.set_optimizer(jaxkv.sgd(inputs.LEARNING_RATE))

    def load(self, key: int, table_rows: int, num_ids: int | None) -> None:
        rank, shape = self._store.rank, (table_rows, inputs.WIDTH)
        self._store = self._store.init(key, np.zeros(shape, np.float32))
        self._key, self._count = key, 0
        gradient = jnp.asarray(inputs.gradient(rank, num_ids or table_rows))
        self._ids = inputs.batches(rank, table_rows, num_ids) if num_ids else []
        self._grads = [jaxkv.RowSparse(ids, gradient, shape) for ids in self._ids] or [gradient]

    def run(self, steps: int) -> float:
        store, key, start = self._store.barrier(), self._key, time.perf_counter()
        for count in range(self._count, self._count + steps):
            batch = count % len(self._grads)
            if self._ids:
                store.row_sparse_pull(key, self._ids[batch]).values.block_until_ready()
                store = store.push(key, self._grads[batch])
            else:
                store, value = store.pushpull(key, self._grads[batch])
                value.block_until_ready()
        self._store, self._count = store.barrier(), self._count + steps
        return time.perf_counter() - start

    def make_trainers(self, table_rows: int, num_ids: int) -> None:
        def loss_fn(table: jax.Array, ids: jax.Array) -> jax.Array:
            return jnp.mean((table[ids] - 1) ** 2)

        self._batches = inputs.batches(self._store.rank, table_rows, num_ids)
        self._runs = {}
        for shard in False, True:
            optimizer = jaxkv.sgd(inputs.LEARNING_RATE)
            trainer = jaxkv.Trainer(loss_fn, optimizer, "dist_sync", shard=shard)
            self._runs[shard] = trainer, trainer.init(lambda: jnp.zeros((table_rows, inputs.WIDTH)))

    def train(self, steps: int, shard: bool) -> float:
        self._store.barrier()
        (trainer, state), start = self._runs[shard], time.perf_counter()
        for count in range(steps):
            state, _ = trainer.step(state, self._batches[count % inputs.NUM_BATCHES])
        self._runs[shard] = trainer, jax.block_until_ready(state)
        return time.perf_counter() - start

    def read(self, rows: list[int]) -> list[list[float]]:
        return self._store.row_sparse_pull(self._key, rows).values.tolist()


class Ray:
    """Keeps the Ray that the workers' server runs on."""

    def start(self) -> str:
        return start_on_loopback()
