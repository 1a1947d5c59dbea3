"""What two options of Keras's optimizers owe to the rows that a batch leaves out.

Under `use_ema` their averages go on nearing the weights, and under `gradient_accumulation_steps`
they may hold gradients of earlier batches. So each weight gets a backlog, which is never saved:
Keras's variables are brought up to date before anyone reads them, and it is made again from them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.core import widen
from jaxkv.optim.on_rows import Window
from jaxkv.optim.wrappers import Gap
from jaxkv.sparse import per_row

from ._private import Owner

Arrays = list[jax.Array]


class Backlog(NamedTuple):
    """For each weight, or None if it has no need of one.

    Attributes:
        averaged_at: The optimizer's count when each row's average was last right, as in `Gap`.
        windows: The rows that hold gradients.
    """

    averaged_at: list[jax.Array | None]
    windows: list[Window | None]


def new_backlog(owners: Sequence[Owner], values: Arrays) -> Backlog:
    """The backlog of an optimizer whose variables are up to date, and have these values."""

    def with_rows(place: int | None) -> jax.Array | None:
        return values[place] if place is not None and values[place].ndim else None

    backlog = Backlog([], [])
    for owner in owners:
        average, sums = with_rows(owner.average), with_rows(owner.accumulator)
        rows = () if average is None else average.shape[: max(average.ndim - 1, 1)]
        backlog.averaged_at.append(jnp.full(rows, values[owner.iterations]) if rows else None)
        backlog.windows.append(None if sums is None else Window.of(sums))
    return backlog


def caught_up(
    owner: Owner, weight: jax.Array, average: jax.Array, steps: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A weight's average as if no row had missed a batch, and its new `averaged_at`."""
    exact, decay = widen(weight), jnp.asarray(owner.optimizer.ema_momentum)
    gap = Gap(widen(average) - exact, steps).at(count, decay)
    # Until its first step, Keras sets the average to the weight.
    gap = jnp.where(per_row(steps < batches_per_step(owner), gap), 0, gap)
    new = jnp.where(per_row(steps == count, gap), average, (exact + gap).astype(average.dtype))
    return new, jnp.maximum(steps, count)


def all_caught_up(
    owners: Sequence[Owner], weights: Arrays, values: Arrays, averaged_at: list[jax.Array | None]
) -> Arrays:
    """The optimizer's values, with every average `caught_up`."""
    values = list(values)
    for owner, weight, steps in zip(owners, weights, averaged_at, strict=True):
        if steps is not None and (place := owner.average) is not None:
            values[place], _ = caught_up(
                owner, weight, values[place], steps, values[owner.iterations]
            )
    return values


def batches_per_step(owner: Owner) -> int:
    return owner.optimizer.gradient_accumulation_steps or 1


def ends_window(owner: Owner, count: jax.Array) -> jax.Array:
    """Whether the optimizer steps on the batch that follows `count` others."""
    return (count + 1) % batches_per_step(owner) == 0
