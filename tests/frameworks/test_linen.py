"""Flax Linen with `TrainState`, against `jax.value_and_grad` and optax."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.training import train_state

import jaxkv
from tests.frameworks import helpers
from tests.frameworks.helpers import BATCHES, ROWS, WIDTH, assert_close, densified, sparse_paths


class Model(nn.Module):
    @nn.compact
    def __call__(self, ids):
        hidden = nn.Embed(ROWS, WIDTH, name="embed")(ids)
        hidden = nn.BatchNorm(use_running_average=False, momentum=0.5, name="norm")(hidden)
        hidden = nn.Dropout(0.5, deterministic=False)(hidden)
        return nn.Dense(1, name="head")(hidden)[:, 0]


class TrainState(train_state.TrainState):
    batch_stats: dict


def loss_fn(params, batch, key, model_state):
    predictions, changed = Model().apply(
        {"params": params, "batch_stats": model_state},
        batch["id"],
        rngs={"dropout": key},
        mutable="batch_stats",
    )
    return jnp.mean((predictions - batch["y"]) ** 2), {"model_state": changed["batch_stats"]}


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def step(value_and_grad, state, batch):
    key = jax.random.fold_in(jax.random.key(1), state.step)
    differentiate = value_and_grad(loss_fn, has_aux=True)
    (loss, aux), grads = differentiate(state.params, batch, key, state.batch_stats)
    return state.apply_gradients(grads=grads, batch_stats=aux["model_state"]), loss


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Model().init)(jax.random.key(0), BATCHES[0]["id"])


def first_state(variables, tx):
    return TrainState.create(apply_fn=None, tx=tx, **jax.tree.map(jnp.copy, variables))


def train(variables, tx, value_and_grad):
    state, losses = first_state(variables, tx).replace(step=jnp.int32(0)), []
    for batch in BATCHES:
        state, loss = step(value_and_grad, state, batch)
        losses.append(loss)
    return state.params, state.batch_stats, np.array(losses)


@pytest.fixture(scope="module")
def dense(variables):
    return train(variables, helpers.optimizers()[1], jax.value_and_grad)


def test_training_matches_dense(variables, dense):
    assert_close(train(variables, helpers.optimizers()[0], jaxkv.value_and_grad), dense)


def test_a_step_with_adam_is_in_place(variables):
    state = first_state(variables, jaxkv.adam(0.1))

    helpers.assert_in_place(step.lower(jaxkv.value_and_grad, state, BATCHES[0]).compile())


def test_the_dense_step_fails_the_check_for_being_in_place(variables):
    state = first_state(variables, helpers.optimizers()[1])
    compiled = step.lower(jax.value_and_grad, state, BATCHES[0]).compile()

    with pytest.raises(AssertionError):
        helpers.assert_in_place(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("layout", helpers.LAYOUTS)
def test_the_trainer_matches_dense(variables, dense, layout):
    trained = helpers.fit(
        loss_fn,
        variables["params"],
        helpers.layout(layout, {"embed": True, "norm": "auto", "head": "auto"}),
        key=jax.random.key(1),
        model_state=variables["batch_stats"],
    )

    assert_close(trained, dense)


def test_a_table_that_flax_casts_and_boxes_stays_sparse_and_in_place():
    boxed = nn.with_partitioning(nn.initializers.ones, (None, None))
    model, ids = nn.Embed(ROWS, WIDTH, dtype=jnp.bfloat16, embedding_init=boxed), BATCHES[0]["id"]
    params = model.init(jax.random.key(0), ids)
    state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=jaxkv.adam(0.1))

    def total(params):
        return model.apply(params, ids).astype(jnp.float32).sum()

    def cast_step(state):
        return state.apply_gradients(grads=jaxkv.grad(total)(state.params))

    grads = jax.jit(jaxkv.grad(total))(params)

    assert sparse_paths(grads) == ["params/embedding/value"]
    assert_close(densified(grads), jax.jit(jax.grad(total))(params))
    helpers.assert_in_place(jax.jit(cast_step, donate_argnums=0).lower(state).compile())
