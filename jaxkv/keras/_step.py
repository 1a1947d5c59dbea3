"""The training step of a sparse model, in place of Keras's own."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import keras

from jaxkv.autodiff import value_and_grad

from ._applying import apply_gradients
from ._backlog import all_caught_up, new_backlog
from ._carrier import packed, unpacked
from ._private import loss_function, metrics_function, owners_of


def train_step(model: keras.Model, choices: Mapping[str, bool], state: Any, data: Any) -> Any:
    """As `keras.Model.train_step`. `choices` is the argument `sparse`."""
    (weights, others, values, metrics), given = unpacked(state)
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    variables = _by_name(model.trainable_variables)

    def loss_fn(weights: dict[str, jax.Array], *others: Any) -> Any:
        ordered = [weights[name] for name in variables]
        return loss_function(model)(ordered, *others, training=True, optimizer_variables=values)

    wanted = {name: choices.get(variable.path, "auto") for name, variable in variables.items()}
    differentiate = value_and_grad(loss_fn, has_aux=True, sparse=wanted)
    (_, (loss, y_pred, others, metrics)), grads = differentiate(
        dict(zip(variables, weights, strict=True)), others, metrics, x, y, sample_weight
    )
    owners, grads = owners_of(model.optimizer), [grads[name] for name in variables]
    weights, values, backlog = apply_gradients(
        model, choices, grads, list(weights), list(values), given or new_backlog(owners, values)
    )
    logs, metrics = metrics_function(model)(metrics, loss, x, y, y_pred, sample_weight)
    if given:
        return logs, packed((weights, others, values, metrics), backlog)
    values = all_caught_up(owners, weights, values, backlog.averaged_at)
    return logs, (weights, others, values, metrics)


def _by_name(variables: list[keras.Variable]) -> dict[str, keras.Variable]:
    """The variables in order, by what messages call them. Layers of one name share a path."""
    counts = collections.Counter(own.path for own in variables)
    return {
        x.path if counts[x.path] == 1 else f"{x.path} ({i})": x for i, x in enumerate(variables)
    }
