"""What a step sends and holds, read from its compiled program and from the devices."""

import collections
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv.tables.mesh._shards import Shards
from tests.store.helpers import bytes_sent
from tests.train import plain_loop

WIDTH, IDS = 16, np.arange(64, dtype=np.int32) * 37


def loss_fn(table, ids):
    return jnp.sum(table[ids] ** 2)


def step_program(rows, shard):
    trainer = jaxkv.Trainer(loss_fn, jaxkv.adam(0.1), shard=shard)
    return plain_loop.step_program(trainer, trainer.init(lambda: jnp.ones((rows, WIDTH))), IDS)


@pytest.mark.parametrize("shard", [False, True])
def test_bytes_exchanged_follow_the_batch_and_not_the_table(shard):
    small, large = (bytes_sent(*step_program(rows, shard)) for rows in (10_001, 100_001))
    batch_rows = IDS.size * WIDTH * 4

    assert small == large
    # Shards answer for the weight and both moments; replicas send only their part's gradient.
    assert batch_rows / 4 <= large <= (4.5 if shard else 0.5) * batch_rows


def test_a_sharded_step_needs_a_quarter_of_the_table_and_its_state():
    rows = 100_001
    step, *arguments = step_program(rows, shard=True)
    memory = step.lower(*arguments).compile().memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs

    assert held <= 1.1 * (3 * rows * WIDTH * 4) / 4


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
    chunks, from_chunks = Shards.chunks, Shards.from_chunks

    def measure(stage):
        peaks[stage].append(max((bytes_by_device() - before).values()))

    def watched_chunks(shards):
        for chunk in chunks(shards):
            measure("save")
            yield chunk

    def watched_from_chunks(shards, parts):
        filled = from_chunks(shards, parts)
        measure("restore")
        return filled

    trainer = jaxkv.Trainer(loss_fn, jaxkv.adam(0.1), shard=True)
    state = trainer.init(lambda: jax.random.normal(jax.random.key(0), (rows, WIDTH)))
    measure("init")
    expected = trainer.params(state)
    monkeypatch.setattr(Shards, "chunks", watched_chunks)
    monkeypatch.setattr(Shards, "from_chunks", watched_from_chunks)
    jaxkv.save(tmp_path / "run", state)
    template = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    del state
    restored = jaxkv.restore(tmp_path / "run", like=template)

    for stage in ("init", "save", "restore"):
        assert 1 <= max(peaks[stage]) / (3 * rows * WIDTH * 4 / 4) <= 1.1, stage
    np.testing.assert_array_equal(trainer.params(restored), expected)
