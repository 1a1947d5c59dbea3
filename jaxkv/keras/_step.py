"""The training step of a sparse model, in place of Keras's own."""

import functools
from collections.abc import Mapping
from typing import Any

import keras

from jaxkv.autodiff import worded_value_and_grad

from ._applying import apply_gradients
from ._backlog import new_backlog, with_averages_caught_up
from ._costs import Choice, Costs
from ._private import State, loss_function, metrics_function, owners_of, packed, unpacked


def train_step(model: keras.Model, choices: Mapping[str, Choice], given: Any, data: Any) -> Any:
    """As `keras.Model.train_step`. A state without a backlog gets one for this step alone."""
    (state, carried), costs = unpacked(given), Costs(model, choices)
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    loss_fn = functools.partial(
        loss_function(model), training=True, optimizer_variables=state.optimizer
    )
    differentiate = worded_value_and_grad(
        loss_fn, has_aux=True, sparse=costs.choices, wording=costs
    )
    (_, (loss, y_pred, non_trainable, metrics)), grads = differentiate(
        state.weights, state.non_trainable, state.metrics, x, y, sample_weight
    )

    owners = owners_of(model.optimizer)
    backlog = new_backlog(owners, state.optimizer) if carried is None else carried
    weights, opt_state, backlog = apply_gradients(model, owners, costs, grads, state, backlog)
    if carried is None:
        opt_state = with_averages_caught_up(owners, weights, opt_state, backlog.lags)
    logs, metrics = metrics_function(model)(metrics, loss, x, y, y_pred, sample_weight)
    new = State(weights, non_trainable, opt_state, metrics)
    return logs, packed(new, None if carried is None else backlog)
