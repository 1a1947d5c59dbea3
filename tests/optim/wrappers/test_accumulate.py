"""`jaxkv.accumulate`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import RowSparse
from tests.optim.sparse_runs import ROWS, WIDTH, dense, make_batches, make_params, run, sparse


def compiled_step(tx):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def ones_for(ids, rows):
    return RowSparse(ids, np.ones(len(ids), np.float32), (rows,))


@pytest.mark.parametrize(("gradient", "every"), [(sparse, 1), (sparse, 3), (dense, 2)])
def test_equals_multi_steps(gradient, every):
    rate, params, batches = optax.linear_schedule(0.1, 0.01, 3), make_params(), make_batches()
    ours = jaxkv.accumulate(optimizer=jaxkv.adamw(rate, sparse_mode="dense"), every=every)
    expected = run(optax.MultiSteps(optax.adamw(rate), every), params, batches, dense)[2]
    chex.assert_trees_all_close(run(ours, params, batches, gradient)[2], expected, atol=2e-6)


@pytest.mark.parametrize("decay_per", ["row", "entry"])
def test_two_halves_equal_one_batch(decay_per):
    tx = jaxkv.adam(optax.linear_schedule(0.1, 0.01, 3), weight_decay=0.3, decay_per=decay_per)
    params, halves = make_params(), make_batches(6)
    whole = {
        "ids": halves["ids"].reshape(3, -1),
        "values": halves["values"].reshape(3, -1, WIDTH) / 2,
        "bias": halves["bias"].reshape(3, 2, WIDTH).mean(1),
    }
    found, state, history = run(jaxkv.accumulate(tx, 2), params, halves)
    expected, expected_state, _ = run(tx, params, whole)
    chex.assert_trees_all_close((found, state.inner_state), (expected, expected_state), atol=1e-6)
    assert state.inner_state.count == 3
    for name, weights in history.items():
        np.testing.assert_array_equal(weights[0], params[name])
        np.testing.assert_array_equal(weights[2], weights[1])
    np.testing.assert_array_equal(found["table"][ROWS - 3 :], params["table"][ROWS - 3 :])


@pytest.mark.parametrize(
    ("rows", "make"),
    [
        (20_001, lambda: jaxkv.accumulate(jaxkv.sgd(1.0), 3)),
        (20_002, optax.inject_hyperparams(lambda: jaxkv.accumulate(jaxkv.sgd(1.0), 3))),
    ],
    ids=["plain", "rebuilt_at_each_call"],
)
def test_a_small_last_batch_ends_a_step_of_large_ones(rows, make):
    tx, table = make(), np.zeros(rows, np.float32)
    step, state, expected = compiled_step(tx), tx.init(table), table.copy()
    for ids in (np.arange(5000), np.arange(4000, 9000), np.array([1, 1, 20_000])) * 2:
        table, state = step(table, state, ones_for(ids, rows))
        np.add.at(expected, ids, -1 / 3)
    np.testing.assert_allclose(table, expected, rtol=1e-6)


@pytest.mark.parametrize("max_entries", [None, 1, 5000])
def test_a_step_compiled_before_larger_batches_ends_a_step_of_them(max_entries):
    rows = 20_003
    tx = jaxkv.accumulate(jaxkv.sgd(1.0), 2, max_entries=max_entries)
    table, expected = np.zeros((2, rows), np.float32)
    step, state = compiled_step(tx), tx.init(table)
    table = jnp.asarray(table)
    for ids in (np.arange(2), np.arange(2), np.arange(5000), np.arange(2)):
        table, state = step(table, state, ones_for(ids, rows))
        np.add.at(expected, ids, -1 / 2)
    np.testing.assert_array_equal(table, expected)


def test_dense_sparse_and_empty_gradients_mix():
    rows = 5000
    tx, table = jaxkv.accumulate(jaxkv.sgd(1.0), 2), jnp.zeros(rows)
    step, state = compiled_step(tx), tx.init(table)
    whole, some, none = np.ones(rows, np.float32), ones_for([7, 7], rows), ones_for([], rows)
    for grad in (whole, some, some, whole, some, none):
        table, state = step(table, state, grad)
    np.testing.assert_array_equal(table, np.where(np.arange(rows) == 7, -4, -1))


def test_a_non_finite_gradient_does_not_outlive_its_step():
    batches = make_batches(4, ids=[2, 5])
    batches["values"][0, 0], batches["bias"][1] = np.inf, np.nan
    tx = jaxkv.accumulate(jaxkv.apply_if_finite(jaxkv.sgd(1.0), 5), 2)
    found, expected = run(tx, make_params(), batches)[0], make_params()
    expected["table"][[2, 5]] -= batches["values"][2:].mean(0)
    expected["bias"] -= batches["bias"][2:].mean(0)
    chex.assert_trees_all_close(found, expected, atol=1e-6)


@pytest.mark.parametrize("tx", [jaxkv.sgd(1.0, 0.5), optax.sgd(1.0, 0.5)], ids=["jaxkv", "optax"])
def test_narrow_gradients_are_summed_in_float32(tx):
    grads = np.ones((512, 2), jnp.bfloat16)  # A bfloat16 sum would stop at 256.
    found = run(jaxkv.accumulate(tx, 512), np.zeros(2, jnp.bfloat16), grads, jnp.asarray)[0]
    np.testing.assert_array_equal(found.astype(np.float32), [-1, -1])


def test_eager_calls_step_and_skip():
    tx = jaxkv.apply_if_finite(jaxkv.accumulate(jaxkv.sgd(1.0), 2), 5)
    weight, seen = jnp.zeros(()), []
    state = tx.init(weight)
    for grad in (1.0, np.nan, 3.0, 5.0):
        updates, state = tx.update(jnp.float32(grad), state, weight)
        weight = optax.apply_updates(weight, updates)
        seen.append(float(weight))
    assert seen == [0, 0, -2, -2]


@pytest.mark.parametrize("every", [0, -1, 2.0, True])
def test_refuses_a_bad_count(every):
    with pytest.raises(ValueError, match="every must be"):
        jaxkv.accumulate(jaxkv.sgd(1.0), every)


def test_an_injected_count_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(jaxkv.accumulate)(jaxkv.sgd(1.0), 2).init(make_params())


def test_refuses_a_gradient_of_another_shape():
    tx = jaxkv.accumulate(jaxkv.sgd(1.0), 2)
    with pytest.raises(ValueError, match="has shape"):
        tx.update(ones_for([1], 5), tx.init(np.zeros(4, np.float32)))
