"""XLA finds a way to every layout that a step asks for, and so has nothing to warn of."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv


def loss_fn(table, batch):
    return jnp.sum(table[batch["item"]] * table[batch["history"]].sum(1))


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_columns_that_share_a_vocabulary_are_not_rematerialized(capfd, shard):
    vocabularies = {("item", "history"): jaxkv.Vocabulary(100)}
    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(0.1), vocabularies=vocabularies, shard=shard)
    batch = {"item": np.arange(8), "history": np.arange(32).reshape(8, 4)}

    state, metrics = trainer.step(trainer.init(jnp.zeros((100, 8))), batch)
    trainer.apply(loss_fn, state, batch)

    assert metrics["item/rows_in_use"] == 32
    assert capfd.readouterr().err == ""


def test_offloaded_rows_are_not_either(capfd):
    trainer = jaxkv.Trainer(lambda table, ids: table[ids].sum(), jaxkv.sgd(0.1), offload=True)

    trainer.step(trainer.init(np.zeros((100, 8), np.float32)), np.arange(8))

    assert capfd.readouterr().err == ""
