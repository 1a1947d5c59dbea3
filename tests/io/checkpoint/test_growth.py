"""A hashed table grows by repeating its rows, and every id trains on as if it had not."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import restore, save
from jaxkv.distributed import _chunks
from jaxkv.io.storage import _zarr
from tests.hosts.scenarios import checkpoints as hashed

pytestmark = pytest.mark.usefixtures("shared_compilations")


def test_every_hashed_id_keeps_its_weights(tmp_path):
    words, table = [f"w{i}" for i in range(200)], np.arange(70.0, dtype="f").reshape(35, 2)
    save(tmp_path, table)
    for like in [np.zeros((105, 2), "f"), jax.ShapeDtypeStruct((105, 2), "f")]:
        grown = restore(tmp_path, like, grow="repeat")
        np.testing.assert_array_equal(
            grown[jaxkv.hash_ids(words, 105)], table[jaxkv.hash_ids(words, 35)]
        )


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    path = tmp_path_factory.mktemp("halfway")
    return path, hashed.saved_halfway(hashed.trainer_for(devices=jax.devices()[:1]), path)


@pytest.mark.parametrize(
    ("devices", "shard"),
    [(1, False), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(2, False), (4, True)])],
)
def test_all_state_repeats_in_the_middle_of_an_accumulated_step(halfway, devices, shard):
    path, expected = halfway
    trainer = hashed.trainer_for(devices=jax.devices()[:devices], shard=shard)
    hashed.assert_repeats(hashed.resumed(trainer, path, 3), expected, 3)


def test_masters_repeat_into_a_template_of_shapes(tmp_path):
    optimizer = jaxkv.adam(0.1, sparse_mode="catch_up")
    table = jnp.arange(6, dtype=jnp.bfloat16).reshape(3, 2)
    grad = jaxkv.RowSparse([1], jnp.ones((1, 2), table.dtype), (3, 2))
    state = jax.jit(optimizer.update)(grad, optimizer.init(table), table)[1]
    save(tmp_path, [state])
    like = [jax.eval_shape(optimizer.init, jnp.tile(table, (2, 1)))]
    for grow in ["repeat", {0: "repeat"}]:
        for new, old in zip(*map(jax.tree.leaves, (restore(tmp_path, like, grow=grow), state))):  # noqa: B905
            repeated = old if new.shape == old.shape else np.concatenate([old, old])
            np.testing.assert_array_equal(new, repeated)


@pytest.mark.parametrize("chunk_bytes", [16, 64])
def test_a_sharded_table_streams(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", chunk_bytes)
    trainer = jaxkv.Trainer(hashed.loss_fn, jaxkv.sgd(1.0), devices=jax.devices()[:3], shard=True)
    table = np.arange(14, dtype="f").reshape(7, 2)
    save(tmp_path, trainer.init({"a": table, "b": -table}))
    like = trainer.init(dict.fromkeys("ab", np.zeros((28, 2), "f")))
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
    sizes, verified = [], _zarr._ZarrArray.verified
    watched = lambda *given: sizes.append(given[-1].nbytes) or verified(*given)  # noqa: E731
    monkeypatch.setattr(_zarr._ZarrArray, "verified", watched)
    grown = trainer.params(restore(tmp_path, like, grow="repeat"))

    np.testing.assert_array_equal(grown["a"], np.tile(table, (4, 1)))
    np.testing.assert_array_equal(grown["b"], np.tile(-table, (4, 1)))
    assert max(sizes) <= chunk_bytes
    small = 8 + 4 * like.run.size + len("[]")  # Two counts of steps, the run, and no sparse names.
    assert sum(sizes) <= 2 * 4 * table.nbytes + small


def test_what_a_store_has_yet_to_send_repeats(tmp_path):
    def make(devices, rows):
        store = jaxkv.create("device").set_gradient_compression("2bit", 1.0, num_devices=devices)
        return store.init("w", jnp.zeros(rows))

    save(tmp_path, make(4, 2).push("w", [jnp.array([0.5, 0.25])] * 4))
    restored = restore(tmp_path, like=make(2, 4), grow="repeat")
    assert restored.push("w", [jnp.zeros(4)] * 2).pull("w").tolist() == [2, 0, 2, 0]


def test_what_a_trainer_has_yet_to_send_repeats(tmp_path):
    store = jaxkv.create("device").set_gradient_compression("2bit", 100.0)
    loss = lambda table, batch: batch.mean() * jnp.sum(table**2)  # noqa: E731
    trainer = jaxkv.Trainer(loss, jaxkv.sgd(0.1), store, devices=jax.devices()[:2])
    state, _ = trainer.step(trainer.init(np.arange(3.0)), np.arange(2.0))
    save(tmp_path, state)
    (old,) = state.reducer_state.values()
    (new,) = restore(tmp_path, trainer.init(np.zeros(6)), grow="repeat").reducer_state.values()
    assert np.any(old)
    np.testing.assert_array_equal(new, np.tile(old, (1, 2)))


def both_kinds(rows, fill=0.0):
    params = {key: fill + np.arange(rows, dtype="f") for key in ("items", "words")}
    return {"params": params, "state": optax.TraceState(params), "bias": np.zeros(2)}


def test_a_dict_chooses_for_each_table(tmp_path):
    save(tmp_path, both_kinds(2))
    grown = restore(tmp_path, both_kinds(4, 10.0), grow={"words": "repeat", "items": "append"})
    for tree in grown["params"], grown["state"].trace:
        assert (tree["words"].tolist(), tree["items"].tolist()) == ([0, 1, 0, 1], [0, 1, 12, 13])


class Tables(NamedTuple):
    words: np.ndarray
    items: list


def test_a_dict_names_fields_and_indices_too_and_the_last_in_a_path_decides(tmp_path):
    save(tmp_path, {"items": Tables(np.array([1]), [np.array([2]), np.array([3])])})
    like = {"items": Tables(np.zeros(2, int), [np.zeros(2, int)] * 2)}
    grown = restore(tmp_path, like, grow={"words": "repeat", "items": "append", 1: "repeat"})
    assert np.array(jax.tree.leaves(grown)).tolist() == [[1, 1], [2, 0], [3, 3]]


@pytest.mark.parametrize(
    ("rows", "grow", "message"),
    [
        (4, False, r'hashed table.*grow="repeat".*grow="append".*would move most hashed ids'),
        (5, "repeat", "whole multiple of 2 rows, such as 6"),
        (1, "repeat", r"has \(1,\)$"),
        (4, True, r"no vocabulary's table.*append.*repeat"),
        (4, {"words": "repeat", "items": True}, r"\['items'\]: .*no vocabulary's table"),
        (4, "Repeat", 'grow must be "append"'),
        (4, {"words": "tile"}, 'grow must be "append"'),
        (4, {"words": "repeat"}, r"\['items'\]: saved with shape"),
        (4, {"word": "repeat", "items": True}, "names 'word', which is no key"),
    ],
)
def test_what_cannot_grow_is_refused(tmp_path, rows, grow, message):
    save(tmp_path, both_kinds(2))
    with pytest.raises(ValueError, match=message):
        restore(tmp_path, both_kinds(rows), grow=grow)


def test_no_rows_cannot_repeat(tmp_path):
    save(tmp_path, np.zeros(0))
    with pytest.raises(ValueError, match="no saved rows to repeat"):
        restore(tmp_path, np.zeros(2), grow="repeat")


def own_loop(rows, names, **options):
    params = {name: np.arange(rows, dtype="f") + 1 for name in names}
    state = jax.tree.map(lambda x: x + 1, jaxkv.adam(0.1, sparse_mode="catch_up").init(params))
    state.slots["mu"].update(params)
    return {"params": params, "state": state, "keys": jaxkv.Vocabulary(rows, **options)}


def test_numbers_stand_for_true_and_false(tmp_path):
    save(tmp_path, own_loop(2, ["ids"]))
    like = own_loop(3, ["ids"])
    for grow in [1, np.True_, jnp.array(True), "append"]:
        assert restore(tmp_path, like, grow=grow)["params"]["ids"].tolist() == [1, 2, 2]
    for grow in [0, None, np.False_]:
        with pytest.raises(ValueError, match="so pass grow=True"):
            restore(tmp_path, like, grow=grow)


def test_having_a_vocabularys_size_does_not_make_a_table_its_own(tmp_path):
    names = ["ids", "hashed_ids"]
    save(tmp_path, own_loop(2, names))
    undeclared, declared = own_loop(4, names), own_loop(4, names, tables=["ids"])
    for grow in True, "append":
        with pytest.raises(ValueError, match=r"Vocabulary\(\.\.\., tables=\)"):
            restore(tmp_path, undeclared, grow=grow)
    with pytest.raises(ValueError, match=r"\['hashed_ids'\]: .*no vocabulary's table"):
        restore(tmp_path, declared, grow=True)
    with pytest.raises(ValueError, match=r"\['ids'\]: .*so pass grow=True"):
        restore(tmp_path, declared, grow="repeat")

    for like in undeclared, declared:
        grown = restore(tmp_path, like, grow={"ids": True, "hashed_ids": "repeat"})
        for tree in grown["params"], grown["state"].slots["mu"]:
            assert [tree[name].tolist() for name in names] == [[1, 2, 2, 2], [1, 2, 1, 2]]


def test_state_that_may_be_either_tables_is_refused_until_grow_names_them(tmp_path):
    names = ["ids", "positions"]
    save(tmp_path, own_loop(2, names))
    like = own_loop(4, names, tables=["ids"])
    with pytest.raises(ValueError, match=r"\['mu'\]\['ids'\]: .*give each table its own `grow`"):
        restore(tmp_path, like, grow="append")

    grown = restore(tmp_path, like, grow={"ids": True, "positions": "append"})
    for tree in grown["params"], grown["state"].slots["mu"]:
        assert [tree[name].tolist() for name in names] == [[1, 2, 2, 2], [1, 2, 3, 4]]


def test_a_trainers_record_tells_tables_of_one_size_and_name_apart(tmp_path):
    def start(rows):
        loss = lambda p, x: (p["t"][x["id"]] + p["hashed"]["t"][x["hash"]]).sum()  # noqa: E731
        vocabularies = {"id": jaxkv.Vocabulary(rows, min_count=2)}
        trainer = jaxkv.Trainer(
            loss, jaxkv.sgd(1.0, momentum=0.5), devices=jax.devices()[:1], vocabularies=vocabularies
        )
        params = {"t": np.zeros(rows, "f"), "hashed": {"t": np.zeros(rows, "f")}}
        return trainer, trainer.init(params), {"params": params, "vocabularies": vocabularies}

    trainer, state, _ = start(3)
    save(tmp_path, trainer.step(state, {"id": ["unknown"], "hash": np.array([2])})[0])
    trainer, like, weights = start(6)
    for template in like, weights:
        with pytest.raises(ValueError, match=r"\['params'\]\['hashed'\]\['t'\]: .*no vocabulary's"):
            restore(tmp_path, template, grow=True, partial=template is weights)

    state = restore(tmp_path, like, grow="append")

    params, (momentum,) = trainer.params(state), state.table.opt_state.slots.values()
    for tree in params, momentum:
        assert np.flatnonzero(tree["hashed"]["t"]).tolist() == [2]
        assert tree["t"][-1] != 0 == tree["t"][1]
