"""What crosses between the host and the device follows the misses."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.tables.cache import _rows
from tests.tables.cache.runs import DEVICE, make_trainer

ROWS, WIDTH, BATCH = 10_000, 64, 500
ROW_BYTES = 3 * WIDTH * 4  # A weight, and Adam's two moments.
TABLE = np.ones((ROWS, WIDTH), np.float32)


def squares(table, ids):
    return (table[ids] ** 2).sum()


@pytest.fixture(scope="module")
def trainer():
    return make_trainer(jaxkv.adam(0.1), squares, offload=True, cache=0.1)


@pytest.fixture
def state(trainer):
    """Its cache is full, and has the first 1000 rows."""
    batches = np.arange(1000, dtype=np.int32).reshape(-1, BATCH)
    return trainer.fit(trainer.init(TABLE), batches, progress=False)[0]


@pytest.fixture
def crossed(state, monkeypatch):
    """The sizes of the arrays that go from one of JAX's devices to another."""
    sizes, put = [], jax.device_put

    def counting(tree, place):
        sizes.extend(leaf.nbytes for leaf in jax.tree.leaves(tree))
        with jax.transfer_guard_device_to_device("allow"):
            return put(tree, place)

    monkeypatch.setattr(jax, "device_put", counting)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        yield sizes


@pytest.mark.parametrize("misses", [0, 100, 400])
def test_the_bytes_of_a_step_follow_its_misses(trainer, state, crossed, misses):
    steps, hot = 6, np.arange(BATCH - misses)
    new = 1000 + np.arange(steps * misses).reshape(steps, misses)
    batches = [np.append(hot, own).astype(np.int32) for own in new]

    _, history = trainer.fit(state, batches, progress=False)

    np.testing.assert_allclose(history["cache/hit_rate"], 1 - misses / BATCH, rtol=1e-6)
    rows = sum(crossed) / steps - 2 * 4 * BATCH  # A slot is sent for each read and each write.
    assert 1.5 * misses * ROW_BYTES <= rows <= 3 * misses * ROW_BYTES


def test_a_look_at_the_state_brings_home_only_the_rows_that_changed(trainer, state, crossed):
    jax.block_until_ready(state)
    state, _ = trainer.step(state, np.arange(BATCH, dtype=np.int32) % 50)
    crossed.clear()

    jax.block_until_ready(state)

    assert 50 * ROW_BYTES <= sum(crossed) < 100 * ROW_BYTES


def test_the_device_has_nothing_as_long_as_the_table(state):
    arrays = state.table.cache.in_slots(state.table.leaves)

    assert {len(x) for x in arrays if x.ndim and x.devices() == {DEVICE}} == {ROWS // 10}


def test_a_move_copies_neither_the_slots_nor_the_tables():
    arrays = [jax.ShapeDtypeStruct((10**6, *row), x) for row, x in [((), "int32"), ((8,), "f")]]
    rows = [like.update(shape=(64, *like.shape[1:])) for like in arrays]
    homes, leaving = dict(enumerate(arrays)), dict(enumerate(rows))

    swap = _rows._swap.lower(arrays, rows[0], rows)
    exchange = _rows._put_and_take.lower(homes, rows[0], leaving, rows[0])

    assert all(x.compile().memory_analysis().temp_size_in_bytes < 10**5 for x in (swap, exchange))
