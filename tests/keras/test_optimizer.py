"""`jaxkv.keras.Optimizer`, against a loop of one's own with the same rule."""

import functools

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.keras import Optimizer
from tests.keras import models
from tests.keras.models import LARGE, assert_trains_alike, examples, fit

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
RULES = [x for x in map(vars(jaxkv).get, jaxkv.__all__) if hasattr(x, "__signature__")]


def own_loop(optimizer, weights, data):
    """What `fit` should give for `models.functional`."""

    def loss_fn(weights, x, y):
        table, kernel, bias = weights
        return jnp.mean((table[x].reshape(len(x), -1) @ kernel + bias - y) ** 2)

    @jax.jit
    def step(weights, state, x, y):
        updates, state = optimizer.update(jaxkv.grad(loss_fn)(weights, x, y), state, weights)
        return jaxkv.apply_updates(weights, updates), state

    state, batches = optimizer.init(weights), [np.split(x, len(x) // 4) for x in data]
    for batch in 2 * list(zip(*batches, strict=True)):
        weights, state = step(weights, state, *batch)
    return weights


def assert_follows(optimizer, expected, **options):
    model = models.compiled(optimizer)
    expected = own_loop(expected, model.get_weights(), examples())

    fit(model, examples(), **options)

    for found, weight in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(found, weight, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rule", [x if x is jaxkv.rowwise_adagrad else slow(x) for x in RULES])
def test_each_rule_gives_the_weights_of_a_loop_of_ones_own(rule):
    assert_follows(Optimizer(rule, learning_rate=0.02), rule(0.02))


@pytest.mark.parametrize(
    "rule", [jaxkv.rowwise_adam, *map(slow, [jaxkv.lamb, jaxkv.lars, jaxkv.nadam, jaxkv.ftrl])]
)
def test_keras_options_work_around_a_rule(rule):
    options = {"global_clipnorm": 0.5, "gradient_accumulation_steps": 2}
    clipped = optax.chain(jaxkv.clip_by_global_norm(0.5), rule(0.02, weight_decay=0.1))
    optimizer = keras.optimizers.LossScaleOptimizer(
        Optimizer(rule, 0.02, weight_decay=0.1, **options), initial_scale=4.0
    )
    assert_follows(optimizer, jaxkv.accumulate(clipped, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        functools.partial(jaxkv.adamw, mask=[True, True, False], weight_decay=0.5),
        functools.partial(jaxkv.sgd, weight_decay=0.5, decay_per="entry", max_norm=0.1),
        functools.partial(jaxkv.adam, sparse_mode="dense"),
        lambda rate: optax.chain(jaxkv.clip_by_global_norm(0.5), jaxkv.lazy(optax.yogi(rate))),
    ],
)
def test_settings_and_chains_reach_the_rule(rule):
    assert_follows(Optimizer(rule, 0.02, loss_scale_factor=8.0), rule(0.02))


def test_callbacks_set_the_rate():
    callback = keras.callbacks.LearningRateScheduler(lambda epoch: [0.1, 0.02][epoch])
    expected = jaxkv.rowwise_adagrad(lambda count: jnp.where(count < 11, 0.1, 0.02))
    assert_follows(Optimizer(jaxkv.rowwise_adagrad, 1), expected, callbacks=[callback])


@pytest.mark.slow
def test_the_rate_may_be_a_schedule():
    optimizer = Optimizer(jaxkv.adam, keras.optimizers.schedules.CosineDecay(0.05, 20))
    assert_follows(optimizer, jaxkv.adam(optax.cosine_decay_schedule(0.05, 20)))


@pytest.mark.slow
def test_tables_may_have_ours_and_the_rest_a_stock_optimizer():
    by_path = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.05))
    by_path[".*embeddings"] = Optimizer(jaxkv.rowwise_adam, 0.02)
    parts = {"table": jaxkv.rowwise_adam(0.02), "rest": optax.sgd(0.05)}
    expected = jaxkv.partition(parts, ["table", "rest", "rest"])
    assert_follows(keras.optimizers.MultiOptimizer(by_path), expected)


@pytest.mark.slow
def test_use_ema_averages_as_keras_does():
    options = {"use_ema": True, "ema_momentum": 0.8}
    ours = models.compiled(Optimizer(jaxkv.sgd, 0.1, **options))
    twin = models.compiled(Optimizer(jaxkv.sgd, 0.1, **options), is_sparse=False)
    assert_trains_alike([ours, twin], examples())


@pytest.mark.parametrize("options", [{}, slow({"clipnorm": 1.0, "use_ema": True})])
def test_a_step_costs_only_its_rows_and_uses_the_kernels(options):
    optimizer = Optimizer(jaxkv.rowwise_adagrad, 0.1, **options)
    model = models.compiled(optimizer, lambda: models.functional(LARGE))
    models.assert_costs_only_rows(model, *examples(4))


def test_it_warns_in_a_model_that_is_not_sparse():
    optimizer = Optimizer(jaxkv.adam, 0.1)
    model = models.compiled(optimizer, lambda: models.functional(LARGE), is_sparse=False)
    step, *arguments = jaxkv.keras.step_of(model, *examples(4))
    with pytest.warns(UserWarning, match=r"items/embeddings.* Call jaxkv\.keras\.sparse"):
        step.trace(*arguments)


@pytest.mark.parametrize(
    ("rule", "settings", "name"),
    [
        (jaxkv.sgd, {"decay_per": "entry"}, "decay_per"),
        (jaxkv.adam, {"sparse_mode": "dense"}, "sparse_mode"),
        (lambda rate: jaxkv.accumulate(jaxkv.sgd(rate), 2), {}, "a rule that is a chain"),
    ],
)
def test_a_rule_that_needs_the_sparse_gradient_is_refused_with_keras_options(rule, settings, name):
    model = models.compiled(Optimizer(rule, 0.1, clipnorm=1.0, **settings))
    with pytest.raises(ValueError, match=f"with {name}.* cannot have clipnorm"):
        fit(model, examples())


@pytest.mark.parametrize(
    ("arguments", "settings", "error", "message"),
    [
        ((jaxkv.adam(0.1), 0.1), {}, TypeError, "takes the function that makes an optimizer"),
        ((jaxkv.adam, optax.constant_schedule(1)), {}, TypeError, "keras.optimizers.schedules"),
        (
            (jaxkv.adam, 0.1),
            {"weight_decay": optax.constant_schedule(1)},
            TypeError,
            "weight_decay",
        ),
        ((jaxkv.adam, 0.1), {"beta_1": 0.5}, TypeError, "beta_1"),
        ((jaxkv.adam, 0.1), {"sparse_mode": "catch_up"}, ValueError, "cannot take sparse_mode"),
    ],
)
def test_wrong_arguments_are_refused(arguments, settings, error, message):
    with pytest.raises(error, match=message):
        Optimizer(*arguments, **settings)


def test_keras_own_weight_decay_is_refused():
    model = models.compiled(Optimizer(jaxkv.adamw, 0.1))
    with pytest.raises(ValueError, match="has no exclude_from_weight_decay"):
        model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.optimizer.weight_decay = 0.1
    with pytest.raises(ValueError, match="Pass weight_decay to"):
        fit(model, examples())


@pytest.mark.parametrize("rule", [optax.adam, optax.sgd])
def test_a_rule_of_optax_is_refused_with_the_remedy(rule):
    with pytest.raises((TypeError, ValueError), match=r"jaxkv\.lazy"):
        fit(models.compiled(Optimizer(rule, 0.1)), examples())
