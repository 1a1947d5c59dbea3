"""Carrying a backlog from one step of `fit` to the next, unseen by Keras."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import keras

from jaxkv.core import is_table_like, warn

from ._backlog import Backlog, Lag, new_backlog
from ._private import Arrays, Owner, State, TrainFunction, owners_of, packed, unpacked, variables_of


class Carrier:
    """A model's `train_function`, around the one that Keras made."""

    def __init__(self, model: keras.Model, function: TrainFunction) -> None:
        self._model, self._function = model, function
        self._owners: list[Owner] = []  # Found at the first call, when the optimizer is built.
        self._backlog: Backlog | None = None
        # While Keras's variables hold the state: those of their values that the backlog is for.
        self._synced: Arrays | None = None
        self._calls_since_sync = 0
        self._was_synced_early = False  # Whether the last sync came after a single call.

    def __call__(self, given: Any, batches: Iterator[Any]) -> Any:
        state, _ = unpacked(given)
        try:
            logs, new = self._function(self.with_backlog(state), batches)
        except StopIteration:
            raise
        except BaseException:
            self._put_back(state)
            raise
        state, self._backlog = unpacked(new)
        self._synced = None
        self._calls_since_sync += 1
        return logs, tuple(state)

    def with_backlog(self, state: State) -> Any:
        """Adds the backlog to Keras's state. It is made anew if the optimizer has been loaded."""
        self._owners = self._owners or owners_of(self._model.optimizer)
        if not any(owner.has_backlog for owner in self._owners):
            return packed(state, None)
        opt_state = state.optimizer
        if self._backlog is None or self._was_loaded(opt_state):
            # Placed in any other way than Keras's scalars, it would compile the step twice.
            placed = opt_state[0].sharding if opt_state[0].committed else None
            make = jax.jit(functools.partial(new_backlog, self._owners), out_shardings=placed)
            self._backlog, self._synced = make(opt_state), self._sources(opt_state)
        return packed(state, self._backlog)

    def settle(self) -> None:
        """Brings the averages in Keras's variables up to date, at the cost of the whole tables."""
        if self._backlog is None or not self._calls_since_sync:
            return
        weights, _, variables, _ = variables_of(self._model)
        lags = self._backlog.lags
        for leaf in lags:
            owner = self._owners[leaf]
            average, count = variables[owner.average], variables[owner.iterations].value  # type: ignore[index]
            new, lags[leaf] = _settled(lags[leaf], weights[leaf].value, average.value, count)
            average.assign(new)
        self._synced = self._sources([variable.value for variable in variables])
        is_early, self._calls_since_sync = self._calls_since_sync == 1, 0
        is_habit, self._was_synced_early = is_early and self._was_synced_early, is_early
        if is_habit and any(is_table_like(weights[leaf].shape) for leaf in lags):
            warn(
                "With use_ema, each step costs the whole table if Keras's variables are read after "
                "it, as by train_on_batch or a callback that uses `self.model` at every batch."
            )

    def _put_back(self, state: State) -> None:
        """Saves a model whose step was refused. `fit` has emptied its variables by then."""
        if any(array.is_deleted() for array in jax.tree.leaves(state)):
            return
        for variables, values in zip(variables_of(self._model), state, strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        for owner, weight in zip(self._owners, state.weights, strict=False):
            # `fit` goes on to assign the average to the weight, though it starts as zeros.
            if owner.average is not None and not state.optimizer[owner.iterations]:
                self._model.optimizer.variables[owner.average].assign(weight.copy())

    def _was_loaded(self, opt_state: Arrays) -> bool:
        """Whether someone has given the optimizer other values since the last sync."""
        if self._synced is None:
            return False
        return any(map(operator.is_not, self._synced, self._sources(opt_state)))

    def _sources(self, opt_state: Arrays) -> Arrays:
        """Those of the optimizer's values that a backlog is made from."""
        places = (i for owner in self._owners for i in (owner.iterations, owner.accumulator))
        return [opt_state[i] for i in places if i is not None]


@jax.jit(donate_argnums=2)
def _settled(lag: Lag, weight: jax.Array, average: jax.Array, count: jax.Array) -> Any:
    return lag.caught_up(weight, average, count), lag.right_at(count)
