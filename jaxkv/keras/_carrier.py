"""Carrying a backlog from one step of `fit` to the next, unseen by Keras."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import keras

from jaxkv.core import is_table_like, warn

from ._backlog import Arrays, Backlog, caught_up, new_backlog
from ._private import Owner, owners_of

_caught_up_in_place = jax.jit(caught_up, static_argnums=0, donate_argnums=2)


class _WithBacklog(NamedTuple):
    """Stands for an optimizer's first variable, a scalar, since Keras's state has no spare place.

    Keras gives each variable one sharding, and JAX applies that to all of a tree in its place.
    """

    value: jax.Array
    backlog: Backlog


def packed(state: Any, backlog: Backlog) -> Any:
    """Keras's state of a step, with a backlog in it."""
    weights, others, (first, *values), metrics = state
    return weights, others, [_WithBacklog(first, backlog), *values], metrics


def unpacked(state: Any) -> tuple[Any, Backlog | None]:
    """The inverse of `packed`. Keras's own state has no backlog."""
    weights, others, (first, *values), metrics = state
    if not isinstance(first, _WithBacklog):
        return state, None
    return (weights, others, [first.value, *values], metrics), first.backlog


class Carrier:
    """A model's `train_function`, around the one that Keras made."""

    def __init__(self, model: keras.Model, function: Callable[..., Any]) -> None:
        self._model, self._function = model, function
        self._backlog: Backlog | None = None
        self._synced: Arrays | None = None  # What the backlog is right for, between two steps.
        self._calls = self._calls_before = 0  # Since the last sync, and up to it.

    def __call__(self, state: Any, batches: Iterator[Any]) -> Any:
        logs, state = self._function(self.with_backlog(state), batches)
        state, self._backlog = unpacked(state)
        self._synced, self._calls = None, self._calls + 1
        return logs, state

    def with_backlog(self, state: Any) -> Any:
        """Adds the backlog to Keras's state. It is made anew if the optimizer has been loaded."""
        if not self._owners:
            return state
        weights, others, values, metrics = state
        values = list(values)
        for owner, weight in zip(self._owners, weights, strict=True):
            # `fit` ends by assigning the average to the weight. One array cannot be donated twice.
            if owner.average is not None and values[owner.average] is weight:
                values[owner.average] = weight.copy()
        is_loaded = self._synced and any(map(operator.is_not, self._synced, self._sources(values)))
        if self._backlog is None or is_loaded:
            make = functools.partial(new_backlog, self._owners)
            # Placed in any other way than Keras's scalars, it would compile the step twice.
            placed = values[0].sharding if values[0].committed else None
            self._backlog = jax.jit(make, out_shardings=placed)(values)
            self._synced = self._sources(values)
        return packed((weights, others, values, metrics), self._backlog)

    def settle(self) -> None:
        """Brings the averages in Keras's variables up to date, at the cost of the whole tables."""
        if self._backlog is None or not self._calls:
            return
        variables, averaged_at = self._model.optimizer.variables, self._backlog.averaged_at
        weights = self._model.trainable_variables
        lagging = [leaf for leaf, steps in enumerate(averaged_at) if steps is not None]
        for leaf in lagging:
            owner = self._owners[leaf]
            average, count = variables[owner.average], variables[owner.iterations].value
            given = weights[leaf].value, average.value, averaged_at[leaf], count
            new, averaged_at[leaf] = _caught_up_in_place(owner, *given)
            average.assign(new)
        is_often = self._calls == self._calls_before == 1
        self._synced = self._sources([variable.value for variable in variables])
        self._calls, self._calls_before = 0, self._calls
        if is_often and any(is_table_like(weights[leaf].shape) for leaf in lagging):
            warn(
                "With use_ema, each step costs the whole table if Keras's variables are read after "
                "it, as by train_on_batch or a callback that uses `self.model` at every batch."
            )

    @functools.cached_property
    def _owners(self) -> list[Owner]:
        """Empty if no option needs a backlog."""
        owners = owners_of(self._model.optimizer)
        is_needed = any(x.average is not None or x.accumulator is not None for x in owners)
        return owners if is_needed else []

    def _sources(self, values: Arrays) -> Arrays:
        """Those of the optimizer's values that a backlog is made from."""
        return [
            values[i] for x in self._owners for i in (x.iterations, x.accumulator) if i is not None
        ]
