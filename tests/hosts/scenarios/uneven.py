"""Batches of changing sizes and batches that are wasted, on synchronous workers and on servers."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from jaxkv.core.tracing import _program_cache
from tests.hosts.model import failure_of

ROWS = 12_001
BATCHES = [np.random.default_rng(n).integers(ROWS, size=n) for n in (4, 4, 9000, 4, 9000, 4, 6)]


def loss_fn(table, ids):
    return jnp.sum((jaxkv.lookup(table, ids.astype(jnp.int32)) - 1) ** 2)


def _fit(store, batches, **options):
    optimizer = jaxkv.accumulate(jaxkv.adagrad(0.1), 2)
    trainer = jaxkv.Trainer(loss_fn, optimizer, store, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state, _ = trainer.fit(trainer.init(np.zeros(ROWS, "f")), batches, progress=False)
        weights = trainer.params(state)
        refusal = failure_of(trainer.step, state, np.array([1, np.nan]))
        trainer.fit(state, [np.array([1, 2]), np.array([1, ROWS])], progress=False)
    return weights, [refusal, *(str(warning.message) for warning in caught)]


def synchronous(rank, directory):
    _program_cache.MOST_PROGRAMS = 1 + rank  # So the workers compile again at different steps.
    return _fit("dist_sync", [np.split(ids, 2)[rank] for ids in BATCHES], shard=True)


def on_a_server(rank, directory):
    return _fit("dist_async", BATCHES)


def by_place(rank, directory):
    def freeze_row_0(grads, _):
        grad = grads["w"]
        return {"w": grad.retain([1, 2, 3]) if isinstance(grad, jaxkv.RowSparse) else grad}

    kv = jaxkv.create("dist_async", num_servers=2).init("w", np.zeros(4, "f"))
    rolling = optax.stateless(lambda grads, _: {"w": jnp.roll(grads["w"], 1)})
    dense = failure_of(kv.set_optimizer, rolling)
    kv = kv.set_optimizer(optax.stateless(freeze_row_0))
    sparse = failure_of(kv.push, "w", jaxkv.RowSparse([0, 1], np.ones(2, "f"), (4,)))
    return dense, sparse, kv.push("w", np.arange(4, dtype="f")).pull("w")
