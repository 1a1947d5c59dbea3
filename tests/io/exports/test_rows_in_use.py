"""An export leaves out the rows of a vocabulary's tables that are not in use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv

ROWS, IDS = 50_000, np.arange(100) << 40


def predict(params, batch):
    return params["table"][batch["id"]].sum(1) * params["gain"][batch["id"]]


def test_a_trainers_export_is_small_and_has_every_number(tmp_path):
    def loss_fn(params, batch):
        return jnp.sum((predict(params, batch) - 1) ** 2)

    options = {"vocabularies": {"id": jaxkv.Vocabulary(ROWS)}, "devices": jax.devices()[:1]}
    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(0.1), **options)
    table = np.random.default_rng(0).normal(size=(ROWS, 8)).astype("f")
    state, _ = trainer.step(trainer.init({"table": table, "gain": np.ones(ROWS, "f")}), {"id": IDS})
    trainer.export(path := tmp_path / "model", state)
    model, request = jaxkv.load(path), {"id": [*IDS[::9], 5, -1]}

    assert path.stat().st_size < 100 * (9 * 4 + 12) + 3000
    np.testing.assert_equal(model.params(), jax.device_get(trainer.params(state)))
    np.testing.assert_array_equal(
        *(x["id"].find(jaxkv.to_keys(IDS)) for x in (model.vocabularies, state.vocabularies))
    )
    np.testing.assert_allclose(
        model.apply(predict, request), trainer.apply(predict, state, request), 1e-6
    )

    params = jax.tree.map(np.array, trainer.params(state))
    params["table"][700] = 3  # As when the loss draws this row as a negative.
    trainer.export(path, trainer.set_params(state, params))
    np.testing.assert_equal(jaxkv.load(path).params(), params)
    assert path.stat().st_size < 30_000


@pytest.mark.parametrize(
    ("size", "rows", "tables", "dropped"),
    [
        (100, ROWS, ["table"], slice(100, -1)),
        (100, ROWS, None, slice(0)),
        (0, ROWS, ["table"], slice(0)),
        (100, ROWS - 5, ["table"], slice(0)),
    ],
    ids=["declared", "undeclared", "no keys", "a longer table"],
)
def test_a_loop_of_ones_own_loses_only_rows_that_are_declared_unused(
    tmp_path, size, rows, tables, dropped
):
    table = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("f")
    vocabulary = jaxkv.Vocabulary(rows, tables=tables).assign(jaxkv.to_keys(IDS[:size]))[0]
    jaxkv.export(path := tmp_path / "model", {"table": table}, vocabularies={"id": vocabulary})
    table[dropped] = 0

    np.testing.assert_array_equal(jaxkv.load(path).params()["table"], table)
    assert path.stat().st_size < 1.01 * 16 * table.any(1).sum() + 12 * size + 2000


def test_a_trainer_that_has_not_stepped_loses_no_number(tmp_path):
    table = np.random.default_rng(0).normal(size=(200, 4)).astype("f")
    vocabularies = {"id": jaxkv.Vocabulary.from_keys(IDS, 200, tables=["table"])}
    trainer = jaxkv.Trainer(None, jaxkv.sgd(0.1), vocabularies=vocabularies)
    trainer.export(tmp_path, trainer.init({"table": table}))

    np.testing.assert_array_equal(jaxkv.load(tmp_path).params()["table"], table)
