"""A run of which `checkpoints/version_1_trainer` holds the first five steps, in many files."""

import jax
import numpy as np

import jaxkv

PARAMS = {"table": np.zeros((11, 3), np.float32), "w": np.ones(3, np.float32)}
BATCHES = [{"id": np.array([10**12 + n % 4, n, 7, 2 * n])} for n in range(8)]


def loss_fn(params, batch):
    return ((params["table"][batch["id"]] @ params["w"] - 1) ** 2).mean()


def trainer_on(devices, rows=11):
    return jaxkv.Trainer(
        loss_fn,
        jaxkv.accumulate(jaxkv.adam(0.1), 2),
        devices=jax.devices()[:devices],
        shard=True,
        vocabularies={"id": jaxkv.Vocabulary(rows, min_count=2)},
    )


def trained(trainer, state, batches):
    for batch in batches:
        state, _ = trainer.step(state, batch)
    return state
