"""An export scores as its trainer does, from wherever the tables are kept."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.distributed import _chunks
from tests.train.vocabularies import stream

PLACEMENTS = {
    "one device": lambda folder: {},
    "sharded and packed": lambda folder: {
        "devices": jax.devices()[:3],
        "shard": True,
        "pack": True,
    },
    "in files": lambda folder: {"offload": folder},
}
PARAMS = {"table": np.random.default_rng(0).normal(size=(41, 5)).astype("f"), "offset": 0.5}


def loss_fn(params, ids):
    return ((params["table"][ids] + params["offset"]) ** 2).sum()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["lazy", "catch_up"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_it_holds_the_weights_brought_up_to_date(tmp_path, monkeypatch, placement, mode):
    options = {"devices": jax.devices()[:1]} | PLACEMENTS[placement](tmp_path / "rows")
    optimizer = jaxkv.sgd(0.1, weight_decay=0.5, sparse_mode=mode)
    trainer = jaxkv.Trainer(loss_fn, optimizer, **options)
    state, _ = trainer.fit(trainer.init(PARAMS), np.arange(9).reshape(3, 3), progress=False)
    expected = trainer.params(state)
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 300)

    trainer.export(tmp_path, state)
    found = jaxkv.load(tmp_path).params()
    trainer.export(tmp_path, state, quantize="int8")

    for name in PARAMS:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)
    assert np.array_equal(found["table"][20], PARAMS["table"][20]) == (mode == "lazy")
    assert jaxkv.load(tmp_path).quantized == {"['table']": "int8"}
    assert not state.is_consumed


@pytest.mark.slow
def test_raw_ids_score_as_in_the_trainer(tmp_path):
    trainer, (*batches, unseen) = stream.make_trainer(jaxkv.sgd(0.1)), stream.make_batches(4)
    state, _ = trainer.fit(trainer.init(stream.make_params()), batches, progress=False)
    trainer.export(tmp_path / "model", state)

    scores = jaxkv.load(tmp_path / "model").apply(stream.predict, unseen)

    np.testing.assert_allclose(scores, trainer.apply(stream.predict, state, unseen), rtol=1e-5)
    assert len(np.unique(scores)) > 3

    def by_other_columns(params, batch):
        hidden = params["users"][batch["user"]] @ params["mix"]
        return hidden[batch["position"]] + (2 * params["items"])[batch["candidate"]]

    request = {"user": ["a", "b"], "position": [0, 1], "candidate": [1, 2]}
    with pytest.raises(ValueError, match=r"vocabulary 'item'.*batch\['candidate'\], which no"):
        jaxkv.load(tmp_path / "model").apply(by_other_columns, request)


def test_a_restored_state_is_quantized_as_it_was_before(tmp_path):
    def exported(name, trainer, state):
        trainer.export(tmp_path / name, state, "int8")
        assert jaxkv.load(tmp_path / name).quantized == {"['table']": "int8"}
        return (tmp_path / name).read_bytes()

    first, second = (jaxkv.Trainer(loss_fn, jaxkv.sgd(0.1), None) for _ in range(2))
    state, _ = first.fit(first.init(PARAMS), [np.arange(4)], checkpoint=tmp_path / "run")
    restored = jax.tree.map(
        jax.numpy.copy, jaxkv.restore(tmp_path / "run", second.template(PARAMS))
    )

    assert jax.tree.structure(restored) == jax.tree.structure(second.template(PARAMS))
    assert exported("second", second, restored) == exported("first", first, state)
