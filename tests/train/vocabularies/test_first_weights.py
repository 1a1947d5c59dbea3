"""What a new id's row starts as, what no id's row holds, and that trained rows are kept."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import Vocabulary

RNG, slow = np.random.default_rng(0), pytest.mark.slow
PLACEMENTS = [
    {},
    pytest.param({"devices": 4, "shard": True}, marks=slow),
    pytest.param({"devices": 2, "shard": True, "pack": True}, marks=slow),
    pytest.param({"offload": True}, marks=slow),
    pytest.param({"offload": "files"}, marks=slow),
]
initializers = jax.nn.initializers


def read_all(params, batch):
    return sum(table[batch["id"]].sum() for table in jax.tree.leaves(params))


def make_trainer(vocabulary, loss=read_all, optimizer=None, devices=1, **options):
    options |= {"vocabularies": {"id": vocabulary}, "devices": jax.devices()[:devices]}
    return jaxkv.Trainer(loss, optimizer or jaxkv.sgd(0.0), **options)


@pytest.fixture(params=PLACEMENTS, ids=str)
def placement(request, tmp_path):
    is_in_files = request.param.get("offload") == "files"
    return {"offload": tmp_path / "files"} if is_in_files else request.param


def test_new_rows_are_like_the_models_and_the_others_are_blank(placement, tmp_path):
    def make_params(rows=30_000):
        random = 2 + 0.5 * np.random.default_rng(0).normal(size=(rows, 4)).astype("f")
        return {"gain": np.ones(rows, "f"), "random": random, "zeros": np.zeros((rows, 4), "f")}

    params = make_params()
    trainer = make_trainer(Vocabulary(30_000), optimizer=jaxkv.adam(0.0), **placement)
    state, _ = trainer.step(trainer.init(params), {"id": np.arange(500)})
    jaxkv.save(tmp_path / "run", state)
    del state  # It holds the folder of an offloaded run.
    trainer = make_trainer(Vocabulary(40_000), optimizer=jaxkv.adam(0.0), **placement)
    state = jaxkv.restore(tmp_path / "run", trainer.template(make_params(40_000)), grow=True)
    assert not np.any(trainer.params(state)["random"][500:-1])

    found = trainer.params(trainer.step(state, {"id": np.arange(500, 1000)})[0])

    assert (found["gain"] == 1).all()
    for rows in slice(500), slice(500, 1000):
        random, small = found["random"][rows], found["zeros"][rows]
        measures = [random.mean(), random.std(), small.std()]
        np.testing.assert_allclose(measures, [2, 0.5, 0.01], rtol=0.06)
    assert not found["random"][1000:-1].any() and not found["zeros"][1000:].any()
    np.testing.assert_array_equal(found["random"][-1], params["random"][-1])


def test_a_keys_first_weights_never_change():
    own = [initializers.normal(1.0), initializers.glorot_normal(), initializers.uniform(1.0)]
    vocabulary = Vocabulary(3001, initializer=dict(zip("abc", own, strict=True)))
    keys, params = jaxkv.to_keys([2**40, 5]), {k: np.zeros((3001, 64), "f") for k in "abc"}

    found, _ = vocabulary.reset(None, params, None, keys, *vocabulary.assign(keys)[1:])

    expected = [[-0.3517469, 1.731134], [-0.04310367, -0.01355305], [0.2781157, 0.06369054]]
    np.testing.assert_allclose([found[k][0, :2] for k in "abc"], expected, rtol=1e-5)


def test_one_row_that_differs_is_not_missed():
    table = np.zeros((100_000, 4), "f")
    table[77_777] = 9
    trainer = make_trainer(Vocabulary(100_000))

    found = trainer.params(trainer.step(trainer.init(table), {"id": ["a"]})[0])

    assert not found[1:].any() and found[0].any()


def test_initializers_go_by_table_and_take_their_fans_from_it():
    glorot, params = initializers.glorot_normal(), {k: np.ones((4000, 8), "f") for k in "abc"}
    vocabulary = Vocabulary(4000, initializer={"a": glorot, "b": initializers.constant(3)})
    trainer, keys = make_trainer(vocabulary), jaxkv.to_keys(np.arange(500))

    found = trainer.params(trainer.step(trainer.init(params), {"id": keys})[0])
    own, _ = vocabulary.reset(None, params, None, keys, *vocabulary.assign(keys)[1:])

    assert found["a"][:500].std() == pytest.approx((2 / 4008) ** 0.5, rel=0.05)
    assert (found["b"][:500] == 3).all() and (found["c"] == 1).all()
    np.testing.assert_allclose(own["a"][:500], found["a"][:500], rtol=1e-5)
    assert own["c"][:500].std() == pytest.approx(0.01, rel=0.05)


def test_a_row_of_the_model_state_starts_afresh_unless_the_step_is_skipped(placement, tmp_path):
    def loss(table, batch, model_state):
        totals = model_state["spent"].at[batch["id"]].add(batch["spent"])
        before = model_state["spent"][batch["id"]].sum()
        aux = {"before": before, "model_state": {"spent": totals}}
        return (table[batch["id"]] * batch["spent"]).sum(), aux

    trainer = make_trainer(Vocabulary(3), loss, has_aux=True, **placement)
    state = trainer.init(np.zeros(3, "f"), model_state={"spent": np.zeros(3, "f")})
    seen = []
    for name, spent in [("a", 1), ("b", 2), ("c", np.nan), ("a", 3), ("d", 4), ("a", 0)]:
        state, metrics = trainer.step(state, {"id": [name], "spent": np.float32([spent])})
        seen.append(float(metrics["before"]))

    assert seen == [0, 0, 0, 1, 0, 4]
    trainer.export(tmp_path / "model", state)
    model = jaxkv.load(tmp_path / "model")
    totals = lambda _, batch: jnp.asarray(model.model_state["spent"])[batch["id"]]  # noqa: E731
    assert model.apply(totals, {"id": ["a", "d", "b"]}).tolist() == [4, 4, 0]


WORDS, PRETRAINED = ["b", "é", "a"], np.float32([5, 6, 7, 0, 0, 9])


def test_pretrained_rows_are_kept_whatever_min_count_is(placement):
    trainer = make_trainer(Vocabulary.from_keys(WORDS, 6, min_count=2), **placement)

    state, _ = trainer.step(trainer.init(PRETRAINED), {"id": ["a", "new", "new", "b"]})

    found = trainer.apply(lambda t, x: t[x["id"]], state, {"id": [*WORDS, "other", "new"]})
    assert found[:4].tolist() == [5, 6, 7, 9] and 0 < abs(found[4]) < 0.05


def frozen_by_gradient(params, batch):
    return read_all(params | {"frozen": jax.lax.stop_gradient(params["frozen"])}, batch)


BY_OPTIMIZER = jaxkv.partition(
    {"frozen": optax.set_to_zero(), "table": jaxkv.sgd(1.0)}, {k: k for k in ("frozen", "table")}
)


@pytest.mark.parametrize(
    ("loss", "optimizer", "dtype"),
    [
        (frozen_by_gradient, jaxkv.sgd(1.0), "f"),
        (read_all, BY_OPTIMIZER, "f"),
        (read_all, jaxkv.sgd(1.0), "i"),
    ],
)
def test_a_frozen_table_needs_its_ids_and_is_never_changed(loss, optimizer, dtype):
    params, batch = {"frozen": PRETRAINED.astype(dtype), "table": np.ones(6, "f")}, {"id": ["new"]}
    for vocabulary in Vocabulary(6), Vocabulary.from_keys(WORDS, 6):
        trainer = make_trainer(vocabulary, loss, optimizer)
        with pytest.raises(ValueError, match=r"'frozen'.*is frozen.*from_keys\(ids, evict=None\)"):
            trainer.step(trainer.init(params), batch)
    trainer = make_trainer(Vocabulary.from_keys(WORDS, 6, evict=None), loss, optimizer)

    found = trainer.params(trainer.step(trainer.init(params), batch)[0])

    assert found["frozen"].tolist() == PRETRAINED.tolist()
    assert found["table"].tolist() == [1, 1, 1, 0, 1, 1]


def test_a_restored_table_is_as_frozen_as_the_new_loss_has_it(tmp_path):
    params, seven = {"frozen": np.float32([5, 6, 0])}, initializers.constant(7)
    frozen = make_trainer(Vocabulary.from_keys(["a", "b"], evict=None), frozen_by_gradient)
    jaxkv.save(tmp_path, frozen.step(frozen.init(params), {"id": ["a"]})[0])
    trainer = make_trainer(Vocabulary(3, initializer=seven))

    state, _ = trainer.step(jaxkv.restore(tmp_path, trainer.template(params)), {"id": ["a", "z"]})

    assert trainer.params(state)["frozen"].tolist() == [5, 7, 0]
    with pytest.raises(ValueError, match="is frozen"):
        make_trainer(Vocabulary(3), frozen_by_gradient).step(state, {"id": ["y"]})


def test_with_no_rows_to_spare_weights_go_by_the_others_and_counts_by_the_unknown_row():
    def loss(table, batch, model_state):
        return table[batch["id"]].sum(), {"model_state": model_state.at[batch["id"]].add(1)}

    trainer = make_trainer(Vocabulary.from_keys(WORDS, 5), loss, has_aux=True)
    state = trainer.init(np.float32([5, 6, 7, 8, 0]), model_state=np.float32([9, 1, 90, 0, 0]))

    state, _ = trainer.step(state, {"id": [*"wxyz"]})

    assert state.model_state.tolist() == [1, 1, 1, 1, 0]
    assert len({*trainer.params(state).tolist()}) == 5


def test_a_constant_is_read_only_at_the_rows_of_given_ids(placement, tmp_path):
    prices = jnp.array([50.0, 60.0, 70.0])
    price = lambda _, batch: prices[batch["id"]]  # noqa: E731
    loss = lambda table, batch: (table[batch["id"]] * price(None, batch)).sum()  # noqa: E731
    vocabulary = Vocabulary.from_keys([5, 6, 7], evict=None)
    trainer = make_trainer(vocabulary, loss, jaxkv.sgd(1.0), **placement)
    state, _ = trainer.step(trainer.init(np.zeros(4, "f")), {"id": [7, 5]})
    trainer.export(tmp_path / "model", state)
    model = jaxkv.load(tmp_path / "model")

    assert trainer.params(state).tolist() == [-50, 0, -70, 0]
    assert model.apply(price, {"id": [6]}).tolist() == [60]
    for call in lambda x: trainer.step(state, x), lambda x: model.apply(price, x):
        with pytest.raises(ValueError, match=r"'id'.*only 3 rows.*all 4 rows"):
            call({"id": [7, 8]})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Vocabulary.from_keys(["a", "b", "a"]), r"ids\[0\] and ids\[2\] are the same"),
        (lambda: Vocabulary.from_keys([3, -1]), r"ids\[1\] is missing or is padding"),
        (lambda: Vocabulary.from_keys([3, 4], 2), "2 ids need 3 rows"),
        (lambda: Vocabulary.from_keys([[3, 4]]), "a vector of ids"),
        (lambda: Vocabulary.from_keys([3, "3"]), "both integers and text"),
        (lambda: Vocabulary(9, tables=[0]), "list of names"),
        (lambda: Vocabulary(9, tables=["tabel"]), r"\['tabel'\].*arrays are \['table'\]"),
        (lambda: Vocabulary(9, initializer={"t": initializers.ones}), r"\['t'\].*has \['table'\]"),
        (lambda: Vocabulary(9, initializer=initializers.orthogonal()), "one row.*by itself"),
    ],
)
def test_bad_options_are_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        trainer = make_trainer(make())
        trainer.step(trainer.init({"table": np.ones((9, 2), "f")}), {"id": ["a"]})
