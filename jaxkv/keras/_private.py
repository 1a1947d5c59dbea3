"""All that jaxkv uses of Keras beyond its documented API. A test notices if any of it changes."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras


def loss_function(model: keras.Model) -> Callable[..., Any]:
    """What Keras's own step differentiates."""
    return model.compute_loss_and_updates


def metrics_function(model: keras.Model) -> Callable[..., Any]:
    """What Keras's own step ends with. It gives the logs and the metrics' new variables."""
    return model._update_metrics_variables


def build_for(model: keras.Model, batch: Any) -> None:
    """Makes the variables of a model, its metrics and its optimizer, as `fit` does first."""
    model._assert_compile_called("fit")
    model._symbolic_build(data_batch=batch)


def after_each_sync(model: keras.Model, function: Callable[[], None]) -> None:
    """Calls `function` whenever `fit` has put its arrays back into the variables.

    Keras does that before a callback or anyone else can read them.
    """
    sync = model.state_sync

    def state_sync() -> None:
        sync()
        function()

    model.state_sync = state_sync


class Owner(NamedTuple):
    """The optimizer that steps one weight, and the places of what it keeps among all `variables`.

    Attributes:
        optimizer: One that wraps no other.
        iterations: Its number of batches, without those that loss scaling skipped.
        average: The weight's moving average, under `use_ema`.
        accumulator: The sum of its gradients, under `gradient_accumulation_steps`.
    """

    optimizer: keras.Optimizer
    iterations: int
    average: int | None
    accumulator: int | None


def owners_of(optimizer: keras.Optimizer) -> list[Owner]:
    """The owner of each weight for which an optimizer was built."""
    places = {id(variable): i for i, variable in enumerate(optimizer.variables)}
    owners = {}
    for own in _innermost(optimizer):
        none = [None] * len(own._trainable_variables)
        averages = own._model_variables_moving_average if own.use_ema and own.built else none
        sums = own._accumulated_gradients if own.gradient_accumulation_steps and own.built else none
        for weight, *kept in zip(own._trainable_variables, averages, sums, strict=True):
            owners[id(weight)] = Owner(
                own, places[id(own._iterations)], *(places.get(id(x)) for x in kept)
            )
    return [owners[id(weight)] for weight in optimizer._trainable_variables]


def _innermost(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from _innermost(optimizer.inner_optimizer)
    elif isinstance(optimizer, keras.optimizers.MultiOptimizer):
        yield from optimizer.optimizers
    else:
        yield optimizer


class JointOptimizer(keras.Optimizer):
    """An optimizer that gets all gradients in one call, where `update_step` gets one at a time."""

    @abc.abstractmethod
    def update_all(self, grads: list[Any], weights: list[keras.Variable], rate: Any) -> None:
        """Steps the weights that it was built for. One that is left out has None in `grads`."""

    def _backend_update_step(
        self, grads: Sequence[Any], variables: Sequence[Any], rate: Any
    ) -> None:
        given, weights = (
            dict(zip(map(id, variables), grads, strict=True)),
            self._trainable_variables,
        )
        self.update_all([given.get(id(weight)) for weight in weights], list(weights), rate)
