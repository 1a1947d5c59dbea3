"""What two options of Keras's optimizers owe to the rows that a batch leaves out.

Under `use_ema` their averages go on nearing the weights, and under `gradient_accumulation_steps`
they may hold gradients of earlier batches. So each weight gets a backlog, which is never saved:
Keras's variables are brought up to date before anyone reads them, and it is made again from them.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxkv.core import widen
from jaxkv.optim.on_rows import Window
from jaxkv.optim.wrappers import Gap
from jaxkv.sparse import per_row

from ._private import Arrays, Owner


class Lag(NamedTuple):
    """How far the rows of a weight's average are behind.

    Attributes:
        steps: The optimizer's count when each row was last right, as in `Gap`.
        momentum: The optimizer's `ema_momentum`.
        start: The count of its first step, until which Keras sets the average to the weight.
    """

    steps: jax.Array
    momentum: jax.Array
    start: jax.Array

    def caught_up(self, weight: jax.Array, average: jax.Array, count: jax.Array) -> jax.Array:
        """The average as if no row had missed a batch."""
        gap = Gap(widen(average) - widen(weight), self.steps).at(count, self.momentum)
        gap = jnp.where(per_row(self.steps < self.start, gap), 0, gap)
        new = (widen(weight) + gap).astype(average.dtype)
        return jnp.where(per_row(self.steps == count, gap), average, new)

    def right_at(self, count: jax.Array) -> Self:
        return self._replace(steps=jnp.maximum(self.steps, count))


class Backlog(NamedTuple):
    """The lags and the windows of the weights that need them, by the weight's number."""

    lags: dict[int, Lag]
    windows: dict[int, Window]


def new_backlog(owners: Sequence[Owner], opt_state: Arrays) -> Backlog:
    """The backlog of an optimizer whose variables are up to date, and have these values."""
    backlog = Backlog({}, {})
    for leaf, owner in enumerate(owners):
        if owner.average is not None and (shape := opt_state[owner.average].shape):
            steps = jnp.full(Gap.shape_of_steps(shape), opt_state[owner.iterations])
            momentum = jnp.asarray(owner.optimizer.ema_momentum, float)
            backlog.lags[leaf] = Lag(steps, momentum, jnp.int32(batches_per_step(owner)))
        if owner.accumulator is not None and (sums := opt_state[owner.accumulator]).ndim:
            backlog.windows[leaf] = Window.of(sums)
    return backlog


def with_averages_caught_up(
    owners: Sequence[Owner], weights: Arrays, opt_state: Arrays, lags: dict[int, Lag]
) -> Arrays:
    opt_state = list(opt_state)
    for leaf, lag in lags.items():
        place, count = owners[leaf].average, opt_state[owners[leaf].iterations]
        assert place is not None
        opt_state[place] = lag.caught_up(weights[leaf], opt_state[place], count)
    return opt_state


def batches_per_step(owner: Owner) -> int:
    return owner.optimizer.gradient_accumulation_steps or 1


def ends_window(owner: Owner, opt_state: Arrays) -> jax.Array:
    """Whether the optimizer is to step on its next batch."""
    return (opt_state[owner.iterations] + 1) % batches_per_step(owner) == 0
