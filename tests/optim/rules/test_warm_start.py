"""FTRL's `keep_warm_start` under a rate that changes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.optim.training import normal, step, train

STEPS = 200
SCHEDULES = {
    "rising": optax.linear_schedule(0.0, 0.1, STEPS // 2),
    "rising and falling": optax.warmup_cosine_decay_schedule(1e-5, 0.1, 50, STEPS),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tiny_gradients_leave_the_weight_near_its_start(name, dtype):
    optimizer = jaxkv.ftrl(SCHEDULES[name], l1=0.01, l2=0.1, keep_warm_start=True)
    ids = np.arange(STEPS) % 7 == 0  # Row 1 sees the rate only now and then.

    def gradient(_, is_listed):
        return jaxkv.RowSparse(jnp.array([0, 2 - is_listed]), jnp.full(2, 1e-6), (3,))

    found, _ = jax.jit(lambda: train(optimizer, jnp.ones(3, dtype), ids, gradient))()
    np.testing.assert_allclose(np.float32(found), 1, atol=1e-4)


@pytest.mark.parametrize("name", SCHEDULES)
def test_without_penalties_it_is_adagrad_at_the_same_rates(name):
    rate, start, grads = SCHEDULES[name], normal(0, 5), normal(1, (STEPS, 5))
    grads[0] = 0  # At a rate of zero, FTRL does not add to its sum of squares.
    found, _ = train(jaxkv.ftrl(rate, keep_warm_start=True), start, grads)
    np.testing.assert_allclose(found, train(optax.adagrad(rate, eps=0), start, grads)[0], atol=1e-5)


def test_the_rate_may_also_be_raised_by_making_the_optimizer_again():
    make = lambda rate: jaxkv.ftrl(rate, keep_warm_start=True, multi_precision=False)  # noqa: E731
    weights, state = jnp.ones(2), make(1.0).init(jnp.ones(2))
    for rate in 0.001, 0.01, 0.1:
        weights, state = step(make(rate), weights, state, jnp.full(2, 1e-6))
    np.testing.assert_allclose(weights, 1, atol=1e-5)
