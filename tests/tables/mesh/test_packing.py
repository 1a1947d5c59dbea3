"""Packed rows act as plain ones do, bit for bit, and only memory shows them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.tables.mesh._packing import Packed, Packing
from tests.tables.mesh import runs
from tests.tables.mesh.runs import ROWS, assert_close, make_params, make_trainer, stepped, trained


def same_bits(found, expected):
    assert np.asarray(found).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("shard_shape", "shards", "dtype"),
    [
        ((300, 1), 1, np.float32),
        ((7, 3), 3, np.float16),
        ((50, 2, 5), 2, np.float32),
        ((9, 64), 1, jnp.bfloat16),
        ((5, 200), 2, np.float32),
    ],
)
def test_reads_and_writes_are_numpys(shard_shape, shards, dtype):
    rng, packing, count = np.random.default_rng(0), Packing(shard_shape), shards * shard_shape[0]
    special = np.array([-0.0, 0.0, np.inf, -np.inf, 1.5, -2, 3])
    table = rng.choice(special, (count, *shard_shape[1:])).astype(dtype)
    ids = rng.permutation(count)[: count // 2].astype(np.int32)
    rows = rng.choice([-0.0, 1, -4], (len(ids) + 2, *shard_shape[1:])).astype(dtype)

    @jax.jit
    def use(lines, padded):
        packed = Packed(lines, packing)
        written = packed.put(padded, rows), packed.add(jnp.tile(padded, 2), np.vstack([rows] * 2))
        return packed.rows(padded), *(x.whole() for x in written)

    taken, put, added = use(packing.pack(table), np.append(ids, [-1, count]).astype(np.int32))

    same_bits(taken, table[[*ids, 0, -1]])
    for found, new in (put, rows[:-2]), (added, table[ids] + rows[:-2] + rows[:-2]):
        expected = table.copy()
        expected[ids] = new
        same_bits(found, expected)


def test_a_nan_is_overwritten_and_spares_its_neighbours():
    packing, table = Packing((4, 2)), np.float32([[np.nan, 1], [2, 3], [4, 5], [np.nan, 7]])
    packed = Packed(jnp.asarray(packing.pack(table)), packing)

    new = packed.put(jnp.array([0, 1]), jnp.array([[8, 9], [np.nan, 0]])).whole()

    np.testing.assert_array_equal(new, [[8, 9], [np.nan, 0], [4, 5], [np.nan, 7]])


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(
    ("width", "stored"), [(1, 1), (8, 8), (64, 64), (128, 128), (3, 4), (100, 128), (200, 256)]
)
def test_a_width_is_padded_only_up_to_one_that_divides_a_line(width, stored, devices):
    trainer = make_trainer(jaxkv.adam(0.1), devices, shard=True, pack=True)
    template = trainer.template(lambda: jnp.ones((4096, width)))

    tables = [leaf for leaf in jax.tree.leaves(template.replace(run=None)) if leaf.ndim]
    assert [(leaf.size, leaf.shape[1] % 128) for leaf in tables] == [(4096 * stored, 0)] * 3


def shapes_in(state):
    return sorted(leaf.shape for leaf in jax.tree.leaves(state) if leaf.ndim == 2)


def with_a_layer(params, batch):
    return jnp.mean(jnp.tanh(params["table"][batch["ids"]] @ params["layer"]))


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"devices": 1}, [(3, 5), (ROWS, 3)]),
        ({"devices": 1, "pack": True}, [(3, 5), (32, 128)]),
        ({"pack": {"table": False, "layer": True}}, [(1, 128), (ROWS, 3)]),
        ({"shard": {"table": True, "layer": True}, "pack": True}, [(4, 5), (32, 128)]),
    ],
)
def test_only_tables_stay_packed_unless_a_leaf_is_picked(options, shapes):
    params = {"table": make_params(["table"])["table"], "layer": np.ones((3, 5), "f")}
    optimizer, batches = jaxkv.sgd(0.1, momentum=0.9), runs.hard_batches()[:2]
    trainer = make_trainer(optimizer, loss=with_a_layer, **options)

    state = stepped(trainer, trainer.init(params), batches)

    assert shapes_in(state) == sorted(shapes * 2)
    expected = runs.on_one_device(optimizer, params, batches, with_a_layer)
    assert_close(jax.device_get(trainer.params(state)), expected)


def test_state_that_does_not_go_by_row_needs_no_splitting_to_be_packed():
    optimizers = {"table": jaxkv.sgd(0.1), "layer": optax.adafactor(0.1, min_dim_size_to_factor=2)}
    optimizer = jaxkv.partition(optimizers, {"table": "table", "layer": "layer"})
    params = {"table": make_params(["table"])["table"], "layer": np.ones((3, 5), "f")}
    batches = runs.hard_batches()[:2]

    found = trained(make_trainer(optimizer, 1, with_a_layer, pack=True), params, batches)

    assert_close(found, runs.on_one_device(optimizer, params, batches, with_a_layer))


@pytest.mark.parametrize("multi_precision", [True, "stochastic"])
def test_narrow_weights_are_those_of_a_plain_run(multi_precision):
    optimizer = jaxkv.sgd(0.5, multi_precision=multi_precision)
    params, batches = make_params(["table"], dtype=jnp.bfloat16), runs.hard_batches()[:2]

    packed, plain = (
        trained(make_trainer(optimizer, 1, pack=x), params, batches) for x in (True, False)
    )

    assert_close(packed, plain)


@pytest.mark.slow
def test_checkpoints_and_params_do_not_show_packing(tmp_path):
    optimizer, params = jaxkv.accumulate(jaxkv.adam(0.1), 2), make_params(["table"])
    batches = runs.hard_batches()[-2:] * 2
    layouts = [{"devices": 1, "pack": True}, {"shard": True, "pack": True}, {"devices": 1}]
    trainers = [make_trainer(optimizer, **options) for options in layouts]
    state = stepped(trainers[0], trainers[0].init(params), batches[:1])
    assert isinstance(trainers[0].params(state)["table"], jax.Array)

    for trainer, batch in zip([*trainers[1:], trainers[0]], batches[1:], strict=True):
        jaxkv.save(tmp_path / "run", state)
        state = jaxkv.restore(tmp_path / "run", like=trainer.template(params))
        state = stepped(trainer, state, [batch])

    assert_close(trainer.params(state), runs.on_one_device(optimizer, params, batches))
    chex.assert_trees_all_equal(trainer.params(trainer.set_params(state, params)), params)


@pytest.mark.parametrize("pack", ["yes", {"tabel": True}])
def test_a_bad_choice_of_tables_is_refused(pack):
    with pytest.raises(ValueError, match="pack"):
        make_trainer(jaxkv.sgd(0.1), pack=pack).init(make_params(["table"]))


def test_work_on_every_row_warns_that_it_unpacks_the_table():
    trainer = jaxkv.Trainer(None, jaxkv.sgd(0.1), pack=True, devices=jax.devices()[:1])
    state = trainer.init({"items": np.ones((20_000, 8), np.float32)})

    assert trainer.apply(lambda params, ids: params["items"][ids].sum(), state, np.arange(2)) == 16
    with pytest.warns(UserWarning, match=r"unpack a copy of params\['items'\]"):
        scores = trainer.apply(lambda params, x: params["items"] @ x, state, np.ones(8, "f"))
    np.testing.assert_array_equal(scores, np.full(20_000, 8))
