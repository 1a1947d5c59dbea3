"""Unusual but valid input, whose meaning must not be lost on the way to the rule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_an_integer_gradient_is_not_truncated_when_weights_are_left_out(name, sparse):
    weight, whole = jnp.ones(3), jnp.array([1, 0, 3])
    grad = jaxkv.RowSparse([0, 2], [1, 3], (3,)) if sparse else whole

    def stepped(optimizer, grad):
        updates, _ = jax.jit(optimizer.update)(grad, optimizer.init(weight))
        return optax.apply_updates(weight, updates)

    expected = stepped(getattr(optax, name)(0.5), whole.astype(jnp.float32))
    np.testing.assert_allclose(stepped(getattr(jaxkv, name)(0.5), grad), expected, rtol=1e-5)


def test_none_in_a_mask_leaves_the_default():
    params = {"w": jnp.ones(3)}
    found, expected = (
        jax.jit(tx.update)(params, tx.init(params), params)[0]["w"]
        for tx in (jaxkv.lars(0.1, trust_ratio_mask={"w": None}), optax.lars(0.1))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_lazy_link_passes_on_how_often_each_row_was_listed():
    weight, grad = jnp.ones(3), jaxkv.RowSparse([0, 0, 1], [1.0, 1.0, 1.0], (3,))
    tx = optax.chain(
        jaxkv.lazy(optax.clip(1.0)), jaxkv.sgd(1.0, weight_decay=0.25, decay_per="entry")
    )
    updates, _ = jax.jit(tx.update)(grad, tx.init(weight), weight)
    np.testing.assert_array_equal(updates.todense(), [-1.5, -1.25, 0])


def test_plain_sgd_sums_a_small_tables_many_repeats_before_rounding():
    grad = jaxkv.RowSparse(np.zeros(8192, int), np.full(8192, 0.2 / 8192, np.float32), (3,))
    weight, optimizer = np.ones(3, np.float32), jaxkv.sgd(1e-3)
    update, _ = optimizer.update(grad, optimizer.init(weight), weight)

    np.testing.assert_allclose(weight + update, [0.9998, 1, 1], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jax.numpy.bfloat16])
def test_the_largest_numbers_are_finite_and_opposite_infinities_are_not(dtype):
    largest = float(jax.numpy.finfo(dtype).max)
    rows = np.array([[largest] * 3, [np.inf, -np.inf, 0], [0, 0, np.nan], [0, np.inf, 0]], dtype)
    answers = [bool(jaxkv.all_finite(jaxkv.RowSparse([0], row[None], (2, 3)))) for row in rows]

    assert answers == [True, False, False, False]


def test_plain_sgd_adds_up_repeats_that_are_each_too_small_to_move_the_weight():
    table, tx = np.ones(2000, np.float32), jaxkv.sgd(1e-8)
    grad = jaxkv.RowSparse(np.full(1000, 7), np.ones(1000, np.float32), table.shape)
    found = jaxkv.apply_updates(table, tx.update(grad, tx.init(table), table)[0])
    np.testing.assert_allclose(1 - found[7], 1e-5, rtol=1e-2)
