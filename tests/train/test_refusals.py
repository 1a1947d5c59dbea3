"""Slips that a trainer names before they cost anything."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxkv

TABLE, IDS = np.ones((5, 2), np.float32), np.arange(4)


def loss_fn(table, ids):
    return table[ids].sum()


def test_a_stock_optimizer_on_sparse_gradients_names_the_remedy():
    trainer = jaxkv.Trainer(loss_fn, optax.adam(0.1))
    with pytest.raises(ValueError, match=r"jaxkv\.adam"):
        trainer.step(trainer.init(TABLE), IDS)


def test_missing_ids_are_named_when_they_make_floats():
    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(0.1))
    with pytest.raises(TypeError, match="missing values"):
        trainer.step(trainer.init(TABLE), pd.Series([1, None], dtype="Int64"))


def test_a_bad_checkpoint_path_is_refused_before_training(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(0.1))
    state = trainer.init(TABLE)
    with pytest.raises(FileExistsError):
        trainer.fit(state, [IDS], checkpoint=tmp_path)
    assert state.step == 0


def test_metrics_for_each_example_are_not_averaged_over_devices():
    store = jaxkv.create("device").set_gradient_compression("2bit")
    trainer = jaxkv.Trainer(
        lambda table, ids: (loss_fn(table, ids), {"ids": ids}),
        jaxkv.sgd(0.1),
        kvstore=store,
        devices=jax.devices()[:2],
        has_aux=True,
    )
    with pytest.raises(ValueError, match="not scalars"):
        trainer.step(trainer.init(TABLE), IDS)
