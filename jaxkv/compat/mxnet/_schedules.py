"""MXNet's learning rate schedules, as pure functions of the number of the update.

They are pytrees, so that optimizers made with equal schedules are equal.
"""

import abc
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv.compat.arguments import Check, checked, count, find, keywords_of, number, one_of
from jaxkv.core import NON_NEGATIVE, Range
from jaxkv.core.tracing import is_traced
from jaxkv.optim.settings import Number, check_keywords


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule(abc.ABC):
    """A warm-up, followed by a decay that each subclass defines."""

    base_lr: Number = 0.01
    warmup_begin_lr: Number = 0.0
    warmup_steps: int = _static(0)
    warmup_mode: str = _static("linear")

    def __call__(self, num_update: ArrayLike) -> jax.Array:
        """The rate of the update of this number. The first is 1."""
        num_update = jnp.asarray(num_update)
        rise = num_update / max(self.warmup_steps, 1) if self.warmup_mode == "linear" else 0.0
        warming = self.warmup_begin_lr + (self.base_lr - self.warmup_begin_lr) * rise
        return jnp.where(num_update < self.warmup_steps, warming, self.decayed(num_update))

    @abc.abstractmethod
    def decayed(self, num_update: jax.Array) -> jax.Array:
        """The rate once the warm-up is over."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class FactorScheduler(Schedule):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    step: int = _static()
    factor: Number = 1.0
    stop_factor_lr: Number = 1e-8

    def decayed(self, num_update: jax.Array) -> jax.Array:
        drops = jnp.maximum(num_update - 1, 0) // self.step
        rate = jnp.maximum(self.base_lr * self.factor ** drops.astype(float), self.stop_factor_lr)
        return jnp.where(drops == 0, self.base_lr, rate)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiFactorScheduler(Schedule):
    """Multiplies the rate by `factor` after each of the updates listed in `step`."""

    step: tuple[int, ...] = _static()
    factor: Number = 1.0

    def decayed(self, num_update: jax.Array) -> jax.Array:
        drops = jnp.searchsorted(jnp.asarray(self.step), num_update, method="compare_all")
        return self.base_lr * self.factor ** drops.astype(float)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Annealing(Schedule):
    """Falls from `base_lr` at the end of the warm-up to `final_lr` at `max_update`."""

    max_update: int = _static()
    final_lr: Number = 0.0

    def decayed(self, num_update: jax.Array) -> jax.Array:
        length = self.max_update - self.warmup_steps
        time_left = jnp.clip(self.max_update - num_update, 0, length) / length
        return self.final_lr + (self.base_lr - self.final_lr) * self.height(time_left)

    @abc.abstractmethod
    def height(self, time_left: jax.Array) -> jax.Array:
        """The part of the fall that remains when this part of the time does."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PolyScheduler(Annealing):
    """Anneals along a power of the time left."""

    pwr: Number = 2.0

    def height(self, time_left: jax.Array) -> jax.Array:
        return time_left**self.pwr


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CosineScheduler(Annealing):
    """Anneals along half a period of a cosine."""

    def height(self, time_left: jax.Array) -> jax.Array:
        # Equal to (1 - cos(pi * time_left)) / 2, which loses its digits near the end.
        return jnp.sin(jnp.pi / 2 * time_left) ** 2


def create_schedule(name: str, **kwargs: Any) -> Callable[[ArrayLike], jax.Array]:
    """An MXNet 1.9 learning rate schedule, for `create_optimizer`'s `lr_scheduler`.

    It is a function of `num_update`, which is 1 at the first step; optax's schedules start at 0.
    It keeps no state, so it may be called in any order and under `jit`.

    Args:
        name: `"FactorScheduler"`, `"MultiFactorScheduler"`, `"PolyScheduler"` or
            `"CosineScheduler"`, in any case.
        **kwargs: MXNet's options. Numbers other than counts of steps may be traced.

    Example:
        >>> schedule = create_schedule("FactorScheduler", step=2, factor=0.5, base_lr=1.0)
        >>> [float(schedule(num_update)) for num_update in range(1, 6)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    kind = find("MXNet schedule", name, _SCHEDULES)
    check_keywords(name, kwargs, keywords_of(kind))
    step_check = _rising_steps if kind is MultiFactorScheduler else count(least=1)
    schedule = kind(**checked(kwargs, {**_CHECKS, "step": step_check}))
    _check_warmup(schedule)
    return schedule


def _rising_steps(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | range) and getattr(value, "ndim", 0) != 1:
        raise TypeError(f"{name} must be a list of update numbers, but got {value!r}.")
    steps = tuple(count(least=1)(f"{name}[{i}]", step) for i, step in enumerate(value))
    if not steps or any(a >= b for a, b in itertools.pairwise(steps)):
        raise ValueError(f"{name} must list one or more rising numbers, but got {value!r}.")
    return steps


def _check_warmup(schedule: Schedule) -> None:
    begin, base = schedule.warmup_begin_lr, schedule.base_lr
    if not is_traced((begin, base)) and begin > base:
        raise ValueError(f"warmup_begin_lr must be at most base_lr, {base}, but got {begin}.")
    if isinstance(schedule, Annealing) and schedule.warmup_steps >= schedule.max_update:
        raise ValueError(
            f"warmup_steps must be below max_update, {schedule.max_update}, which counts the "
            f"warm-up too, but got {schedule.warmup_steps}."
        )


_SCHEDULES: dict[str, Callable[..., Schedule]] = {
    kind.__name__: kind
    for kind in (FactorScheduler, MultiFactorScheduler, PolyScheduler, CosineScheduler)
}
_CHECKS: dict[str, Check] = {
    **dict.fromkeys(["base_lr", "final_lr", "stop_factor_lr"], number(NON_NEGATIVE)),
    **dict.fromkeys(["warmup_begin_lr", "pwr"], number(NON_NEGATIVE)),
    "factor": number(Range("a number in [0, 1]", lambda x: 0 <= x <= 1)),
    "max_update": count(least=1),
    "warmup_steps": count(least=0),
    "warmup_mode": one_of("linear", "constant"),
}
