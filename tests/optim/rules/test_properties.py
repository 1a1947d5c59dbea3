"""What holds for every row of the table of optimizers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from jaxkv import RowSparse
from tests.optim.table import OPTIMIZERS
from tests.optim.training import normal, sparse_steps, step, train, train_eagerly

pytestmark = pytest.mark.parametrize("name", OPTIMIZERS)

SHAPE = (100, 3)  # Enough rows for repeats to be merged as they are in a large table.
IDS = np.int32([40, 7, 40, -1, 63, 100, 7, 40])
TOUCHED = [7, 40, 63]
VALUES = normal(1, (len(IDS), 3))
START = normal(0, SHAPE)


@functools.cache
def stepper(name):
    """The first state, and a compiled step that fails if it has to be traced again."""
    optimizer = OPTIMIZERS[name](weight_decay=0.1)
    traces = []

    @jax.jit
    def advance(table, state, ids, values):
        traces.append(table)
        assert len(traces) == 1, "The step was traced twice."
        return step(optimizer, table, state, RowSparse(ids, values, SHAPE))

    return jax.device_get(optimizer.init(START)), advance


def warmed_up(name):
    """Weights and state after a step that touched the first and last rows, and the step."""
    state, advance = stepper(name)
    return jax.device_get(
        advance(START, state, np.int32([0, 99, 7, *range(1, 6)]), VALUES)
    ), advance


def bits(table, state, rows):
    return [np.asarray(x)[rows].view(np.uint32) for x in (table, *state.slots.values())]


def test_compiles_once(name):
    _, advance = stepper(name)
    table, state = START, OPTIMIZERS[name](weight_decay=0.1).init(START)
    for shift in range(3):
        table, state = advance(table, state, IDS + shift, VALUES)
    assert state.count == 3


def test_lazy_leaves_other_rows_bit_identical(name):
    old, advance = warmed_up(name)
    new = advance(*old, IDS, VALUES)
    others = np.setdiff1d(np.arange(SHAPE[0]), TOUCHED)
    chex.assert_trees_all_equal(bits(*new, others), bits(*old, others))
    assert np.all(np.asarray(new[0])[TOUCHED] != old[0][TOUCHED])


def test_padding_alone_changes_nothing(name):
    old, advance = warmed_up(name)
    new = advance(*old, np.full_like(IDS, -1), np.full_like(VALUES, np.nan))
    chex.assert_trees_all_equal(bits(*new, ...), bits(*old, ...))


def test_a_row_listed_with_zeros_is_touched(name):
    old, advance = warmed_up(name)
    table, _ = advance(*old, IDS, np.zeros_like(VALUES))
    assert np.all(np.asarray(table)[TOUCHED] != old[0][TOUCHED])  # Weight decay moved them.


def test_order_does_not_matter(name):
    old, advance = warmed_up(name)
    order = np.random.default_rng(0).permutation(len(IDS))
    shuffled = advance(*old, IDS[order], VALUES[order])
    chex.assert_trees_all_close(shuffled, advance(*old, IDS, VALUES), rtol=1e-5, atol=1e-6)


def test_dense_mode_equals_filling_with_zeros(name):
    old, _ = warmed_up(name)
    filled, real = np.zeros(SHAPE, np.float32), np.isin(IDS, TOUCHED)
    np.add.at(filled, IDS[real], VALUES[real])
    optimizer = OPTIMIZERS[name](weight_decay=0.1, sparse_mode="dense")
    old = jax.tree.map(jnp.asarray, old)
    found = step(optimizer, *old, RowSparse(IDS, VALUES, SHAPE))
    expected = step(OPTIMIZERS[name](weight_decay=0.1), *old, filled)
    chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=1e-6)


def test_keeps_types_and_structure(name):
    optimizer = OPTIMIZERS[name]()
    params = {
        "tables": [np.ones((5, 2, 3), jnp.bfloat16), np.ones(5, np.float16)],
        "dense": (np.ones((), np.float32), np.ones((0, 2), np.float32)),
        "frozen": np.ones(2, np.float32),
        "integers": np.arange(3, dtype=np.int32),
        "nothing": None,
    }

    def advance(params, state):
        grads = params | {
            "tables": [RowSparse([1, 1], t[:2], t.shape) for t in params["tables"]],
            "frozen": None,
            "integers": np.zeros(3, jax.dtypes.float0),
        }
        updates, state = optimizer.update(grads, state, params)
        assert [type(update) for update in updates["tables"]] == [RowSparse] * 2
        assert [update.shape for update in updates["dense"]] == [(), (0, 2)]
        return jaxkv.apply_updates(params, updates), state

    old = jax.eval_shape(lambda params: (params, optimizer.init(params)), params)
    assert jax.eval_shape(advance, *old) == old


def squared_error(table, ids, target=0.0):
    return jnp.sum((table[ids] - target) ** 2) / 2


def test_converges(name):
    steps, target = 1500, normal(2, (6, 3))
    batches = np.random.default_rng(0).integers(0, 6, (steps, 8), np.int32)
    # The loss is steep so that the posterior from which `sgld` samples is narrow.
    steepness = 1e4 if name == "sgld" else 1.0
    first_rate = {"adadelta": 10.0, "lars": 5.0}.get(name, 0.5 if "adagrad" in name else 0.1)

    def schedule(count):
        return first_rate / steepness * (1 - count / steps) ** 2

    # The weights of FTRL would follow a falling rate to zero.
    optimizer = OPTIMIZERS[name](0.5 if name == "ftrl" else schedule)

    def gradient(table, ids):
        return jaxkv.grad(squared_error)(table, ids, jnp.asarray(target)[ids]) * steepness

    table, _ = jax.jit(lambda table: train(optimizer, table, batches, gradient))(START[:6])
    assert_allclose(table, target, atol=0.05)


@pytest.mark.slow
def test_half_precision_tracks_float32(name):
    # Multiples of 1/16 are exact in all three types, so the runs see the same numbers.
    start, values = np.round(START * 16) / 16, np.round(normal(1, (5, *VALUES.shape)) * 16) / 16
    values[0] = 0  # Fresh state and a zero gradient leave only epsilon to divide by.

    def run(dtype):
        gradients = sparse_steps([IDS] * len(values), values.astype(dtype), SHAPE)
        return jax.device_get(train_eagerly(OPTIMIZERS[name](), start.astype(dtype), gradients))

    halves = (jnp.float16, jnp.bfloat16)
    (exact, _), *runs = map(run, (jnp.float32, *halves))
    assert np.isfinite(exact).all()
    for dtype, (table, state) in zip(halves, runs, strict=True):
        assert all(np.isfinite(slot).all() for slot in state.slots.values())
        assert_allclose(state.master, exact, rtol=1e-5, atol=1e-5)
        assert_array_equal(table, state.master.astype(dtype), strict=True)


def large_step(name):
    """A whole training step, and abstract arguments with a table of 2M x 64."""
    optimizer = OPTIMIZERS[name]()
    table = jax.ShapeDtypeStruct((2_000_000, 64), jnp.float32)

    def advance(table, state, ids):
        return step(optimizer, table, state, jaxkv.grad(squared_error)(table, ids))

    return advance, table, jax.eval_shape(optimizer.init, table)


@pytest.mark.parametrize("in_scan", [False, True], ids=["alone", "in_scan"])
def test_stays_in_place(name, in_scan):
    advance, table, state = large_step(name)

    def loop(table, state, batches):
        return jax.lax.scan(
            lambda carry, ids: (advance(*carry, ids), None), (table, state), batches
        )[0]

    ids = jax.ShapeDtypeStruct((3, 4096) if in_scan else (4096,), jnp.int32)
    donated = jax.jit(loop if in_scan else advance, donate_argnums=(0, 1))
    memory = donated.lower(table, state, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16e6
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1000


def test_lowers_for_every_platform(name):
    advance, table, state = large_step(name)
    ids = jax.ShapeDtypeStruct((4096,), jnp.int32)
    platforms = ("cpu", "cuda", "tpu")
    exported = jax.export.export(jax.jit(advance), platforms=platforms)(table, state, ids)
    assert exported.platforms == platforms
    assert exported.out_avals == exported.in_avals[:-1]
