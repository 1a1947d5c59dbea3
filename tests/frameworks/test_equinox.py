"""Equinox, against `eqx.filter_value_and_grad` and optax."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from tests.frameworks import helpers
from tests.frameworks.helpers import BATCHES, ROWS, WIDTH, assert_close, sparse_paths


class Model(eqx.Module):
    embed: eqx.nn.Embedding
    norm: eqx.nn.BatchNorm
    activation: Callable
    dropout: eqx.nn.Dropout
    head: eqx.nn.MLP

    def __init__(self, key):
        self.embed = eqx.nn.Embedding(ROWS, WIDTH, key=key)
        self.norm = eqx.nn.BatchNorm(WIDTH, "batch", momentum=0.5, mode="batch")
        self.activation = jnp.tanh
        self.dropout = eqx.nn.Dropout(0.5)
        self.head = eqx.nn.MLP(WIDTH, "scalar", 4, 1, key=key)

    def __call__(self, row, state, key):
        hidden, state = self.norm(self.embed(row), state)
        return self.head(self.dropout(self.activation(hidden), key=key)), state


def loss_fn(model, batch, key, model_state):
    each = jax.vmap(model, in_axes=(0, None, 0), out_axes=(0, None), axis_name="batch")
    predictions, state = each(batch["id"], model_state, jax.random.split(key, len(batch["id"])))
    return jnp.mean((predictions - batch["y"]) ** 2), {"model_state": state}


@eqx.filter_jit(donate="all-except-first")
def step(given, model, state, opt_state):
    value_and_grad, tx, batch, count = given
    key = jax.random.fold_in(jax.random.key(1), count)
    (loss, aux), grads = value_and_grad(loss_fn, has_aux=True)(model, batch, key, state)
    updates, opt_state = tx.update(grads, opt_state, model)
    return jaxkv.apply_updates(model, updates), aux["model_state"], opt_state, loss


def arrays(tree):
    return eqx.filter(tree, eqx.is_array)


@pytest.fixture(scope="module")
def fresh():
    made = eqx.nn.make_with_state(Model)(jax.random.key(0))
    return lambda: jax.tree.map(lambda x: jnp.copy(x) if eqx.is_array(x) else x, made)


def train(model, state, tx, value_and_grad):
    opt_state, losses = tx.init(arrays(model)), []
    for count, batch in enumerate(BATCHES):
        given = value_and_grad, tx, batch, np.array(count, np.int32)
        model, state, opt_state, loss = step(given, model, state, opt_state)
        losses.append(loss)
    return model, state, np.array(losses)


@pytest.fixture(scope="module")
def dense(fresh):
    return arrays(train(*fresh(), helpers.optimizers()[1], eqx.filter_value_and_grad))


def test_training_matches_dense(fresh, dense):
    trained = train(*fresh(), helpers.optimizers()[0], jaxkv.value_and_grad)

    assert_close(arrays(trained), dense)


def test_a_step_with_adam_is_in_place(fresh):
    (model, state), tx = fresh(), jaxkv.adam(0.1)
    given = jaxkv.value_and_grad, tx, BATCHES[0], np.array(0, np.int32)

    lowered = step.lower(given, model, state, tx.init(arrays(model)))

    helpers.assert_in_place(lowered.compile().compiled)


@pytest.mark.parametrize("layout", helpers.LAYOUTS)
@pytest.mark.slow
def test_the_trainer_matches_dense(fresh, dense, layout):
    model, state = fresh()
    sparse = eqx.tree_at(lambda m: m.embed.weight, jax.tree.map(lambda _: "auto", model), True)

    trained = helpers.fit(
        loss_fn, model, helpers.layout(layout, sparse), key=jax.random.key(1), model_state=state
    )

    assert_close(arrays(trained), dense)
    assert trained[0].activation is jnp.tanh and trained[0].dropout.p == 0.5


class Scaled(eqx.Module):
    embed: eqx.nn.Embedding
    temperature: float


def scaled_loss(model, ids):
    return jnp.sum(jax.vmap(model.embed)(ids)) / model.temperature


def test_a_float_field_is_a_setting_as_in_equinox():
    model = Scaled(eqx.nn.Embedding(weight=jnp.ones((10, 2))), temperature=0.5)

    grads = jaxkv.grad(scaled_loss)(model, jnp.array([3]))

    assert sparse_paths(grads) == ["embed/weight"]
    assert grads.temperature is None


def test_the_trainer_leaves_a_float_field_alone():
    model = Scaled(eqx.nn.Embedding(weight=jnp.ones((10, 2))), temperature=0.5)
    trainer = jaxkv.Trainer(scaled_loss, jaxkv.sgd(1.0), devices=jax.devices()[:1])

    trained = trainer.params(trainer.step(trainer.init(model), np.array([3]))[0])

    assert trained.temperature == 0.5
    assert trained.embed.weight[3].tolist() == [-1, -1]
