"""Adam's missed steps against their sum term by term, from gradients far below `eps` to huge."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv

RATE, EPS, STEPS = 0.01, 1e-8, 1200
GRADS = np.geomspace(1e-13, 1e2, 31, dtype=np.float32)
STARTS = np.array([0, 1, 3, 10, 100, 255, 256])  # The one step at which each row has a gradient.


@jax.jit
def weights_after_each_step(b1, b2):
    optimizer = jaxkv.adam(RATE, b1, b2, EPS, sparse_mode="catch_up")
    rows, table = jnp.arange(len(STARTS)), jnp.zeros((len(STARTS), len(GRADS)))

    def step(carry, count):
        table, state = carry
        ids = jnp.where(count == STARTS, rows, -1)
        grad = jaxkv.RowSparse(ids, jnp.broadcast_to(GRADS, table.shape), table.shape)
        updates, state = optimizer.update(grad, state, table)
        table = optax.apply_updates(table, updates)
        return (table, state), jaxkv.current(table, state)[rows]

    return jax.lax.scan(step, (table, optimizer.init(table)), jnp.arange(STEPS))[1]


def summed_in_float64(b1, b2):
    count, grads = np.arange(1, STEPS + 1)[:, None, None], GRADS.astype(np.float64)
    age = count - 1 - STARTS[None, :, None]
    mu = (1 - b1) * grads * b1 ** np.abs(age) / (1 - b1**count)
    nu = (1 - b2) * grads**2 * b2 ** np.abs(age) / (1 - b2**count)
    return np.cumsum(np.where(age >= 0, -RATE * mu / (np.sqrt(nu) + EPS), 0), axis=0)


@pytest.mark.parametrize(
    ("b1", "b2", "bound"),
    [(0.9, 0.999, 5e-6), (0.99, 0.999, 5e-6), (0.9, 0.95, 5e-6), (0.9, 0.9, 5e-5)],
)
def test_the_error_is_within_what_the_manual_states(b1, b2, bound):
    b1, b2 = np.float32(b1), np.float32(b2)
    expected = summed_in_float64(float(b1), float(b2))

    np.testing.assert_allclose(weights_after_each_step(b1, b2), expected, rtol=bound, atol=0)
