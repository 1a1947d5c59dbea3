"""MindSpore's sparse example, from the loss function to the new weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.compat import mindspore
from tests.compat.replay import MINDSPORE, mindspore_optimizer

OPTIONS = {"learning_rate": 0.1, "weight_decay": 0.9, "loss_scale": 2.0}
FTRL = ([0.7884067, 0.68213105, 1], 0.6821311)
LAZY_ADAM = ([0.9, 0.9, 1], 0.9)
NETWORKS = [network for network in MINDSPORE["networks"] if "error" not in network]


def one_step(optimizer, shape, sparse="auto"):
    def loss_fn(params):
        return jnp.sum(params["weight1"][jnp.array([0, 0, 1])] + params["weight2"])

    @jax.jit
    def step(params):
        grads = jaxkv.grad(loss_fn, sparse=sparse)(params)
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    return jax.device_get(step({name: np.ones(shape, "f4") for name in ("weight1", "weight2")}))


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (jaxkv.ftrl(**OPTIONS, decay_per="entry"), FTRL),
        (jaxkv.lazy_adam(**OPTIONS), LAZY_ADAM),
        (mindspore.create_optimizer("FTRL", **OPTIONS), FTRL),
        (mindspore.create_optimizer("LazyAdam", **OPTIONS), LAZY_ADAM),
    ],
    ids=["ftrl", "lazy_adam", "FTRL", "LazyAdam"],
)
def test_example(optimizer, expected):
    rows, weight2 = expected
    params = one_step(optimizer, (3, 1, 2))
    np.testing.assert_allclose(params["weight1"].ravel(), np.repeat(rows, 2), rtol=1e-5)
    np.testing.assert_allclose(params["weight2"], weight2, rtol=1e-5)
    assert (params["weight1"][2] == 1).all()


@pytest.mark.parametrize("network", NETWORKS, ids=lambda n: f"{n['optimizer']}-{n['gather']}")
def test_recorded_networks(network):
    """The six others failed in MindSpore's gather, before any optimizer ran."""
    sparse = False if network["gather"] == "Gather" else "auto"
    params = one_step(mindspore_optimizer(network), tuple(network["shape"]), sparse)
    for name, weight in params.items():
        np.testing.assert_allclose(weight.ravel(), network[name], rtol=1e-5)
