"""A table that no gradient flows to lists no rows, whatever is done to it before the lookup."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv

PARAMS = {"frozen": jnp.ones((6, 2)), "trained": jnp.ones((6, 2))}
IDS = np.array([0, 1, 2, 3, 4, 5, 5])

TABLES = {
    "joined": lambda frozen, trained: jnp.concatenate([frozen, trained]),
    "joined and smaller": lambda frozen, trained: jnp.concatenate([trained, frozen[:1]]),
    "side by side": lambda frozen, trained: jnp.concatenate([frozen, trained], axis=1),
    "stacked": lambda frozen, trained: jnp.stack([frozen, trained], axis=1),
    "added": lambda frozen, trained: jax.nn.relu(frozen) + trained,
    "projected": lambda frozen, trained: frozen @ trained[:2],
    "padded": lambda frozen, trained: jnp.pad(frozen, [(1, 0), (0, 0)]) * trained.sum(),
    "written": lambda frozen, trained: jnp.zeros((9, 2)).at[:6].set(frozen) * trained.sum(),
    "tiled": lambda frozen, trained: jnp.tile(frozen.T, (1, 2)).T * trained.sum(),
    "zeroed": lambda frozen, trained: jax.jit(lambda x: x.at[0].set(0))(frozen) * trained.sum(),
}


def gradient(function):
    def loss_fn(params):
        return function(jax.lax.stop_gradient(params["frozen"]), params["trained"])[IDS].sum()

    found = jaxkv.grad(loss_fn)(PARAMS)
    trained = found["trained"] + jnp.zeros((6, 2))
    np.testing.assert_allclose(trained, jax.grad(loss_fn)(PARAMS)["trained"])
    return found, jaxkv.explain(loss_fn, PARAMS).leaves[0]


@pytest.mark.parametrize("name", TABLES)
def test_it_does_not_decay(name):
    grads, decision = gradient(TABLES[name])
    optimizer = jaxkv.adamw(0.1, weight_decay=0.1)
    updates, _ = optimizer.update(grads, optimizer.init(PARAMS), PARAMS)

    np.testing.assert_array_equal(optax.apply_updates(PARAMS, updates)["frozen"], 1)
    assert decision.sparse and "lists no rows" in decision.reason


@pytest.mark.parametrize(
    "function",
    [
        lambda frozen, trained: trained @ frozen.T,
        lambda frozen, trained: jax.nn.log_softmax(frozen @ trained.sum(0) + frozen[:, 0]),
        lambda frozen, trained: trained + frozen.sum(0)[None],
    ],
)
def test_a_frozen_layer_keeps_the_dense_zeros_that_stock_optax_takes(function):
    grads, decision = gradient(function)
    assert not decision.sparse
    np.testing.assert_array_equal(grads["frozen"], np.zeros((6, 2)))
