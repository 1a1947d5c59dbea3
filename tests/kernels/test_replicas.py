"""Tables of which each of several devices has a copy get kernels, and split tables do not."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxkv
from jaxkv.kernels import xla_only
from tests.kernels.helpers import make_step, paths
from tests.tables.mesh.audited import WIDTH, audited, received

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-5)
ADAM = jaxkv.adam(0.1)
LARGE = jax.ShapeDtypeStruct((500_000, 8), jnp.float32)


def loss_fn(params, batch):
    ids, weights = batch["ids"], batch["weights"]
    offsets = jnp.arange(len(ids) + 1) * 5 // 2
    rows = params["single"][ids[:, 0]] * jnp.take(params["single"], ids[0, 1], axis=0)[None]
    rows += jaxkv.embedding_bag(params["bags"], ids, weights, "mean")
    rows += jaxkv.embedding_bag(params["bags"], ids.ravel(), offsets=offsets)
    return jnp.mean(jnp.sin(rows @ params["dense"]))


def drawn(seed, size=None):
    rng = np.random.default_rng(seed)
    rows, size = rng.integers(200, 2000, 2), size or rng.integers(5, 40)
    shapes = {"single": (rows[0], 8), "bags": (rows[1], 8), "dense": (8,)}
    params = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    ids = rng.integers(-1, 30, (3, size, 3), np.int32)
    return params, [{"ids": x, "weights": rng.random(x.shape, np.float32)} for x in ids]


def looped(step, params, state, batches):
    for batch in batches:
        params, state, _ = step(params, state, batch)
    return params


def in_plain_xla(optimizer, params, batches):
    with xla_only():
        step = jax.jit(make_step(loss_fn, optimizer))
        return jax.device_get(looped(step, params, optimizer.init(params), batches))


def placed(tree, mesh, *spec):
    def place(x):
        sharding = NamedSharding(mesh, jax.P(*spec[: x.ndim]))
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=sharding)
        return jax.device_put(x, sharding)

    return jax.tree.map(place, tree)


def assert_copies_are_equal(tree):
    for array in jax.tree.leaves(tree):
        assert array.sharding.is_fully_replicated
        assert len({np.asarray(shard.data).tobytes() for shard in array.addressable_shards}) == 1


MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 7)]


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), *MORE_SEEDS])
@pytest.mark.usefixtures("backend")
def test_a_trainer_with_replicated_tables_agrees_with_xla(seed):
    (params, batches), shard = drawn(seed), {"single": seed % 3 == 2, "bags": False, "dense": False}
    optimizer = [ADAM, optax.chain(jaxkv.clip_by_global_norm(0.1), ADAM)][seed % 2]
    trainer = jaxkv.Trainer(loss_fn, optimizer, shard=shard)
    state = trainer.init(params)

    report = jaxkv.explain_kernels(trainer, state, batches[0])
    for batch in batches:
        state, _ = trainer.step(state, batch)

    assert report.native, report
    assert {"looking up rows", "pooling bags", "stepping rows"} <= dict(report.paths).keys()
    assert_close(jax.device_get(trainer.params(state)), in_plain_xla(optimizer, params, batches))
    assert_copies_are_equal(state.table.params["bags"])


@pytest.mark.parametrize(
    ("shape", "kind"), [((4,), AxisType.Explicit), ((2, 2), AxisType.Auto)], ids=str
)
def test_a_users_own_step_on_replicated_tables_agrees_with_xla(shape, kind):
    mesh = jax.make_mesh(shape, ("data", "model")[: len(shape)], (kind,) * len(shape))

    def loss_fn(table, ids):
        return jnp.sum(jnp.sin(jaxkv.embedding_bag(table, ids)) * jaxkv.lookup(table, ids[:, 0]))

    params, batches = drawn(0, 12)
    table, batches, step = params["bags"], [x["ids"] for x in batches], make_step(loss_fn, ADAM)
    given = placed((table, ADAM.init(table)), mesh)
    split = placed(batches, mesh, "data")

    with jax.set_mesh(mesh):
        found = looped(jax.jit(step), *given, split)
        report = jaxkv.explain_kernels(step, *given, split[0])

    assert report.native, report
    assert_copies_are_equal(found)
    with xla_only():
        expected = looped(jax.jit(step), table, ADAM.init(table), batches)
    assert_close(np.asarray(found), np.asarray(expected))


def squares(table, ids):
    return jnp.sum(table[ids] ** 2)


def with_the_loss_again(table, state, ids):
    return *make_step(squares, ADAM)(table, state, ids)[:2], squares(table, ids)


@pytest.mark.parametrize("step", [make_step(squares, ADAM), with_the_loss_again])
def test_a_users_own_step_copies_no_replicated_table_and_sends_only_the_batchs_rows(step):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    given = placed((LARGE, jax.eval_shape(ADAM.init, LARGE)), mesh)
    ids = placed(jax.ShapeDtypeStruct((1024,), jnp.int32), mesh, "data")

    report = jaxkv.audit(jax.jit(step, donate_argnums=(0, 1)).lower(*given, ids))

    assert jaxkv.explain_kernels(step, *given, ids).native
    assert report.ok
    assert received(report) < 1.5 * 1024 * 8 * 4


@pytest.mark.parametrize("how", ["table", "state", "result", "constraint", "nested"])
def test_a_table_that_xla_splits_is_not_gathered_for_a_kernel(how):
    mesh, optimizer = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), jaxkv.rowwise_adagrad(0.1)
    table = placed(LARGE, mesh, "x" if how in ("table", "nested") else None)
    state = placed(jax.eval_shape(optimizer.init, LARGE), mesh, "x" if how == "state" else None)
    step, split = make_step(squares, optimizer), NamedSharding(mesh, jax.P("x"))

    def function(table, _, state, ids):
        table = jax.lax.with_sharding_constraint(table, split) if how == "constraint" else table
        return (jax.jit(step) if how == "nested" else step)(table, state, ids)

    jitted = jax.jit(function, out_shardings=(split, None, None) if how == "result" else None)
    found = paths(jitted, table, placed(LARGE, mesh), state, np.arange(16))

    assert "several devices" in found["stepping rows"]


def test_a_store_pushes_and_pulls_a_replicated_key_with_kernels():
    mesh, rng = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), np.random.default_rng(0)
    table, ids = rng.normal(size=(100, 8)).astype("float32"), rng.integers(20, size=30)
    grad = jaxkv.RowSparse(ids, rng.normal(size=(30, 8)).astype("float32"), table.shape)

    def store(value):
        return jaxkv.create("local").init("table", value).set_optimizer(ADAM)

    def round_trip(kv, grad):
        kv = kv.push("table", grad)
        return kv.pull("table"), kv.row_sparse_pull("table", row_ids=ids).todense()

    found = round_trip(store(placed(table, mesh)), grad)

    assert jaxkv.explain_kernels(round_trip, store(placed(table, mesh)), grad).native
    assert_copies_are_equal(found[0])
    with xla_only():
        assert_close(jax.device_get(found), jax.device_get(round_trip(store(table), grad)))


def in_bags(params, batch):
    return jnp.sum(jnp.sin(jaxkv.embedding_bag(params["t0"], batch["t0"].reshape(-1, 8))))


def beside_single_rows(params, batch):
    return in_bags(params, batch) + jnp.sum(jnp.sin(params["t0"][batch["t0"][::8]]))


@pytest.mark.parametrize(
    ("loss", "rows"),
    [(in_bags, 512), pytest.param(beside_single_rows, 1024, marks=pytest.mark.slow)],
)
def test_a_replica_gets_one_row_for_each_bag(loss, rows, capfd):
    report = audited(ADAM, loss=loss)

    assert report.ok
    assert received(report) <= 2 * rows * WIDTH * 4
    assert capfd.readouterr().err == ""


def test_a_replicated_table_may_be_looked_up_in_a_scan():
    table, ids = np.arange(44, dtype="float32").reshape(11, 4), np.arange(24).reshape(8, 3) % 11

    def loss_fn(table, ids):
        return jax.lax.scan(lambda total, own: (total + table[own].sum(), None), 0.0, ids.T)[0]

    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(1.0), devices=jax.devices()[:2])

    state, _ = trainer.step(trainer.init(table), ids)

    np.testing.assert_array_equal(trainer.params(state), table - np.bincount(ids.ravel())[:, None])
