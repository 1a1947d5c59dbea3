"""Gradient descent, with momentum, layer-wise rates, delay compensation or noise."""

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxkv.core import is_off
from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import AllOptions, Mask, Number, NumberOrSchedule, Options, SharedOptions
from jaxkv.optim.step import Change, Rule, Step, ZeroGradient, filled, normal, safe_divide


def momentum_slots(
    momentum: Number, dtype: DTypeLike | None = None
) -> dict[str, Callable[[jax.Array], jax.Array]]:
    """The slot of `with_momentum`, if it needs one."""
    return {} if is_off(momentum) else {"trace": filled(dtype=dtype)}


def with_momentum(step: Step, direction: jax.Array, momentum: Number, nesterov: bool) -> Change:
    """Smooths `direction` with heavy-ball or Nesterov momentum."""
    if "trace" not in step.slots:
        return direction, {}
    trace = direction + momentum * step.slots["trace"]
    return direction + momentum * trace if nesterov else trace, {"trace": trace}


def trust_ratio(
    weight_norm: jax.Array, update_norm: jax.Array, coefficient: Number = 1.0, eps: Number = 0.0
) -> jax.Array:
    """How much to scale an update so that its size follows the weight's; 1 if either is zero."""
    ratio = safe_divide(coefficient * weight_norm, update_norm + eps)
    return jnp.where((weight_norm == 0) | (update_norm == 0), 1, ratio)


def sgd_rule(
    momentum: Number,
    nesterov: bool = False,
    dtype: DTypeLike | None = None,
    rate_inside: bool = False,
) -> Rule:
    """With `rate_inside`, the momentum remembers each gradient at the rate of its own step."""

    def descend(step: Step) -> Change:
        if rate_inside:
            return with_momentum(step, -step.rate * step.grad, momentum, nesterov)
        direction, slots = with_momentum(step, step.grad, momentum, nesterov)
        return -step.rate * direction, slots

    slots, zero_gradient = momentum_slots(momentum, dtype), ZeroGradient("trace", is_linear=True)
    return Rule(descend, slots, zero_gradient=zero_gradient)


def lars_rule(
    ratio: Callable[[Step], jax.Array], momentum: Callable[[Step], Number], nesterov: bool = False
) -> Rule:
    """Momentum descent at `ratio` times the rate, in leaves whose setting `trust` is not false."""

    def descend(step: Step) -> Change:
        rate = step.rate * jnp.where(step.context.settings.get("trust", True), ratio(step), 1)
        return with_momentum(step, -rate * step.grad, momentum(step), nesterov)

    return Rule(descend, {"trace": filled()}, uses_weight=True)


def dcasgd_rule(momentum: Number, compensation: Number) -> Rule:
    """Weight decay that is left to this rule stays out of the curvature estimate."""

    def descend(step: Step) -> Change:
        drift = step.weight - step.slots["previous"]
        grad = step.grad + step.decay * step.weight + compensation * step.grad**2 * drift
        change, slots = with_momentum(step, -step.rate * grad, momentum, nesterov=False)
        return change, {**slots, "previous": step.weight}

    return Rule(descend, {**momentum_slots(momentum), "previous": jnp.copy}, uses_weight=True)


def sgld_rule(seed: jax.Array | int) -> Rule:
    """Half a gradient step, plus noise whose variance is the rate."""

    def descend(step: Step) -> Change:
        noise = normal(step.context, step.ids, step.grad, seed)
        return -step.rate / 2 * step.grad + jnp.sqrt(step.rate) * noise, {}

    return Rule(descend)


@optimizer
def sgd(
    learning_rate: NumberOrSchedule,
    momentum: Number = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Stochastic gradient descent, as `optax.sgd`. It has no epsilon.

        m = g + momentum * m
        w -= learning_rate * (g + momentum * m if nesterov else m)

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    """
    return build(sgd_rule(momentum, nesterov, accumulator_dtype), learning_rate, Options(**options))


@optimizer
def lars(
    learning_rate: NumberOrSchedule,
    weight_decay: NumberOrSchedule = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: Number = 0.001,
    eps: Number = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: Number = 0.9,
    nesterov: bool = False,
    **options: Unpack[SharedOptions],
) -> optax.GradientTransformation:
    """Layer-wise adaptive rate scaling, as `optax.lars`. Epsilon is added to the gradient's norm.

        u = -learning_rate * g * trust_coefficient * |w| / (|g| + eps)
        m = u + momentum * m
        w += u + momentum * m if nesterov else m

    The ratio is 1 if either norm is zero. For lazy rows, the norms cover the touched rows.

    You et al., "Large batch training of convolutional networks", 2017.
    """

    def ratio(step: Step) -> jax.Array:
        return trust_ratio(step.norm(step.weight), step.norm(step.grad), trust_coefficient, eps)

    rule = lars_rule(ratio, lambda step: 0.0 if momentum is None else momentum, nesterov)
    masks = {"decay_scale": weight_decay_mask, "trust": trust_ratio_mask}
    return build(rule, learning_rate, Options(weight_decay=weight_decay, **options), masks)


@optimizer
def dcasgd(
    learning_rate: NumberOrSchedule,
    momentum: Number = None,
    compensation: Number = 0.04,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Delay-compensated gradient descent, for gradients that are a step old. It has no epsilon.

        m = momentum * m - learning_rate * (g + compensation * g^2 * (w - previous))
        previous = w
        w += m

    Zheng et al., "Asynchronous stochastic gradient descent with delay compensation", 2017.
    """
    return build(dcasgd_rule(momentum, compensation), learning_rate, Options(**options))


@optimizer
def sgld(
    learning_rate: NumberOrSchedule, seed: int = 0, **options: Unpack[AllOptions]
) -> optax.GradientTransformation:
    """Stochastic gradient Langevin dynamics, which samples weights. It has no epsilon.

        w += -learning_rate / 2 * g + sqrt(learning_rate) * standard normal noise

    The noise depends only on `seed`, the step, the leaf's path and the position in the leaf.
    Lazy rows get noise only when touched; use `sparse_mode="dense"` to sample a whole table.

    Welling and Teh, "Bayesian learning via stochastic gradient Langevin dynamics", 2011.
    """
    return build(sgld_rule(seed), learning_rate, Options(**options))
