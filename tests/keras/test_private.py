"""What jaxkv relies on in Keras beyond its documented API. If one fails, Keras has changed."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import keras
import numpy as np
from keras.optimizers import SGD, LossScaleOptimizer

import jaxkv
from jaxkv.keras import _private
from tests.keras import models


def test_keras_own_step_does_no_more_than_ours():
    step = ast.parse(textwrap.dedent(inspect.getsource(keras.Model.train_step)))
    called = {ast.unparse(node.func) for node in ast.walk(step) if isinstance(node, ast.Call)}

    assert {name.rpartition(".")[2] for name in called} == {
        *("unpack_x_y_sample_weight", "value_and_grad", "grad_fn"),
        *("stateless_apply", "_update_metrics_variables"),
    }


def test_the_loss_and_the_metrics_take_their_arguments_in_our_order():
    model = models.functional()
    batch = "x, y, sample_weight"
    found = [f(model) for f in (_private.loss_function, _private.metrics_function)]

    assert [", ".join(inspect.signature(function).parameters) for function in found] == [
        f"trainable_variables, non_trainable_variables, metrics_variables, {batch}, training, "
        "optimizer_variables",
        "metrics_variables, unscaled_loss, x, y, y_pred, sample_weight",
    ]


def test_an_owner_points_at_the_count_the_average_and_the_accumulator():
    inner = SGD(1.0, momentum=0.5, use_ema=True, gradient_accumulation_steps=2)
    optimizer, weight = LossScaleOptimizer(inner, initial_scale=2.0), keras.Variable([3.0])
    optimizer.build([weight])
    values = [variable.value for variable in optimizer.variables]
    _, values = optimizer.stateless_apply(values, [np.float32([10])], [weight.value])

    [owner] = _private.owners_of(optimizer)

    assert owner.optimizer is inner
    assert [values[place].item() for place in owner[1:]] == [1, 3, 5]
    assert optimizer.variables[0].shape == ()


def test_a_callback_that_reads_the_model_causes_a_sync():
    model, events = models.compiled(SGD(), is_sparse=False), []
    _private.after_each_sync(model, lambda: events.append(int(model.optimizer.iterations)))

    class Reading(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if batch == 1:
                assert self.model is model

    models.fit(model, models.examples(16), epochs=1, callbacks=[Reading()])

    assert sorted(set(events) - {0}) == [2, 4]


def test_fit_hands_on_an_extra_that_is_packed_into_its_state():
    model, seen = models.compiled(SGD(), is_sparse=False, steps_per_execution=2), []
    stock = model.train_step

    def train_step(given, data):
        state, count = _private.unpacked(given)
        logs, state = stock(tuple(state), data)
        return logs, _private.packed(_private.State(*state), count + 1)

    def wrap(function):
        def train_function(given, batches):
            logs, new = function(_private.packed(_private.State(*given), np.int32(0)), batches)
            state, count = _private.unpacked(new)
            seen.append(int(count))
            return logs, tuple(state)

        return train_function

    model.train_step = train_step
    _private.wrap_train_functions(model, wrap)
    models.fit(model, models.examples(20), epochs=1)

    assert seen == [2, 2, 1]


def test_no_other_module_uses_a_private_name_of_keras():
    ours = "".join(inspect.getsource(x) for x in [jaxkv.keras.Optimizer])
    for path in set(Path(_private.__file__).parent.glob("*.py")) - {Path(_private.__file__)}:
        source = path.read_text()
        names = re.findall(r"(?<!self)(?<!from )\.(?!_replace)(_[a-z]\w*)", source)
        assert "keras.src" not in source
        assert [name for name in names if f"self.{name} =" not in ours] == []
