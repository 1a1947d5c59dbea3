"""MXNet's two optimizers for large batches, which are `sgd` at a scaled rate."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax

from jaxkv.core import PyTree
from jaxkv.optim.rules import lars_rule, momentum_slots, trust_ratio
from jaxkv.optim.settings import Number
from jaxkv.optim.step import Slots, Step, safe_divide, safe_sqrt, whole_weight_squares
from jaxkv.optim.wrappers import accumulate

from ._shared import Shared

WARMUP_POWERS = {"linear": 1.0, "power2": 2.0, "sqrt": 0.5}


def lars(
    shared: Shared,
    *,
    momentum: Number = 0.0,
    lazy_update: bool = True,
    eta: Number = 0.001,
    eps: Number = 0.0,
    momentum_correction: bool = True,
) -> optax.GradientTransformation:
    """The weight's norm covers every row, even in a lazy step."""

    def ratio(step: Step) -> jax.Array:
        weight_norm = safe_sqrt(whole_weight_squares(step))
        grad_norm = step.norm(step.unclipped_grad)
        return trust_ratio(weight_norm, grad_norm, eta, step.context.decay * weight_norm + eps)

    def advance(scalars: Slots, count: jax.Array, rate: Number) -> Slots:
        return {"rate": rate, "rate_change": safe_divide(rate, scalars["rate"], otherwise=1.0)}

    def corrected_momentum(step: Step) -> Number:
        return momentum * step.context.scalars["rate_change"] if momentum_correction else momentum

    rule = replace(
        lars_rule(ratio, corrected_momentum),
        slots=momentum_slots(momentum),
        scalars={"rate": 0.0, "rate_change": 1.0},
        advance=advance,
    )
    return shared.build(rule, lazy=lazy_update)


def lbsgd(
    shared: Shared,
    *,
    momentum: Number = 0.0,
    batch_scale: int = 1,
    warmup_strategy: str = "linear",
    warmup_epochs: Number = 5.0,
    updates_per_epoch: int = 32,
    begin_epoch: int = 0,
    num_epochs: int = 60,
) -> optax.GradientTransformation:
    """Steps once in `batch_scale` calls. As in MXNet, `num_epochs` has no effect."""
    earlier_calls = begin_epoch * updates_per_epoch
    head_start = earlier_calls % batch_scale  # Steps fall on multiples counted from epoch 0.

    def calls_by(step_number: jax.Array) -> jax.Array:
        return step_number * batch_scale - head_start

    def warmup(step: Step) -> jax.Array:
        calls = earlier_calls + calls_by(step.count)
        progress = jnp.minimum(safe_divide(calls, warmup_epochs * updates_per_epoch, 1.0), 1)
        return 1 + (batch_scale - 1) * progress ** WARMUP_POWERS[warmup_strategy]

    def layer_ratio(step: Step) -> jax.Array:
        weight_squares = whole_weight_squares(step)
        grad_squares = safe_divide(step.norm(step.unclipped_grad), shared.rescale_grad) ** 2
        squared = weight_squares / (grad_squares + step.context.decay * weight_squares + 1e-18)
        return jnp.clip(safe_sqrt(squared), 0.01, 100)

    rule = lars_rule(layer_ratio if warmup_strategy == "lars" else warmup, lambda step: momentum)
    by_step = replace(
        shared,
        learning_rate=None,
        lr_scheduler=lambda number: shared.rate_at(shared.begin_num_update + calls_by(number)),
        begin_num_update=0,
    )
    stepper = by_step.build(replace(rule, slots=momentum_slots(momentum)), lazy=True)
    if batch_scale == 1:
        return stepper
    gatherer = accumulate(stepper, batch_scale)

    def init(params: PyTree) -> optax.OptState:
        return gatherer.init(params)._replace(mini_step=jnp.int32(head_start))

    return optax.GradientTransformation(init, gatherer.update)
