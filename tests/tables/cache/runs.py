"""Runs that are drawn from a seed, with ids that keep a small cache evicting."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv

DEVICE = jax.devices()[1]  # The first one stands for the host.
ROWS = {"users": 701, "items": 409}


def clipped(optimizer):
    return optax.chain(jaxkv.clip_by_global_norm(0.5), optimizer)


# By name, the optimizer and the type of the tables.
OPTIMIZERS = {
    "clipped": (clipped(jaxkv.rowwise_adam(0.05)), "float32"),
    "accumulating": (jaxkv.apply_if_finite(jaxkv.accumulate(jaxkv.lamb(0.05), 3), 3), "float32"),
    "catching up": (
        jaxkv.sgd(0.05, momentum=0.9, weight_decay=0.1, sparse_mode="catch_up"),
        "float32",
    ),
    "catching up accumulated": (
        jaxkv.accumulate(clipped(jaxkv.adamw(0.05, sparse_mode="catch_up")), 2),
        "float32",
    ),
    "averaging": (jaxkv.ema(jaxkv.lazy(optax.yogi(0.05)), 0.5), "float32"),
    "noisy": (jaxkv.sgld(0.01), "float32"),
    "masters": (jaxkv.adam(0.05), "bfloat16"),
    "rounded at random": (
        jaxkv.sgd(0.05, multi_precision="stochastic"),
        "bfloat16",
    ),
}


def make_params(rng, dtype="float32"):
    width = int(rng.integers(2, 9))
    tables = {name: rng.normal(size=(rows, width)) for name, rows in ROWS.items()}
    tables = {name: table.astype(jnp.dtype(dtype)) for name, table in tables.items()}
    return {**tables, "dense": rng.normal(size=width).astype("f"), "bias": np.float32(0)}


def make_batches(rng, count=14):
    """Skewed ids, and bags with padding. One batch has a NaN, so its step is skipped."""
    size, spoilt = int(rng.integers(8, 20)), rng.integers(count)

    def ids(name, *shape):
        return (ROWS[name] * rng.random(shape) ** 3).astype(np.int32)

    def batch(number):
        items = np.where(rng.random((size, 3)) < 0.2, -1, ids("items", size, 3))
        target = rng.normal(size=size).astype("f") * (np.nan if number == spoilt else 1)
        return {"user": ids("users", size), "items": items, "target": target}

    return list(map(batch, range(count)))


def predict(params, batch):
    users = params["users"][batch["user"]].astype(jnp.float32)
    items = jaxkv.embedding_bag(params["items"], batch["items"]).astype(jnp.float32)
    return (users * items) @ params["dense"] + params["bias"]


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch) - batch["target"]) ** 2) / 10


def make_trainer(optimizer, loss=loss_fn, devices=(DEVICE,), **options):
    return jaxkv.Trainer(loss, optimizer, devices=devices, **options)


def stepped(trainer, state, batches):
    for batch in batches:
        state, _ = trainer.step(state, batch)
    return state
