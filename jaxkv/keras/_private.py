"""What jaxkv uses of Keras beyond its documented API. Tests notice if any of it changes."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import keras

Arrays = list[jax.Array]
TrainFunction = Callable[[Any, Iterator[Any]], tuple[Any, Any]]
"""What `fit` calls with the state and the batches. It gives the logs and the new state."""


class State(NamedTuple):
    """What `train_step` takes, which is the values of four lists of variables."""

    weights: Arrays
    non_trainable: Arrays
    optimizer: Arrays
    metrics: Arrays


def variables_of(model: keras.Model) -> tuple[list[keras.Variable], ...]:
    """The variables whose values are the `State`."""
    own = model.trainable_variables, model.non_trainable_variables
    return *own, model.optimizer.variables, model.metrics_variables


class _WithExtra(NamedTuple):
    """Stands for an optimizer's first variable, a scalar, since the state has no spare place.

    Keras gives each variable one sharding, and JAX applies that to all of a tree in its place.
    """

    value: jax.Array
    extra: Any


def packed(state: State, extra: Any) -> Any:
    """The state as Keras hands it on, with a tree of arrays that Keras does not notice, or None."""
    first, *others = state.optimizer
    head: Any = first if extra is None else _WithExtra(first, extra)
    return tuple(state._replace(optimizer=[head, *others]))


def unpacked(state: Any) -> tuple[State, Any]:
    """The inverse of `packed`."""
    own = State(*map(list, state))
    first, extra = own.optimizer[0], None
    if isinstance(first, _WithExtra):
        own.optimizer[0], extra = first
    return own, extra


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


def wrap_train_functions(model: keras.Model, wrap: Callable[[TrainFunction], Any]) -> None:
    """Puts `wrap(function)` in place of each `model.train_function` that Keras makes."""
    make = model.make_train_function

    def make_train_function(force: bool = False) -> None:
        if force or model.train_function is None:
            model.state_sync()  # A callback may ask for a new one while the old holds the state.
            # Given the same object again, `jit` would reuse its trace of the old loss or optimizer.
            model.train_step = functools.partial(model.train_step)
            make(force=True)
            model.train_function = wrap(model.train_function)

    model.make_train_function = make_train_function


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
    """The optimizer that steps one weight, and the places of what it keeps in `State.optimizer`.

    Attributes:
        optimizer: The innermost one, if some wrap others.
        iterations: Its number of batches, without those that loss scaling skipped.
        average: The weight's moving average, under `use_ema`.
        accumulator: The sum of its gradients, under `gradient_accumulation_steps`.
    """

    optimizer: keras.Optimizer
    iterations: int
    average: int | None
    accumulator: int | None

    @property
    def has_backlog(self) -> bool:
        return self.average is not None or self.accumulator is not None


def owners_of(optimizer: keras.Optimizer) -> list[Owner]:
    """The owner of each weight for which an optimizer was built."""
    places = {id(variable): i for i, variable in enumerate(optimizer.variables)}
    owners: dict[int, Owner] = {}
    for own in _with_inner(optimizer, []):
        if not own.built or id(own._iterations) not in places:
            continue
        none = [None] * len(own._trainable_variables)
        averages = own._model_variables_moving_average if own.use_ema else none
        sums = own._accumulated_gradients if own.gradient_accumulation_steps else none
        for weight, *kept in zip(own._trainable_variables, averages, sums, strict=True):
            if (outer := owners.get(id(weight))) and outer.has_backlog:
                raise ValueError(
                    f"{type(outer.optimizer).__name__} wraps another optimizer, so in a sparse "
                    "model it cannot have use_ema or gradient_accumulation_steps. Set those on "
                    f"the {type(own).__name__} inside it."
                )
            kept = [places.get(id(variable)) for variable in kept]
            owners[id(weight)] = Owner(own, places[id(own._iterations)], *kept)
    return [owners[id(weight)] for weight in optimizer._trainable_variables]


def _with_inner(optimizer: keras.Optimizer, found: list[Any]) -> list[keras.Optimizer]:
    """Adds an optimizer to `found`, and then those among its attributes, at any depth."""
    found.append(optimizer)
    for value in keras.tree.flatten(list(vars(optimizer).values())):
        if isinstance(value, keras.Optimizer) and value not in found:
            _with_inner(value, found)
    return found


class JointOptimizer(keras.Optimizer):
    """An optimizer that gets all gradients in one call, where `update_step` gets one at a time."""

    @abc.abstractmethod
    def update_all(self, grads: list[Any], weights: list[keras.Variable], rate: Any) -> None:
        """Steps the weights that it was built for. One that is left out has None in `grads`."""

    def _backend_update_step(self, grads: Sequence[Any], stepped: Sequence[Any], rate: Any) -> None:
        given = dict(zip(map(id, stepped), grads, strict=True))
        weights = list(self._trainable_variables)
        self.update_all([given.get(id(weight)) for weight in weights], weights, rate)
