"""What a vocabulary has recorded holds in `apply`, after a restore and in a loaded model."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Vocabulary
from tests.train.vocabularies.test_first_weights import make_trainer

PARAMS = {"items": np.ones(9, "f"), "hours": np.arange(24, dtype="f")}


def predict(params, batch):
    return jaxkv.lookup(params["items"], batch["id"])


def loss_fn(params, batch):
    return -(predict(params, batch) * batch["y"]).sum() + 0 * params["hours"][batch["hour"]].sum()


def batch_of(ids):
    return {"id": ids, "y": np.arange(1.0, 1 + len(ids)), "hour": np.arange(len(ids))}


def appliers(vocabulary, ids, path):
    """Each takes a function and a batch: in training, restored, unpickled and loaded."""
    trainer = make_trainer(vocabulary, loss_fn, jaxkv.sgd(1.0))
    state, _ = trainer.step(trainer.init(PARAMS), batch_of(ids))
    jaxkv.save(path / "run", state)
    plain = make_trainer(Vocabulary(9), loss_fn, jaxkv.sgd(1.0))
    restored = jaxkv.restore(path / "run", plain.template(PARAMS))
    plain.export(path / "model", restored)
    copy = state.replace(vocabularies=pickle.loads(pickle.dumps(state.vocabularies)))
    return [
        lambda fn, batch: trainer.apply(fn, state, batch),
        lambda fn, batch: plain.apply(fn, restored, batch),
        lambda fn, batch: trainer.apply(fn, copy, batch),
        jaxkv.load(path / "model").apply,
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, 3, 4]), ({"padding": None}, [2, 3, 4]), ({"padding": [0, None]}, [2, 0, 4])],
)
def test_padding_is_kept(options, expected, tmp_path):
    for apply in appliers(Vocabulary(9, **options), [-1, 0, 5], tmp_path):
        assert apply(predict, {"id": [-1, 0, 5, None]}).tolist() == [*expected, 0]


@pytest.fixture(scope="module")
def on_integers(tmp_path_factory):
    return appliers(Vocabulary(9), [1, 5, 0], tmp_path_factory.mktemp("integers"))


@pytest.mark.parametrize(
    ("fn", "batch", "words"),
    [
        (predict, {"id": ["5"]}, r"batch\['id'\].*holds text.*are integers"),
        (lambda p, x: p["items"][x["other"]], {"other": [5]}, r"batch\['other'\].*no vocabulary"),
        (lambda p, x: p["items"][x], np.array([5]), "with batch, which no vocabulary maps"),
        (lambda p, x: p["items"][x.astype(int)], np.ones(1), "no vocabulary maps"),
        (lambda p, x: jnp.arange(9.0)[x["id"]] * 2, {"id": [5]}, "cannot prove"),
        (lambda p, x: jnp.asarray(np.arange(9))[x["id"]], {"id": [5]}, "constant array"),
        (lambda p, x: p["hours"][x["id"]], {"id": [5]}, "'hours'.*not among its tables"),
        (lambda p, x: p["items"][np.array([5, 1])], {}, "by their numbers"),
        (lambda p, x: x["id"] == 5, {"id": [5]}, "number of a row"),
        (lambda p, x: jnp.take(p["items"], x["id"], mode="clip"), {"id": [5]}, "clips"),
    ],
)
def test_a_function_that_would_misread_ids_is_refused(fn, batch, words, on_integers):
    for apply in on_integers:
        with pytest.raises((TypeError, ValueError), match=words):
            apply(fn, batch)


def test_other_tables_and_all_rows_may_be_read(on_integers):
    def fn(params, batch):
        return params["hours"][batch["hour"]], jax.lax.top_k(params["items"][:3], 1)[1], batch["id"]

    for apply in on_integers:
        assert np.ravel(apply(fn, {"hour": [7], "id": [5.0]})).tolist() == [7, 2, 1]


def test_padding_has_no_kind_and_a_filled_vocabulary_takes_both(tmp_path):
    trainer = make_trainer(Vocabulary(9), loss_fn)
    state, _ = trainer.fit(
        trainer.init(PARAMS), map(batch_of, [[-1], ["a"], [np.nan]]), progress=False
    )
    assert state.vocabularies["id"].size == 1

    filled, *_ = Vocabulary(9).assign(jaxkv.to_keys([7]))
    for apply in appliers(filled, ["a"], tmp_path):
        assert apply(predict, {"id": [7, "a"]}).tolist() == [1, 2]


def test_an_offloaded_fit_checks_the_kinds_of_batches_that_it_reads_ahead():
    trainer = make_trainer(Vocabulary(9), loss_fn, offload=True)

    with pytest.raises(TypeError, match="holds text") as caught:
        trainer.fit(trainer.init(PARAMS), map(batch_of, [[7], ["7"]]), progress=False)

    assert caught.value.state.step == 1


def test_a_loop_of_ones_own_exports_the_tables_that_it_names(tmp_path):
    keys, unmapped = jaxkv.to_keys([5, 0]), lambda params, rows: params["items"][rows]
    for tables, words in (None, "may be a table.*tables="), (["items"], "no vocabulary maps"):
        vocabulary, rows, is_new = Vocabulary(9, tables=tables, padding=0).assign(keys)
        jaxkv.export(tmp_path, PARAMS, vocabularies={"id": vocabulary})
        with pytest.raises(ValueError, match=words):
            jaxkv.load(tmp_path).apply(unmapped, np.array([5]))

    params, _ = vocabulary.reset(None, PARAMS, None, keys, rows, is_new)

    assert rows.tolist() == [0, -1] and params["hours"].tolist() == [*range(24)]
    assert abs(params["items"][0]) < 0.05 and (params["items"][1:] == 1).all()


def test_rows_may_not_wait_in_the_model_state():
    def loss(params, batch, model_state):
        return params["items"][batch["id"]].sum(), {"model_state": batch["id"]}

    trainer = make_trainer(Vocabulary(9), loss, has_aux=True)
    with pytest.raises(ValueError, match="model state keeps rows"):
        trainer.step(trainer.init(PARAMS, model_state=np.zeros(1, "i")), {"id": ["a"]})
