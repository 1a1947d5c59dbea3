"""Restoring only some of what was saved."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import restore, save

PARAMS = {
    "table": np.ones((9, 2), np.float32),
    "w": np.ones(2, np.float32),
    "bias": np.ones(9, "f"),
}
BATCHES = [
    dict.fromkeys(["id", "other", "third"], np.array(ids)) for ids in ([5, 3], [3, 7], [1, 1])
]


def loss_fn(params, batch):
    rows = params["table"][batch["id"]] + params["table"][batch["other"]]
    return ((rows @ params["w"]) ** 2 + params["bias"][batch["third"]]).sum()


def saved(path, optimizer, **options):
    trainer = jaxkv.Trainer(loss_fn, optimizer, devices=jax.devices()[:2], **options)
    return trainer, trainer.fit(trainer.init(PARAMS), BATCHES, checkpoint=path, progress=False)[0]


def test_only_the_named_leaves_are_read(tmp_path):
    trainer, state = saved(tmp_path, jaxkv.adam(0.1), shard=True)
    names = list(jaxkv.io.storage.read_index(tmp_path).arrays)
    for file in tmp_path.glob("*/*/c*"):
        if not names[int(file.parent.name)].startswith("['params']"):
            file.unlink()

    for like in PARAMS, jax.eval_shape(lambda: PARAMS):
        weights = restore(tmp_path, like={"params": like}, partial=True)["params"]
        jax.tree.map(np.testing.assert_array_equal, weights, trainer.params(state))
    with pytest.raises(ValueError, match="is damaged"):
        restore(tmp_path, like=trainer.template(PARAMS))


@pytest.mark.slow
def test_another_optimizer_goes_on_with_the_weights_and_the_vocabulary(tmp_path):
    vocabularies = {("id", "other"): jaxkv.Vocabulary(9), "third": jaxkv.Vocabulary(9)}
    trainer, state = saved(tmp_path, jaxkv.adam(0.1), vocabularies=vocabularies)
    found = restore(tmp_path, {"params": PARAMS, "vocabularies": vocabularies}, partial=True)
    tuner = jaxkv.Trainer(loss_fn, jaxkv.sgd(0.1), vocabularies=found["vocabularies"])

    _, metrics = tuner.step(tuner.init(found["params"]), BATCHES[1])

    assert metrics["id/admitted"] == 0
    assert float(metrics["loss"]) == pytest.approx(
        float(trainer.apply(loss_fn, state, BATCHES[1])), 1e-6
    )


def test_a_table_is_refused_without_its_own_vocabulary(tmp_path):
    vocabularies = {("id", "other"): jaxkv.Vocabulary(9), "third": jaxkv.Vocabulary(9)}
    saved(tmp_path, jaxkv.sgd(0.1), vocabularies=vocabularies)
    third = {"vocabularies": {"third": vocabularies["third"]}}

    for rest in {}, third:
        with pytest.raises(ValueError, match=r"table of \['vocabularies'\]\['(id|third)'\]"):
            restore(tmp_path, {"params": PARAMS} | rest, partial=True)
    some = {"params": {name: PARAMS[name] for name in ("bias", "w")}}
    assert set(restore(tmp_path, some | third, partial=True)["params"]) == {"bias", "w"}


def test_a_leaf_that_was_not_saved_is_refused(tmp_path):
    save(tmp_path, {"params": PARAMS, "step": 1})
    with pytest.raises(ValueError, match=r"(?s)\['w'\]: in the template.*like.*\['params'\]\['w"):
        restore(tmp_path, like=PARAMS, partial=True)
    with pytest.raises(ValueError, match="but a function or the like in the template"):
        restore(tmp_path, like={"params": lambda: PARAMS}, partial=True)
    assert restore(tmp_path, like={"params": {"rate": 0.5}}, partial=True)["params"]["rate"] == 0.5
    with pytest.raises(ValueError, match="pass partial=True"):
        restore(tmp_path, like={"params": PARAMS})


@pytest.mark.slow
def test_rows_that_have_yet_to_catch_up_are_refused(tmp_path):
    trainer, state = saved(tmp_path, jaxkv.adam(0.1, sparse_mode="catch_up"))
    with pytest.raises(ValueError, match=r"\['params'\]\['(table|bias)'\].*out of date.*settle"):
        restore(tmp_path, like={"params": PARAMS}, partial=True)
    dense = restore(tmp_path, like={"params": {"w": PARAMS["w"]}}, partial=True)["params"]
    np.testing.assert_array_equal(dense["w"], trainer.params(state)["w"])

    save(tmp_path, jaxkv.settle(*state.table.arrays()))
    (weights,) = restore(tmp_path, like=(PARAMS,), partial=True)
    np.testing.assert_allclose(weights["table"], trainer.params(state)["table"], rtol=1e-6)
