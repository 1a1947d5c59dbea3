"""`DynamicLossScale`."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import DynamicLossScale, RowSparse

SETTINGS = {
    "loss_scale": 27.0,
    "counter": 1,
    "period": 3,
    "factor": 3.0,
    "min_loss_scale": 0.5,
    "max_loss_scale": 100.0,
}


@jax.jit
def scales_after(scale, finite):
    def step(scale, finite):
        scale = scale.adjust(finite)
        return scale, scale.loss_scale

    return jax.lax.scan(step, scale, finite)[1]


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda scale: jax.tree.map(lambda x: x, scale),
        jax.jit(lambda scale: scale),
        lambda scale: pickle.loads(pickle.dumps(scale)),
        dataclasses.replace,
    ],
)
def test_every_field_survives_a_round_trip(round_trip):
    back = round_trip(DynamicLossScale(**SETTINGS))
    assert {name: getattr(back, name).item() for name in SETTINGS} == SETTINGS


def test_follows_a_python_twin():
    finite = np.concatenate([np.random.default_rng(0).random(280) < 0.8, np.zeros(21, bool)])
    scale, counter, expected = 27.0, 1, []
    for good in finite:
        counter = counter + 1 if good else 0
        if not good:
            scale = max(scale / 3, 0.5)
        elif counter == 3:
            scale, counter = min(scale * 3, 100.0), 0
        expected.append(scale)
    assert {0.5, 100.0} <= set(expected)
    found = scales_after(DynamicLossScale(**SETTINGS), finite)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("limit", [{}, {"max_loss_scale": 3e38}])
def test_stays_finite_through_300_doublings_and_then_falls(limit):
    scales = np.asarray(scales_after(DynamicLossScale(period=1, **limit), np.arange(301) < 300))
    assert np.isfinite(scales).all() and (scales > 0).all()
    assert scales[-1] == scales[-2] / 2


def test_float16_training_goes_on_after_overflows():
    tx = jaxkv.apply_if_finite(jaxkv.adam(0.02, eps=1e-15), 100)
    ids = np.array([1, 3, 3])

    def loss(table):
        # Unscaled, these gradients are below the least float16.
        return 1e-9 * jnp.sum((table[ids].astype(jnp.float32) - 1) ** 2)

    def step(carry, _):
        table, state, scale = carry
        grads = scale.unscale(jaxkv.grad(lambda table: scale.scale(loss(table)))(table))
        updates, state = tx.update(grads, state, table)
        scale = scale.adjust(jaxkv.all_finite(grads))
        return (optax.apply_updates(table, updates), state, scale), None

    @jax.jit
    def train(table, scale):
        return jax.lax.scan(step, (table, tx.init(table), scale), length=600)[0]

    scale = DynamicLossScale(period=1, max_loss_scale=2.0**100)
    table, state, _ = jax.device_get(train(np.zeros((5, 2), np.float16), scale))
    assert 0 < state.total_notfinite < 300
    np.testing.assert_allclose(table[:, 0], [0, 1, 0, 1, 0], atol=0.02)


def test_scaling_and_unscaling_happen_in_float32():
    scale = DynamicLossScale(2.0**20)
    assert scale.scale(np.float16(4)) == 2.0**22
    small = np.full(1, 2.0**-10, np.float16)
    grads = scale.unscale({"rows": RowSparse([1], small, (3,)), "dense": small, "none": None})
    assert grads["rows"].values[0] == grads["dense"][0] == 2.0**-30
    assert grads["none"] is None


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_scale": 0.0},
        {"loss_scale": float("nan")},
        {"loss_scale": 2.0**30},
        {"min_loss_scale": 1e-50},
        {"max_loss_scale": 1e39},
        {"factor": 1.0},
        {"period": 0},
        {"period": 2.5},
    ],
)
def test_refuses_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        DynamicLossScale(**settings)


@pytest.mark.parametrize("finite", [1.0, np.ones(2, bool)])
def test_adjust_takes_one_boolean(finite):
    with pytest.raises(TypeError, match="all_finite"):
        DynamicLossScale().adjust(finite)
