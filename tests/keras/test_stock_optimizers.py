"""Keras's optimizers on the touched rows, against the same optimizers in stock Keras."""

import functools
import gc
import weakref

import keras
import numpy as np
import pytest
from keras import optimizers as stock

import jaxkv
from jaxkv.kernels import xla_only
from tests.keras import models
from tests.keras.models import LARGE, assert_same, assert_trains_alike, fit, twins

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
large = functools.partial(models.functional, LARGE)
PAIRS = stock.LossScaleOptimizer, stock.MultiOptimizer
RULES = {
    name: rule
    for name, rule in vars(stock).items()
    if isinstance(rule, type) and issubclass(rule, keras.Optimizer)
    if rule not in (keras.Optimizer, *PAIRS)
}
VARIANTS = {
    "amsgrad": lambda: stock.Adam(0.05, amsgrad=True, epsilon=1e-2),
    "nesterov": lambda: stock.SGD(0.05, momentum=0.9, nesterov=True),
    "centered": lambda: stock.RMSprop(0.01, momentum=0.5, centered=True, epsilon=1e-2),
    "l1": lambda: stock.Ftrl(0.1, l1_regularization_strength=0.1, beta=0.1),
    "other power": lambda: stock.Ftrl(0.1, learning_rate_power=-0.3),
    "decay": lambda: stock.SGD(0.05, weight_decay=0.5),
    "clipped lamb": lambda: stock.Lamb(0.05, clipnorm=0.1, gradient_accumulation_steps=2),
    **{name: functools.partial(rule, learning_rate=0.05) for name, rule in RULES.items()},
}
AVERAGE = {"use_ema": True, "ema_momentum": 0.8}
OPTIONS = {
    "none": {},
    "clipnorm": {"clipnorm": 0.05},
    "clipvalue": {"clipvalue": 0.01},
    "global_clipnorm": {"global_clipnorm": 0.05},
    "loss_scale_factor": {"loss_scale_factor": 128.0},
    "schedule": {"learning_rate": stock.schedules.ExponentialDecay(0.2, 5, 0.5)},
    "use_ema": AVERAGE,
    "ema_overwrite_frequency": AVERAGE | {"ema_overwrite_frequency": 4},
    "accumulation": {"gradient_accumulation_steps": 3},
    "all": AVERAGE | {"gradient_accumulation_steps": 3, "global_clipnorm": 0.05},
    "all, overwritten": AVERAGE
    | {"gradient_accumulation_steps": 3, "clipnorm": 0.05, "ema_overwrite_frequency": 2},
}


def sampled(names, *quick):
    return [name if name in quick else slow(name) for name in names]


def adagrad(name):
    return stock.Adagrad(**{"learning_rate": 0.1} | OPTIONS[name])


def scaled(optimizer):
    return stock.LossScaleOptimizer(optimizer, initial_scale=4.0, dynamic_growth_steps=3)


@pytest.mark.parametrize("name", sampled(VARIANTS, "Adam", "Ftrl", "Lamb", "Adafactor"))
def test_with_every_row_touched_each_optimizer_is_stock(name):
    assert_trains_alike(twins(VARIANTS[name], lambda: models.functional(6)), models.every_row())


@pytest.mark.parametrize("name", sampled(OPTIONS, "all, overwritten", "schedule"))
def test_a_rule_that_leaves_absent_rows_alone_is_stock_with_each_option(name):
    assert_trains_alike(twins(lambda: adagrad(name)), models.examples())


@pytest.mark.parametrize("steps_per_execution", [slow(1), 4])
def test_loss_scaling_skips_the_batches_that_stock_skips(steps_per_execution):
    pair = twins(lambda: scaled(adagrad("all")), steps_per_execution=steps_per_execution)
    x, y = models.examples(66)
    y[[0, 13, 21, 37]] = np.inf  # Some end a window of accumulation, and some do not.

    for model in pair:
        fit(model, (x, y))

    assert_same(*pair)
    assert int(pair[0].optimizer.iterations) == (2 * 17 - 8) // 3


@pytest.mark.parametrize("every", [1, slow(3)])
def test_absent_rows_and_their_state_stay_as_they_are(every):
    """The twin takes stock steps, after each of which the absent rows are put back."""
    options = {"weight_decay": 0.5, "gradient_accumulation_steps": every if every > 1 else None}
    model, twin = twins(lambda: stock.AdamW(0.05, **options))
    twin.optimizer.build(twin.trainable_variables)
    x, y = models.examples(48)
    tables = [v for v in [*twin.weights, *twin.optimizer.variables] if v.shape == (40, 4)]

    fit(model, (x, y), epochs=1)
    for start in range(0, 48, 4 * every):
        before = [np.array(table.value) for table in tables]
        for first in range(start, start + 4 * every, 4):
            twin.train_on_batch(x[first : first + 4], y[first : first + 4])
        is_touched = np.isin(np.arange(40), x[start : start + 4 * every])[:, None]
        for table, old in zip(tables, before, strict=True):
            table.assign(np.where(is_touched, table.value, old))

    assert_same(model, twin)


@pytest.mark.slow
def test_a_small_batch_may_end_a_window_of_large_ones():
    pair = twins(lambda: adagrad("all"), lambda: models.functional(5000))
    assert_trains_alike(pair, models.examples(4003, 5000), batch_size=2000, epochs=3)


@pytest.mark.slow
def test_exclusions_and_optimizers_by_weight_are_kept():
    def optimizer():
        decayed = stock.AdamW(0.05, weight_decay=0.5)
        decayed.exclude_from_weight_decay(var_names=["embeddings"])
        by_path = stock.OptimizerMap(adagrad("all"))
        by_path["(items/embeddings|head/kernel)"] = decayed
        return stock.MultiOptimizer(by_path)

    assert_trains_alike(twins(optimizer, lambda: models.functional(6)), models.every_row())


@pytest.mark.slow
def test_each_optimizer_of_several_keeps_its_own_window():
    def optimizer():
        by_path = stock.OptimizerMap(stock.SGD(0.1, gradient_accumulation_steps=2))
        by_path["items/.*"] = adagrad("all")
        return scaled(stock.MultiOptimizer(by_path))

    assert_trains_alike(twins(optimizer), models.examples())


class Wrapper(keras.Optimizer):
    def __init__(self, inner, **options):
        super().__init__(0.0, **options)
        self.parts = {"inner": [inner]}

    def build(self, weights):
        super().build(weights)
        self.parts["inner"][0].build(weights)

    @property
    def variables(self):
        return super().variables + self.parts["inner"][0].variables

    def apply(self, grads, weights=None):
        self.parts["inner"][0].apply(grads, weights)


@pytest.mark.slow
def test_the_options_of_an_optimizer_inside_ones_own_are_found():
    assert_trains_alike(twins(lambda: Wrapper(adagrad("all"))), models.examples())
    model = models.compiled(Wrapper(stock.SGD(), gradient_accumulation_steps=2))
    with pytest.raises(ValueError, match="Set those on the SGD inside it"):
        fit(model, models.examples())


@pytest.mark.slow
def test_a_new_ema_momentum_counts_once_it_is_compiled():
    pair = twins(lambda: adagrad("use_ema"))
    for model in pair:
        for momentum, is_compiled in (0.8, False), (0.3, True), (0.99, False):
            model.optimizer.ema_momentum = momentum
            if is_compiled:
                model.make_train_function(force=True)
            for batch in zip(*(np.split(x, 5) for x in models.examples(20)), strict=True):
                model.train_on_batch(*batch)

    assert_same(*pair)


@pytest.mark.slow
def test_a_model_that_is_dropped_frees_its_optimizer():
    model = models.compiled(adagrad("all"))
    fit(model, models.examples())
    optimizer = weakref.ref(model.optimizer)

    del model
    gc.collect()

    assert optimizer() is None


def test_callbacks_see_the_averages_that_stock_has():
    pair = twins(lambda: adagrad("all"))
    histories = [
        fit(
            model,
            models.examples(),
            validation_data=models.examples(seed=1),
            callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)],
        )
        for model in pair
    ]

    assert_same(*pair)
    np.testing.assert_allclose(*(history["val_loss"] for history in histories), rtol=1e-5)


COSTS = {name: make for name, make in VARIANTS.items() if name not in ("Adafactor", "other power")}
COSTS |= {name: functools.partial(adagrad, name) for name in OPTIONS if "overw" not in name}
COSTS["scaled"] = lambda: scaled(adagrad("all"))


@pytest.mark.parametrize("name", sampled(COSTS, "Adam", "scaled"))
def test_a_step_costs_only_its_rows_and_uses_the_kernels(name):
    models.assert_costs_only_rows(models.compiled(COSTS[name](), large), *models.examples(4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adam", "scaled", "clipped lamb"])
def test_xla_alone_copies_no_table_either(name):
    model = models.compiled(COSTS[name](), large)
    with xla_only():
        step = jaxkv.keras.step_of(model, *models.examples(4))
        assert not jaxkv.explain_kernels(*step).native
        assert jaxkv.audit(*step).ok


WHOLE = {
    "regularizer": (stock.Adam, {"embeddings_regularizer": keras.regularizers.L2(0.1)}),
    "constraint": (stock.Adam, {"embeddings_constraint": keras.constraints.MaxNorm(0.05, axis=1)}),
    "Adafactor needs": (stock.Adafactor, {}),
    "Muon needs": (lambda: stock.Muon(exclude_embeddings=False), {}),
    "in 4 .* ema_overwrite_frequency": (lambda: adagrad("ema_overwrite_frequency"), {}),
}


@pytest.mark.parametrize("cause", sampled(WHOLE, "regularizer", "constraint"))
def test_work_on_a_whole_table_is_stock_and_warns_of_its_cost(cause):
    optimizer, table = WHOLE[cause]
    pair = twins(optimizer, lambda: large(**table))

    with pytest.warns(UserWarning, match=cause) as told:
        assert_trains_alike(pair, models.examples(20))

    assert all(
        "pass {'items/embeddings': False} to jaxkv.keras.sparse" in str(warning.message)
        for warning in told
    )


@pytest.mark.parametrize("cause", ["regularizer", "constraint", "Adafactor needs"])
def test_that_cost_can_be_refused_or_accepted(cause):
    optimizer, table = WHOLE[cause]
    model = models.compiled(optimizer(), lambda: large(**table))
    step, *arguments = jaxkv.keras.step_of(model, *models.examples(4))

    jaxkv.keras.sparse(model, {"items/embeddings": True})
    with pytest.raises(ValueError, match=f"cannot be met.*{cause}"):
        step.trace(*arguments)
    jaxkv.keras.sparse(model, {"items/embeddings": False})
    step.trace(*arguments)  # A warning would be an error.


@pytest.mark.slow
def test_reading_the_averages_after_every_batch_is_right_and_warns():
    pair = twins(lambda: adagrad("all"), large)
    x, y = models.examples(28)

    with pytest.warns(UserWarning, match="use_ema, each step costs the whole table"):
        for model in pair:
            for batch in zip(np.split(x, 7), np.split(y, 7), strict=True):
                model.train_on_batch(*batch)

    assert_same(*pair)
