"""A model with a table for each of several optimizers, and batches that strain an exchange."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv

ROWS, WIDTH, BATCH = 1003, 3, 258  # 4 devices divide neither the rows nor the batch.

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-5)


def make_params(names, width=WIDTH, dtype="float32"):
    rng = np.random.default_rng(0)
    tables = {name: rng.normal(size=(ROWS, width)).astype(dtype) for name in names}
    return {**tables, "dense": rng.normal(size=width).astype("float32")}


def batch_of(ids):
    ids = np.asarray(ids, np.int32)
    return {"ids": ids, "target": np.cos(np.arange(len(ids), dtype="float32"))}


def hard_batches():
    """A usual batch, one hot id, all ids on one owner, only padding, and a usual one again."""
    rng = np.random.default_rng(1)
    usual = rng.integers(0, ROWS, (2, BATCH))
    one_owner = 4 * (np.arange(BATCH) % (ROWS // 4)) + 2
    return [*map(batch_of, [usual[0], [7] * BATCH, one_owner, [-1] * BATCH, usual[1], usual[0]])]


def loss_fn(params, batch):
    tables = [table for name, table in params.items() if name != "dense"]
    rows = jnp.stack([jaxkv.lookup(x, batch["ids"]).astype(jnp.float32) for x in tables])
    return jnp.sum((rows @ params["dense"] - batch["target"][None]) ** 2) / BATCH


def for_each(optimizers):
    labels = {name: name for name in ["dense", *optimizers]}
    return jaxkv.partition({"dense": jaxkv.adam(0.01), **optimizers}, labels)


def on_one_device(optimizer, params, batches, loss=loss_fn):
    """The weights of a plain loop."""

    @jax.jit
    def step(params, state, batch):
        grads = jaxkv.grad(loss)(jaxkv.current(params, state), batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(optimizer.init)(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return jax.device_get(jax.jit(jaxkv.settle)(params, state)[0])


def make_trainer(optimizer, devices=4, loss=loss_fn, **options):
    return jaxkv.Trainer(loss, optimizer, devices=jax.devices()[:devices], **options)


def stepped(trainer, state, batches):
    for batch in batches:
        state, metrics = trainer.step(state, batch)
        assert not metrics["skipped"]
    return state


def trained(trainer, params, batches):
    return jax.device_get(trainer.params(stepped(trainer, trainer.init(params), batches)))
