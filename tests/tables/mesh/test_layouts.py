"""Any number of devices, replicated or sharded, trains and resumes as one device does."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.optim.table import OPTIMIZERS

pytestmark = pytest.mark.usefixtures("shared_compilations")

ROWS, WIDTH, BATCH = 11, 3, 7  # No number of devices above 1 divides the rows or the batch.

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-5)


def make_batches(count, size=BATCH, rows=ROWS):
    rng = np.random.default_rng(1)
    return [
        {"ids": rng.integers(0, rows - 1, size), "target": rng.normal(size=size).astype("float32")}
        for _ in range(count)
    ]


def make_params(names=("table",), rows=ROWS, dtype="float32"):
    rng = np.random.default_rng(0)
    tables = {name: rng.normal(size=(rows, WIDTH)).astype(dtype) for name in names}
    return {**tables, "dense": np.array([1.0, -0.5, 0.25], "float32")}


def loss_fn(params, batch):
    tables = [table for name, table in params.items() if name != "dense"]
    scores = jnp.stack([table[batch["ids"]] for table in tables]) @ params["dense"]
    return jnp.sum(jnp.mean((scores - batch["target"][None]) ** 2, axis=1))


def make_trainer(optimizer, devices, loss=loss_fn, **options):
    return jaxkv.Trainer(loss, optimizer, devices=jax.devices()[:devices], **options)


def train(trainer, state, batches):
    return trainer.fit(state, batches, progress=False)[0]


def plain_loop(optimizer, params, batches, loss=loss_fn, grad=jaxkv.grad):
    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(optimizer.init)(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return jax.device_get(params)


# One model with a table for each optimizer tries them all in a single compilation.
EVERY_OPTIMIZER = jaxkv.partition(
    {"dense": jaxkv.adam(0.01)} | {name: make() for name, make in OPTIMIZERS.items()},
    {name: name for name in ["dense", *OPTIMIZERS]},
)


@pytest.fixture(scope="module")
def expected_of_every_optimizer():
    return plain_loop(EVERY_OPTIMIZER, make_params(OPTIMIZERS), make_batches(3))


# The next test tries every layout with one optimizer.
QUICK = [(1, True, True)]
SLOW = [(2, False, True), (3, True, False), (4, True, True)]


@pytest.mark.usefixtures("only_owners_step")
@pytest.mark.parametrize(
    ("devices", "shard", "update_on_kvstore"),
    QUICK + [pytest.param(*x, marks=pytest.mark.exhaustive) for x in SLOW],
)
def test_every_optimizer_gives_the_plain_loops_weights(
    devices, shard, update_on_kvstore, expected_of_every_optimizer
):
    trainer = make_trainer(
        EVERY_OPTIMIZER, devices, shard=shard, update_on_kvstore=update_on_kvstore
    )
    state = train(trainer, trainer.init(make_params(OPTIMIZERS)), make_batches(3))

    assert_close(trainer.params(state), expected_of_every_optimizer)
    assert trainer.update_on_kvstore is (None if devices == 1 else update_on_kvstore)


@pytest.fixture(scope="module")
def expected_of_adam():
    return plain_loop(jaxkv.adam(0.05), make_params(), make_batches(3))


@pytest.mark.parametrize("update_on_kvstore", [True, False])
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.slow
def test_every_layout_gives_the_plain_loops_weights(
    devices, shard, update_on_kvstore, expected_of_adam
):
    trainer = make_trainer(
        jaxkv.adam(0.05), devices, shard=shard, update_on_kvstore=update_on_kvstore
    )
    state = train(trainer, trainer.init(make_params()), make_batches(3))

    assert_close(trainer.params(state), expected_of_adam)
    assert trainer.update_on_kvstore is update_on_kvstore


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (jaxkv.adam(0.05), "float16"),
        (jaxkv.sgd(0.01, multi_precision="stochastic"), jnp.bfloat16),
        (jaxkv.adamw(0.05, weight_decay=0.1, sparse_mode="dense"), "float32"),
        (jaxkv.ftrl(0.1, weight_decay=0.5, decay_per="entry"), "float32"),
        (optax.chain(jaxkv.clip_by_global_norm(0.5), jaxkv.lazy(optax.yogi(0.05))), "float32"),
    ],
    ids=["master", "stochastic", "dense mode", "decay per entry", "chain"],
)
@pytest.mark.usefixtures("only_owners_step")
@pytest.mark.slow
def test_shared_options_and_wrappers_hold_on_shards(optimizer, dtype):
    params, batches = make_params(dtype=dtype), make_batches(3)
    trainer = make_trainer(optimizer, 3, shard=True)
    state = train(trainer, trainer.init(params), batches)

    assert_close(trainer.params(state), plain_loop(optimizer, params, batches))


@pytest.mark.slow
def test_a_sharded_table_serves_every_kind_of_read():
    def loss(params, batch):
        table, ids = params["table"], batch["ids"]
        filled = jnp.take(table, ids * 2, axis=0, fill_value=2.0)
        scanned = jax.lax.scan(lambda total, i: (total + table[i] ** 2, None), table[-1], ids)[0]
        bags = jaxkv.embedding_bag(table, ids[:, None] - 3, combiner="mean")
        return jnp.sum(filled**2) + jnp.sum(scanned) + jnp.sum(jnp.sin(bags + table[ids - 5]))

    optimizer, batches = jaxkv.sgd(0.01, momentum=0.5), make_batches(2)
    trainer = make_trainer(optimizer, 4, loss, shard=True)
    state = train(trainer, trainer.init(make_params()), batches)
    expected = plain_loop(optimizer, make_params(), batches, loss)

    assert_close(trainer.params(state), expected)
    assert_close(trainer.apply(loss, state, batches[0]), jax.jit(loss)(expected, batches[0]))


@pytest.mark.parametrize("rows", [ROWS, 12])
def test_a_table_that_is_read_whole_stays_sharded_if_picked_by_name(rows):
    def loss(params, batch):
        logits = params["table"][batch["ids"]] @ params["table"].T
        return jnp.mean(jax.nn.logsumexp(logits, axis=1))

    # Adafactor takes means over the leaf, which must not count the padding.
    optimizer, params, batches = optax.adafactor(0.1), make_params(rows=rows), make_batches(2)
    trainer = make_trainer(optimizer, 4, loss, shard={"table": True, "dense": False}, sparse=False)
    state = train(trainer, trainer.init(params), batches)

    expected = plain_loop(optimizer, params, batches, loss, grad=jax.grad)
    assert_close(trainer.params(state), expected)
    assert rows_on_first_device(state, row_shape=(WIDTH,)) == [3, 3]  # The weight and its slot.


def rows_on_first_device(state, row_shape):
    arrays = [x for x in jax.tree.leaves(state) if x.ndim and x.shape[1:] == row_shape]
    return [len(array.addressable_shards[0].data) for array in arrays]


def test_only_tables_and_their_state_stay_sharded():
    trainer = make_trainer(jaxkv.adam(0.1), 4, shard=True)
    state = train(trainer, trainer.init(make_params()), make_batches(1))

    assert rows_on_first_device(state, row_shape=(WIDTH,)) == [3, 3, 3]
    assert rows_on_first_device(state.replace(run=None), row_shape=()) == [WIDTH] * 3


def test_the_most_frequent_ids_are_spread_over_the_devices():
    trainer = make_trainer(jaxkv.sgd(1.0), 4, lambda table, ids: table[ids].sum(), shard=True)
    state, _ = trainer.step(trainer.init(lambda: jnp.zeros((1001, 2))), np.arange(100))

    (table,) = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim == 2]
    changed = [np.count_nonzero(shard.data[:, 0]) for shard in table.addressable_shards]
    assert changed == [25] * 4


def test_a_function_makes_the_same_parameters_as_a_plain_call():
    def make():
        return {
            "table": jax.random.normal(jax.random.key(0), (ROWS, WIDTH)),
            "dense": jnp.ones(WIDTH),
        }

    trainer = make_trainer(jaxkv.adam(0.1), 4, shard=True)

    assert_close(trainer.params(trainer.init(make)), jax.device_get(make()))


def test_set_params_and_given_gradients_reach_the_right_shards():
    trainer = make_trainer(jaxkv.sgd(1.0), 3, shard=True)
    state = trainer.set_params(
        trainer.init(jax.tree.map(np.zeros_like, make_params())), make_params()
    )
    grads = [
        {"table": jaxkv.RowSparse(ids, np.ones((len(ids), WIDTH)), (ROWS, WIDTH)), "dense": None}
        for ids in ([10, 1], [1], [4, -1, ROWS])
    ]
    expected = make_params()
    expected["table"][[1, 4, 10]] -= np.array([[1.0], [0.5], [0.5]])

    assert_close(trainer.params(trainer.apply_gradients(state, grads, batch_size=2)), expected)


def test_a_table_with_no_gradient_yet_stays_sharded():
    trainer = make_trainer(jaxkv.sgd(1.0), 4, shard=True)
    state = trainer.apply_gradients(
        trainer.init(make_params()), {"table": None, "dense": jnp.ones(3)}
    )

    assert rows_on_first_device(state, row_shape=(WIDTH,)) == [3]


def test_state_that_does_not_go_by_row_is_refused():
    trainer = make_trainer(optax.adafactor(0.1, min_dim_size_to_factor=2), 4, shard=True)
    with pytest.raises(ValueError, match="Pick only the tables"):
        trainer.init(np.ones((5, 6), "float32"))


def test_a_state_from_other_devices_is_refused():
    state = make_trainer(jaxkv.sgd(0.1), 2).init(make_params())
    with pytest.raises(ValueError, match="other devices"):
        make_trainer(jaxkv.sgd(0.1), 3).step(state, make_batches(1)[0])


@pytest.mark.parametrize("shard", ["yes", {"tabel": True}])
def test_a_bad_choice_of_tables_is_refused(shard):
    with pytest.raises(ValueError, match="shard"):
        make_trainer(jaxkv.sgd(0.1), 2, shard=shard).init(make_params())


# Saved at step 3, this has a gradient pending, and the drop in the rate still ahead.
RESUMABLE = jaxkv.accumulate(jaxkv.adam(optax.piecewise_constant_schedule(0.1, {2: 0.1})), 2)


def noisy_loss(params, batch, key):
    return loss_fn(params, batch) * jax.random.uniform(key, minval=0.5)


def start(trainer, params):
    return trainer.init(params, key=jax.random.key(0))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run of 8 steps on 10 rows over 4 devices, and its checkpoint after 3."""
    path, batches = tmp_path_factory.mktemp("run") / "checkpoint", make_batches(8, rows=10)
    trainer = make_trainer(RESUMABLE, 4, noisy_loss, shard=True)
    with pytest.warns(UserWarning, match="accumulated but not applied"):
        state = train(trainer, start(trainer, make_params(rows=10)), batches[:3])
    jaxkv.save(path, state)
    return trainer, path, batches[3:], trainer.params(train(trainer, state, batches[3:]))


def resume(trainer, path, batches):
    blank = jax.tree.map(np.zeros_like, make_params(rows=10))
    state = jaxkv.restore(path, like=trainer.init(blank, key=jax.random.key(9)))
    assert state.step == 3
    return trainer.params(train(trainer, state, batches))


def test_resuming_on_the_same_layout_is_bit_identical(unbroken):
    trainer, path, batches, expected = unbroken

    chex.assert_trees_all_equal(resume(trainer, path, batches), expected)


@pytest.mark.parametrize(
    ("devices", "options"),
    [(1, {}), (3, {"shard": True, "update_on_kvstore": True}), (4, {"update_on_kvstore": False})],
)
def test_resuming_on_another_layout_continues_the_run(unbroken, devices, options):
    _, path, batches, expected = unbroken
    trainer = make_trainer(RESUMABLE, devices, noisy_loss, **options)

    assert_close(resume(trainer, path, batches), expected)


def test_a_sharded_table_can_grow(unbroken):
    trainer, path, _, _ = unbroken
    larger = jax.tree.map(np.ones_like, make_params(rows=15))
    saved = trainer.params(jaxkv.restore(path, like=start(trainer, make_params(rows=10))))
    grown = trainer.params(jaxkv.restore(path, like=start(trainer, larger), grow="append"))

    np.testing.assert_array_equal(grown["table"], np.vstack([saved["table"], np.ones((5, WIDTH))]))


def test_what_compression_has_yet_to_send_survives_a_checkpoint(tmp_path):
    store = jaxkv.create("device").set_gradient_compression("2bit", threshold=0.5)
    trainer = make_trainer(jaxkv.sgd(0.1), 2, kvstore=store, shard=True)
    batches = make_batches(6, size=8)
    state = train(trainer, trainer.init(make_params()), batches[:3])
    jaxkv.save(tmp_path / "run", state)
    restored = jaxkv.restore(tmp_path / "run", like=trainer.init(make_params()))

    assert np.any(np.asarray(restored.reducer_state["['dense']"]))
    resumed, expected = (trainer.params(train(trainer, s, batches[3:])) for s in (restored, state))
    chex.assert_trees_all_equal(resumed, expected)


def test_a_compressed_store_owes_the_same_on_other_devices_and_can_grow(tmp_path):
    def make(devices, rows):
        store = jaxkv.create("device").set_gradient_compression("2bit", 1.0, num_devices=devices)
        return store.init("w", jnp.zeros(rows))

    jaxkv.save(tmp_path / "store", make(4, 2).push("w", [jnp.array([0.5, 0.25])] * 4))
    restored = jaxkv.restore(tmp_path / "store", like=make(2, 3), grow="append")

    # The four halves that were held back make two whole thresholds.
    assert restored.push("w", [jnp.zeros(3)] * 2).pull("w").tolist() == [2.0, 0.0, 0.0]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_that_the_caller_has_set_changes_nothing(axis_type):
    def loss(table, ids):
        return jnp.sum(table[ids])

    trainer, ids = jaxkv.Trainer(loss, jaxkv.sgd(1.0), shard=True), np.array([0, 2, 2, 4])
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(axis_type,))):
        state, _ = trainer.step(trainer.init(lambda: jnp.zeros(5)), ids)

        assert float(trainer.apply(loss, state, ids)) == -6
        assert trainer.params(state).tolist() == [-1, 0, -2, 0, -1]
