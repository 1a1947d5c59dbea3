"""Kernels read and write a packed table's rows where they lie in its lines."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.kernels import xla_only
from jaxkv.tables.mesh._packing import Packed, Packing
from tests.tables.mesh.audited import audited

OPTIMIZERS = [
    jaxkv.adam(0.1),
    jaxkv.rowwise_adagrad(0.1),
    jaxkv.sgd(0.1, momentum=0.9, weight_decay=0.1),
    optax.chain(jaxkv.clip_by_global_norm(0.1), jaxkv.adagrad(0.1)),
]
# The shape of a row, the type, the number of devices, and whether they split the table.
CASES = [
    ((3,), "float32", 1, False),
    pytest.param((20,), "float32", 4, True, marks=pytest.mark.slow),
]
MORE = [((1,), "float32", 1, False), ((8,), "bfloat16", 1, False), ((200,), "float32", 1, False)]
MORE += [((2, 5), "float32", 4, False)]
MORE += [((100,), "float16", 4, True), ((64,), "float32", 4, False), ((33,), "float32", 2, True)]
CASES += [pytest.param(*case, marks=pytest.mark.exhaustive) for case in MORE]


def loss_fn(table, batch):
    ids, weights = batch
    rows = table[ids[:, 0]] + jaxkv.embedding_bag(table, ids, weights)
    return jnp.mean(jnp.sin(rows.astype(jnp.float32)))


def trained(optimizer, table, batches, devices, **options):
    trainer = jaxkv.Trainer(loss_fn, optimizer, devices=jax.devices()[:devices], **options)
    state = trainer.init(table)
    for batch in batches:
        state, _ = trainer.step(state, batch)
    report = jaxkv.explain_kernels(trainer, state, batches[0])
    return np.asarray(trainer.params(state), np.float32), report


@pytest.mark.parametrize(("row", "dtype", "devices", "shard"), CASES)
@pytest.mark.usefixtures("backend")
def test_a_packed_trainer_agrees_with_plain_xla(row, dtype, devices, shard):
    rng = np.random.default_rng(row)
    table = rng.normal(size=(rng.integers(50, 500), *row)).astype(jnp.dtype(dtype))
    ids = rng.integers(-1, len(table), (3, 4 * rng.integers(2, 30), 3), np.int32)
    batches = [(own, rng.random(own.shape, np.float32)) for own in ids]
    optimizer = OPTIMIZERS[sum(row) % len(OPTIMIZERS)]

    found, report = trained(optimizer, table, batches, devices, shard=shard, pack=True)
    with xla_only():
        expected, _ = trained(optimizer, table, batches, 1)

    assert report.native, report
    assert {"stepping rows", "looking up rows"} <= dict(report.paths).keys()
    assert ("pooling bags" in dict(report.paths)) != shard
    tolerance = max(float(jnp.finfo(dtype).eps) * 4, 1e-5)
    chex.assert_trees_all_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.usefixtures("backend")
def test_a_step_leaves_all_else_in_the_lines_as_it_was():
    packing, ids = Packing((70, 3)), np.int32([69, 0, 33, 33, 70, -1])
    lines = np.random.default_rng(0).normal(size=packing.lines_shape(1)).astype("float32")

    def add(table):
        return table + jaxkv.RowSparse(ids, jnp.ones((6, 3)), table.shape)

    def stepped(lines):
        return jaxkv.tables.call_on_stored(add, Packed(lines, packing)).lines

    expected = lines.reshape(-1, 4).copy()
    expected[[69, 0, 33], :3] += np.float32([[1], [1], [2]])
    assert jaxkv.explain_kernels(stepped, lines).native
    np.testing.assert_array_equal(jax.jit(stepped)(lines), expected.reshape(lines.shape))


def test_a_packed_table_may_be_the_rows_that_are_added():
    packing, table = Packing((40, 3)), np.arange(120, dtype="float32").reshape(40, 3)

    def add(table):
        return table + jaxkv.RowSparse(np.arange(40)[::-1], table, table.shape)

    def stepped(lines):
        return jaxkv.tables.call_on_stored(add, Packed(lines, packing)).whole()

    np.testing.assert_array_equal(jax.jit(stepped)(packing.pack(table)), table + table[::-1])


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_packed_table_that_is_not_split_stays_in_place(devices):
    def in_bags(params, batch):
        return jnp.sum(jnp.sin(jaxkv.embedding_bag(params["t0"], batch["t0"].reshape(-1, 8))))

    report = audited(jaxkv.adam(0.1), devices, width=24, loss=in_bags, pack=True)

    assert report.ok
    assert report.tables
    assert report.scratch_bytes < 4e6


WRAPPED = {
    "accumulate": jaxkv.accumulate(OPTIMIZERS[0], 2),
    "catch_up": jaxkv.adam(0.1, sparse_mode="catch_up"),
    "ema": jaxkv.ema(OPTIMIZERS[0], 0.9),
    "lazy": jaxkv.lazy(optax.adam(0.1)),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize(("devices", "pack"), [(1, True), (4, False)])
def test_wrappers_have_kernels_on_packed_and_on_replicated_tables(name, devices, pack):
    rng = np.random.default_rng(0)
    table, ids = rng.normal(size=(300, 6)).astype("f"), rng.integers(300, size=(5, 8, 3))
    batches = [(own, rng.random(own.shape, np.float32)) for own in ids]

    found, report = trained(WRAPPED[name], table, batches, devices, pack=pack)

    assert report.native, report
    assert audited(WRAPPED[name], devices, width=6, pack=pack).ok
    with xla_only():
        expected, _ = trained(WRAPPED[name], table, batches, 1)
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_update_of_a_short_packed_table_may_be_averaged():
    optimizer, rng = jaxkv.ema(WRAPPED["accumulate"], 0.9), np.random.default_rng(0)
    table, ids = rng.normal(size=(300, 4)).astype("f"), rng.integers(300, size=(4, 8, 3))
    batches = [(own, rng.random(own.shape, np.float32)) for own in ids]

    found, _ = trained(optimizer, table, batches, 1, pack=True)

    chex.assert_trees_all_close(found, trained(optimizer, table, batches, 1)[0], atol=1e-5)
