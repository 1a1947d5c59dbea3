"""A sparse model behaves as it did."""

import os
import subprocess
import sys

import jax
import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD, Adagrad, Adam

import jaxkv
from tests.keras import models
from tests.keras.models import LARGE, assert_same, assert_trains_alike, examples, fit, twins


def sequential():
    """It is built only by its first batch."""
    table = layers.Embedding(LARGE, 4, mask_zero=True, activity_regularizer="l2")
    moving = layers.BatchNormalization(), layers.Dropout(0.3, seed=1)
    return keras.Sequential([table, layers.GlobalAveragePooling1D(), *moving, layers.Dense(1)])


def recurrent():
    table = layers.Embedding(LARGE, 4)
    return keras.Sequential([keras.Input((2,)), table, layers.GRU(3), layers.Dense(1)])


class Factors(keras.Model):
    """Two tables, of which one is read twice, a scalar, and a loss of its own."""

    def build(self, shape):
        self.users, self.items = (self.add_weight((LARGE, 4), "random_normal") for _ in "ui")
        self.offset = self.add_weight((), "ones")

    def call(self, ids):
        users, items = ops.take(self.users, ids[:, 0], 0), self.items[ids[:, 1]]
        self.add_loss(0.1 * ops.sum(self.items[ids[:, 0]] ** 2))
        return ops.sum(users * items, -1, keepdims=True) + self.offset

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight, training)


class Stacked(keras.Model):
    def build(self, shape):
        self.tables = self.add_weight((2, LARGE, 4), "random_normal", name="tables")

    def call(self, ids):
        return ops.sum(self.tables[0][ids[:, 0]] * self.tables[1][ids[:, 1]], -1, keepdims=True)


def frozen():
    ids = keras.Input((2,), dtype="int32")
    tables = [layers.Embedding(LARGE, 4, trainable=flag)(ids) for flag in (True, False)]
    return keras.Model(ids, layers.Dense(1)(layers.Flatten()(layers.Multiply()(tables))))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("make", [sequential, Factors, *map(slow, [recurrent, Stacked, frozen])])
def test_each_kind_of_model_trains_as_stock_at_the_cost_of_its_rows(make):
    options = {"metrics": ["mae"], "weighted_metrics": ["mse"]}
    pair = twins(lambda: Adagrad(0.1, global_clipnorm=1.0, use_ema=True), make, **options)
    x, y = examples(24)
    x[::3, 0], x[:, 1] = 0, x[:, 1] + 1  # Padding, where a table masks it.
    for model in pair:  # Those that are not built yet draw their weights now.
        keras.utils.set_random_seed(0)
        model(x)

    assert_trains_alike(pair, (x, y), sample_weight=np.linspace(0, 2, 24), validation_split=1 / 3)
    np.testing.assert_allclose(*(model.predict(x, verbose=0) for model in pair), atol=1e-5)
    models.assert_costs_only_rows(pair[0], x[:4], y[:4])


@pytest.mark.slow
def test_a_weight_that_the_loss_does_not_use_stays():
    def make():
        model = Factors()
        model.unused = model.add_weight((3, 2), "ones")
        model.build((None, 2))
        return model

    pair = twins(lambda: SGD(0.1, clipnorm=1.0, use_ema=True, gradient_accumulation_steps=2), make)
    assert_trains_alike(pair, examples(12))


@pytest.mark.slow
def test_stacked_tables_accumulate_as_stock_and_warn_of_the_cost():
    pair = twins(lambda: SGD(0.1, gradient_accumulation_steps=2), Stacked)
    for model in pair:
        keras.utils.set_random_seed(0)
        model.build((None, 2))

    with pytest.warns(UserWarning, match="gradient_accumulation_steps cannot list"):
        assert_trains_alike(pair, examples(12))


def test_a_model_may_be_made_sparse_after_compiling_and_training_and_twice():
    model = models.compiled(Adam(0.1), is_sparse=False)
    x, y = examples()
    fit(model, (x, y), epochs=1)
    before = model.get_weights()[0]

    assert jaxkv.keras.sparse(jaxkv.keras.sparse(model)) is model
    fit(model, (x[:4], y[:4]), epochs=1)

    moved = np.flatnonzero((model.get_weights()[0] != before).any(1))
    assert moved.tolist() == np.unique(x[:4]).tolist()
    assert type(model) is type(models.functional())


def test_compiling_again_takes_effect_though_every_shape_is_the_same():
    pair = twins(lambda: SGD(0.1))
    for model in pair:
        fit(model, examples(8))
        model.compile(SGD(0.1, clipvalue=0.05), "mae")

    assert_trains_alike(pair, examples(8))


@pytest.mark.slow
def test_layers_may_be_frozen_and_the_model_compiled_again():
    pair = twins(lambda: Adagrad(0.1, use_ema=True))
    assert_trains_alike(pair, examples())
    before = pair[0].get_weights()[0]

    for model in pair:
        model.get_layer("items").trainable = False
        model.compile(SGD(0.1, gradient_accumulation_steps=2), "mae")

    assert_trains_alike(pair, examples())
    np.testing.assert_array_equal(pair[0].get_weights()[0], before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"steps_per_execution": 4}, {"run_eagerly": True}, {"jit_compile": False}]
)
def test_each_way_of_running_steps_is_stock(options):
    pair = twins(lambda: Adagrad(0.1, gradient_accumulation_steps=2, use_ema=True), **options)
    assert_trains_alike(pair, examples(22), epochs=1)


def test_a_step_that_is_not_compiled_warns_of_its_copies():
    model = models.compiled(SGD(), lambda: models.functional(LARGE), run_eagerly=True)
    with pytest.warns(UserWarning, match="run_eagerly, each step copies every table"):
        model.make_train_function()


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_is_stock(policy):
    keras.config.set_dtype_policy(policy)
    pair = twins(lambda: Adagrad(0.1), lambda: models.functional(LARGE))
    x, y = examples()

    for model in pair:
        fit(model, (x, y))

    assert_same(*pair, tolerance=1e-2)  # XLA may keep more bits of a half float in either program.
    assert not np.array_equal(pair[0].get_weights()[0], models.compiled(SGD()).get_weights()[0])
    models.assert_costs_only_rows(pair[0], x[:4], y[:4])


@pytest.mark.slow
def test_callbacks_set_the_rate_and_restore_the_best_weights():
    pair = twins(lambda: SGD(0.1, gradient_accumulation_steps=2))
    for model in pair:
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * 3**epoch),
            keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
        ]
        checked = examples(seed=1)
        history = fit(model, examples(), epochs=9, validation_data=checked, callbacks=callbacks)
        assert 1 < len(history["loss"]) < 9

    assert_same(*pair)


@pytest.mark.slow
def test_train_step_takes_keras_own_state():
    """A loop of one's own has no backlog to carry, so each step makes and settles one."""
    options = {"gradient_accumulation_steps": 2, "use_ema": True, "ema_momentum": 0.5}
    (x, y), results = examples(20), []
    for model in twins(lambda: SGD(0.1, **options)):
        jaxkv.keras.step_of(model, x, y)
        lists = model.trainable_variables, [], model.optimizer.variables, model.metrics_variables
        state, step = tuple([v.value for v in own] for own in lists), jax.jit(model.train_step)
        for batch in zip(np.split(x, 5), np.split(y, 5), strict=True):
            _, state = step(state, batch)
        results.append(state)

    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), *results)


def test_a_train_step_of_ones_own_is_refused():
    class Own(keras.Sequential):
        def train_step(self, state, data):
            return super().train_step(state, data)

    patched = models.functional()
    patched.train_step = lambda state, data: ({}, state)

    for model in Own(), patched:
        with pytest.raises(ValueError, match="has its own train_step"):
            jaxkv.keras.sparse(model)


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match=r"takes a keras\.Model, but got Embedding"):
        jaxkv.keras.sparse(layers.Embedding(3, 2))
    with pytest.raises(TypeError, match="must map the paths of weights"):
        jaxkv.keras.sparse(models.functional(), False)
    model = jaxkv.keras.sparse(models.compiled(SGD()), {"items": False})
    with pytest.raises(ValueError, match=r"names \['items'\], but .* \['items/embeddings'"):
        fit(model, examples())


@pytest.mark.parametrize("use_ema", [False, True])
@pytest.mark.parametrize("choices", [{"items": False}, {"head/kernel": True}])
def test_a_refused_step_leaves_the_weights_as_they_were(choices, use_ema):
    model = jaxkv.keras.sparse(models.compiled(SGD(use_ema=use_ema)), choices)
    before = model.get_weights()

    with pytest.raises(ValueError, match="sparse"):
        fit(model, examples())

    np.testing.assert_equal(model.get_weights(), before)
    assert np.isfinite(fit(jaxkv.keras.sparse(model), examples(4), epochs=1)["loss"])


@pytest.mark.slow
def test_a_train_step_of_ones_own_can_be_sparse_with_our_optimizer():
    class Own(keras.Sequential):
        def train_step(self, state, data):
            (weights, others, opt_state, metrics), (x, y) = state, data

            def loss_fn(weights):
                return ops.mean((self.stateless_call(weights, others, x)[0] - y) ** 2)

            loss, grads = jaxkv.value_and_grad(loss_fn)(weights)
            weights, opt_state = self.optimizer.stateless_apply(opt_state, grads, weights)
            return {"loss": loss}, (weights, others, opt_state, metrics)

    def made(kind, is_sparse):
        make = lambda: kind([keras.Input((2,), dtype="int32"), models.functional(LARGE)])  # noqa: E731
        return models.compiled(jaxkv.keras.Optimizer(jaxkv.adam, 0.1), make, is_sparse)

    pair = made(Own, False), made(keras.Sequential, True)
    for model in pair:
        fit(model, examples())

    assert_same(*pair)
    models.assert_costs_only_rows(pair[0], *examples(4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"KERAS_BACKEND": "numpy"}, "needs Keras's JAX backend, but this one is 'numpy'"),
        ({"KERAS_BACKEND": "no such backend"}, "needs Keras (with KERAS_BACKEND=jax)"),
        ({"KERAS_NNX_ENABLED": "true"}, "does not work in Keras's NNX mode"),
    ],
)
def test_another_backend_is_refused(variables, message):
    code = "import sys, jaxkv; assert 'keras' not in sys.modules\n"
    code += "jaxkv.keras.sparse(sys.modules['keras'].Sequential())"
    command, variables = [sys.executable, "-c", code], os.environ | variables

    assert message in subprocess.run(command, env=variables, capture_output=True, text=True).stderr
