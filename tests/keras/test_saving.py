"""A run that is saved and taken up again ends where an unbroken one does."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint

import jaxkv
from jaxkv.keras import Optimizer
from tests.keras import models
from tests.keras.models import assert_same, examples, fit

# An epoch of 11 batches ends in the middle of a window.
OPTIONS = {"gradient_accumulation_steps": 3, "use_ema": True, "ema_momentum": 0.8}
OPTIMIZERS = [
    lambda: keras.optimizers.Adam(0.05, **OPTIONS),
    lambda: Optimizer(jaxkv.rowwise_adam, 0.05, b1=0.5, weight_decay=0.1),
]
SCHEDULE = keras.optimizers.schedules.CosineDecay(0.05, 30)
MORE = [
    lambda: keras.optimizers.LossScaleOptimizer(OPTIMIZERS[0]()),
    lambda: keras.optimizers.Lamb(0.05, clipnorm=0.1, **OPTIONS),
    lambda: Optimizer(jaxkv.dcasgd, SCHEDULE, **OPTIONS),
    lambda: Optimizer(jaxkv.adam, 0.05, mu_dtype=jnp.bfloat16, weight_decay=SCHEDULE),
]


def slow(values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, *slow(MORE)])
def test_a_checkpoint_in_the_middle_of_an_epoch_goes_on_alike(optimizer, tmp_path):
    model, (x, y) = models.compiled(optimizer()), examples()
    weights = np.float32(np.arange(44) // 4 != 6)  # A batch whose rows hold no gradient.
    saving = ModelCheckpoint(tmp_path / "model.keras", save_freq=7)
    fit(model, (x, y), epochs=1, sample_weight=weights, callbacks=[saving])

    loaded = jaxkv.keras.sparse(keras.models.load_model(tmp_path / "model.keras"))
    fit(loaded, (x[28:], y[28:]), epochs=1, sample_weight=weights[28:])

    assert_same(loaded, model)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_backup_and_restore_resumes_a_broken_run(optimizer, tmp_path):
    def fail(epoch, logs):
        if epoch == 1:
            raise RuntimeError("broken")

    whole, broken, resumed = (models.compiled(optimizer()) for _ in range(3))
    fit(whole, examples())
    with pytest.raises(RuntimeError, match="broken"):
        callbacks = [BackupAndRestore(tmp_path), LambdaCallback(on_epoch_begin=fail)]
        fit(broken, examples(), callbacks=callbacks)

    history = fit(resumed, examples(), callbacks=[BackupAndRestore(tmp_path)])

    assert len(history["loss"]) == 1
    assert_same(resumed, whole)


@pytest.mark.slow
def test_loading_weights_into_a_model_that_has_trained_on_starts_from_them(tmp_path):
    model, twin = (models.compiled(OPTIMIZERS[0]()) for _ in range(2))
    for own in model, twin:
        fit(own, examples(), epochs=1)
    model.save_weights(tmp_path / "model.weights.h5")

    fit(model, examples(28, seed=1), epochs=1)
    model.load_weights(tmp_path / "model.weights.h5")
    for own in model, twin:
        fit(own, examples(seed=2), epochs=1)

    assert_same(model, twin)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_the_averages_outlive_a_prediction(devices, tmp_path):
    with keras.distribution.DataParallel(devices=jax.devices()[:devices]).scope():
        model = models.compiled(keras.optimizers.SGD(use_ema=True))
        fit(model, examples(4))
        before = models.arrays(model)

        model.predict(examples(4)[0], verbose=0)
        model.save(tmp_path / "model.keras")

        np.testing.assert_equal(models.arrays(model), before)
        assert np.isfinite(fit(model, examples(4))["loss"]).all()


@pytest.mark.slow
def test_a_model_with_a_stock_optimizer_opens_without_jaxkv(tmp_path):
    model, (x, _) = models.compiled(OPTIMIZERS[0]()), examples()
    fit(model, examples())
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", x)
    code = """
import sys, warnings
sys.modules["jaxkv"] = None
import keras, numpy as np
warnings.simplefilter("error", UserWarning)  # As of an optimizer with other variables.
np.save("y.npy", keras.models.load_model("model.keras").predict(np.load("x.npy")))
"""

    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)

    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model.predict(x, verbose=0), atol=1e-6)


def test_the_stored_form_of_our_optimizer_opens():
    rule = {"module": "builtins", "class_name": "function", "config": "jaxkv>rowwise_adam"}
    stored = {"class_name": "Optimizer", "registered_name": "jaxkv>Optimizer"}
    stored["config"] = {"rule": rule, "settings": {"b1": 0.5}, "learning_rate": 0.25, "clipnorm": 2}
    model = models.compiled(keras.saving.deserialize_keras_object(stored))
    model.optimizer.build(model.trainable_variables)

    config = model.optimizer.get_config()
    assert (config["learning_rate"], config["clipnorm"]) == (0.25, 2)
    assert (config["rule"]["config"], config["settings"]) == (rule["config"], {"b1": 0.5})
    # Keras stores them by their order: its own two, the count, and then each slot of each weight.
    shapes = [(), (), (), (40, 4), (8, 1), (1,), (40,), (8,), (1,)]
    assert [tuple(variable.shape) for variable in model.optimizer.variables] == shapes
