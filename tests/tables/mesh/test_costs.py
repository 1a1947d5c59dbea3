"""What a step sends and holds, read from its compiled program and from the devices."""

import collections
import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.distributed.streams import Buffer
from tests.tables.mesh.audited import WIDTH, audited, received

ADAM = jaxkv.adam(0.1)


def loss_fn(table, ids):
    return jnp.sum(table[ids] ** 2)


@pytest.mark.parametrize("shard", [False, True])
def test_bytes_exchanged_follow_the_batch_and_not_the_table(shard):
    small, large = (audited(ADAM, rows=rows, shard=shard) for rows in (100_001, 1_000_001))
    own_rows = 1024 * WIDTH * 4

    assert large.ok
    assert received(small) == received(large)
    # An owner sends rows and gets their gradients. A replica gets every device's gradients.
    assert 1 <= received(large) / ((2 if shard else 4) * own_rows) <= 1.5


@pytest.mark.slow
def test_sixteen_devices_each_receive_and_hold_about_what_four_do():
    command = [sys.executable, "-m", "tests.tables.mesh.audited", "4", "16"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "16"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], env=env, text=True)
    four, sixteen = np.array(json.loads(output.splitlines()[-1]))

    assert np.all(sixteen <= 1.5 * four)


def test_slots_never_travel():
    assert received(audited(ADAM, shard=True)) == received(audited(jaxkv.sgd(0.1), shard=True))


@pytest.mark.slow
def test_like_tables_share_their_collectives():
    one, many = (audited(jaxkv.sgd(0.1), tables=count, shard=True) for count in (1, 26))

    assert len(many.collectives) <= 2 * len(one.collectives)


def scanned(params, batch):
    def add(total, ids):
        return total + jnp.sum(jnp.sin(params["t0"][ids])), None

    return jax.lax.scan(add, 0.0, batch["t0"].reshape(-1, 2).T)[0]


def twice(params, batch):
    ids = batch["t0"].reshape(-1, 2)
    return jnp.sum(params["t0"][ids[:, 0]] * params["t0"][ids[:, 1]] * params["t0"][-1][None])


def in_bags(params, batch):
    return jnp.sum(jnp.sin(jaxkv.embedding_bag(params["t0"], batch["t0"].reshape(-1, 8))))


@pytest.mark.parametrize("loss", [scanned, twice, in_bags])
def test_no_device_gets_the_whole_batchs_rows(loss):
    report = audited(jaxkv.sgd(0.1), loss=loss, shard=True)

    assert report.ok
    assert received(report) <= 3 * 1024 * WIDTH * 4


WRAPPED = jaxkv.accumulate(
    optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.adam(0.1, sparse_mode="catch_up")), 2
)


@pytest.mark.parametrize(
    ("optimizer", "devices", "width"),
    [
        (ADAM, 1, 1),
        (ADAM, 1, 200),
        (ADAM, 4, 64),
        pytest.param(WRAPPED, 4, 24, marks=pytest.mark.slow),
    ],
)
def test_a_packed_step_stays_in_place(optimizer, devices, width):
    sizes = {"rows": 4_000_000, "width": width, "ids": 4096 // devices}
    report = audited(optimizer, devices, **sizes, shard=True, pack=True)

    assert report.ok
    assert report.tables
    assert report.scratch_bytes < 32e6


def test_a_sharded_step_needs_a_quarter_of_the_table_and_its_state():
    rows, trainer = 100_001, jaxkv.Trainer(loss_fn, ADAM, shard=True)
    template = trainer.template(lambda: jnp.ones((rows, WIDTH)))
    memory = trainer.lower(template, np.arange(64)).compile().memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs

    assert held <= 1.1 * (3 * rows * WIDTH * 4) / 4


def test_a_replicated_step_leaves_the_partitioner_nothing_to_warn_of(capfd):
    def loss(table, batch):
        return jnp.sum((table[batch["head"]] - table[batch["tail"]] + table[-1][None]) ** 2)

    trainer = jaxkv.Trainer(loss, jaxkv.sgd(0.1))
    for size in (32, 30):
        batch = {"head": np.arange(size), "tail": np.arange(size)}
        trainer.lower(trainer.template(np.ones((1003, 8), "f")), batch).compile()

    assert capfd.readouterr().err == ""


def bytes_by_device():
    buffers = {
        shard.data.unsafe_buffer_pointer(): (shard.device, shard.data.nbytes)
        for array in jax.live_arrays()
        if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
        for shard in array.addressable_shards
    }
    totals = collections.Counter()
    for device, size in buffers.values():
        totals[device] += size
    return totals


@pytest.fixture
def no_cycle_collection():
    """A table must be freed with its last use, not when the collector happens to run."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_init_save_and_restore_keep_a_device_to_its_quarter(
    tmp_path, monkeypatch, no_cycle_collection
):
    rows, peaks = 100_001, collections.defaultdict(list)
    before = bytes_by_device()

    def measure(stage):
        peaks[stage].append(max((bytes_by_device() - before).values()))

    def watch(stage, method):
        call = getattr(Buffer, method)
        monkeypatch.setattr(Buffer, method, lambda *given: [call(*given), measure(stage)][0])

    trainer = jaxkv.Trainer(loss_fn, jaxkv.adam(0.1), shard=True)
    state = trainer.init(lambda: jax.random.normal(jax.random.key(0), (rows, WIDTH)))
    measure("init")
    expected = trainer.params(state)
    monkeypatch.setattr("jaxkv.distributed._chunks._CHUNK_BYTES", rows * WIDTH // 4)
    watch("save", "__getitem__")
    watch("restore", "__setitem__")
    jaxkv.save(tmp_path / "run", state)
    template = trainer.template(lambda: jnp.zeros((rows, WIDTH)))
    del state
    restored = jaxkv.restore(tmp_path / "run", like=template)

    for stage in ("init", "save", "restore"):
        assert 1 <= max(peaks[stage]) / (3 * rows * WIDTH * 4 / 4) <= 1.1, stage
    np.testing.assert_array_equal(trainer.params(restored), expected)
