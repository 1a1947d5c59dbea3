"""The options that every MXNet optimizer takes."""

import dataclasses
import math
from collections.abc import Callable

import jax
import optax

from jaxkv.core import PyTree
from jaxkv.core.tracing import is_traced
from jaxkv.optim.core import build
from jaxkv.optim.settings import Number, Options
from jaxkv.optim.step import Rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shared:
    """The options, with MXNet's defaults. The default rate depends on the optimizer."""

    learning_rate: Number = None
    lr_scheduler: Callable[[jax.Array], Number] | None = None
    wd: Number = 0.0
    rescale_grad: Number = 1.0
    clip_gradient: Number = None
    multi_precision: bool = False
    begin_num_update: int = 0
    lr_mult: PyTree = None
    wd_mult: PyTree = None

    def __post_init__(self) -> None:
        if self.learning_rate is None or self.lr_scheduler is None:
            return
        # MXNet lets one or the other win, depending on the schedule and the optimizer.
        base_lr = getattr(self.lr_scheduler, "base_lr", None)
        if base_lr is None or (
            not is_traced((base_lr, self.learning_rate))
            and not math.isclose(base_lr, self.learning_rate, rel_tol=1e-6)
        ):
            raise ValueError(
                f"learning_rate is {self.learning_rate}, but lr_scheduler sets the rate and its "
                f"base_lr is {base_lr}. Give the rate to the schedule and leave learning_rate out."
            )

    def rate_at(self, num_update: jax.Array, default: float = 0.01) -> Number:
        """The learning rate of the update of this number, counted from 1."""
        if self.lr_scheduler is not None:
            return self.lr_scheduler(num_update)
        return default if self.learning_rate is None else self.learning_rate

    def build(
        self, rule: Rule, *, lazy: bool, default_rate: float = 0.01, clip_weights: Number = None
    ) -> optax.GradientTransformation:
        """The optimizer of `rule` under these options."""
        options = Options(
            rescale_grad=self.rescale_grad,
            clip_gradient=self.clip_gradient,
            weight_decay=self.wd,
            clip_weights=clip_weights,
            multi_precision=self.multi_precision,
            sparse_mode="lazy" if lazy else "dense",
        )
        return build(
            rule,
            lambda steps_taken: self.rate_at(optax.safe_increment(steps_taken), default_rate),
            options,
            per_leaf={"rate_scale": self.lr_mult, "decay_scale": self.wd_mult},
            first_count=self.begin_num_update,
        )
