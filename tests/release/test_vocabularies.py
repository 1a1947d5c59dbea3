"""What 81e6be5 stored of a run on raw ids opens whole, with -1 as a key and ids of both kinds."""

import numpy as np
import pytest

import jaxkv
from tests.release.stored import assert_recorded
from tests.release.vocabularies import REQUEST, make_params, make_trainer, outcome, predict


@pytest.fixture(scope="module")
def folder(stored):
    return stored / "81e6be5" / "vocabularies"


@pytest.fixture(scope="module")
def trainer():
    return make_trainer()


def restored(trainer, path):
    return jaxkv.restore(path, trainer.template(make_params()))


def test_a_checkpoint_leads_to_the_recorded_weights_also_when_saved_again(
    folder, trainer, tmp_path
):
    jaxkv.save(tmp_path, restored(trainer, folder / "checkpoint"))
    for path in folder / "checkpoint", tmp_path:
        assert_recorded(outcome(trainer, restored(trainer, path)), folder / "outcome.npz")


def test_an_export_serves_the_same_rows_also_when_made_again(folder, trainer, tmp_path):
    trainer.export(tmp_path, restored(trainer, folder / "checkpoint"))
    for model in map(jaxkv.load, [folder / "model.safetensors", tmp_path]):
        with np.load(folder / "outcome.npz") as recorded:
            np.testing.assert_allclose(model.apply(predict, REQUEST), recorded["scores"], atol=1e-6)
        assert model.vocabularies["user"].find([-1, None]).tolist() == [0, -1]
        with pytest.raises(ValueError, match="no vocabulary maps"):
            model.apply(lambda params, rows: params["items"][rows], np.array([1]))


def test_minus_one_is_padding_where_it_was_no_key(folder, trainer):
    batch = {"user": [-1], "item": [17], "tag": [-1], "y": [0.0]}

    _, metrics = trainer.step(restored(trainer, folder / "checkpoint"), batch)

    assert metrics["tag/admitted"] == 0


def test_its_tables_are_refused_without_their_vocabularies(folder):
    with pytest.raises(ValueError, match="belong to no id"):
        jaxkv.restore(folder / "checkpoint", {"params": make_params()}, partial=True)
