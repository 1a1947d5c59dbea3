"""Rules that divide by a moving root mean square of the gradient."""

from typing import Unpack

import jax.numpy as jnp
import optax
from jax import lax

from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import AllOptions, Mask, Number, NumberOrSchedule, Options, SharedOptions
from jaxkv.optim.step import Change, Rule, Step, ZeroGradient, average, filled

from ._sgd import momentum_slots, with_momentum


def rmsprop_rule(
    decay: Number,
    eps: Number,
    initial_scale: Number = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Number = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Rule:
    """The rate is inside the momentum."""

    def descend(step: Step) -> Change:
        correction = step.debias(decay) if bias_correction else 1.0
        moments = {"nu": average(step.slots["nu"], step.grad**2, decay)}
        variance = moments["nu"] * correction
        if centered:
            moments["mu"] = average(step.slots["mu"], step.grad, decay)
            # Under a steady gradient, rounding takes the difference below zero.
            variance = jnp.maximum(variance - (moments["mu"] * correction) ** 2, 0)
        scale = lax.rsqrt(variance + eps) if eps_in_sqrt else 1 / (jnp.sqrt(variance) + eps)
        change, trace = with_momentum(step, -step.rate * scale * step.grad, momentum, nesterov)
        return change, moments | trace

    mean = {"mu": filled()} if centered else {}
    slots = {"nu": filled(initial_scale), **mean, **momentum_slots(momentum)}
    return Rule(descend, slots, zero_gradient=ZeroGradient("trace"))


def adadelta_rule(rho: Number, eps: Number) -> Rule:
    """Scales the gradient by the ratio of recent steps to recent gradients."""

    def descend(step: Step) -> Change:
        e_g = average(step.slots["e_g"], step.grad**2, rho)
        direction = step.grad * jnp.sqrt((step.slots["e_x"] + eps) / (e_g + eps))
        e_x = average(step.slots["e_x"], direction**2, rho)
        return -step.rate * direction, {"e_g": e_g, "e_x": e_x}

    return Rule(descend, {"e_g": filled(), "e_x": filled()}, zero_gradient=ZeroGradient())


@optimizer
def rmsprop(
    learning_rate: NumberOrSchedule,
    decay: Number = 0.9,
    eps: Number = 1e-8,
    initial_scale: Number = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Number = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """RMSProp, as `optax.rmsprop`. Epsilon is inside the root unless `eps_in_sqrt` is false.

        v = decay * v + (1 - decay) * g^2
        a = decay * a + (1 - decay) * g if centered else 0
        m = momentum * m - learning_rate * g / sqrt(v - a^2 + eps)
        w += m

    `bias_correction` divides `v` and `a` by `1 - decay^t` where they are used.

    Tieleman and Hinton, "Neural networks for machine learning", lecture 6.5, 2012; centered as in
    Graves, "Generating sequences with recurrent neural networks", 2013.
    """
    rule = rmsprop_rule(
        decay, eps, initial_scale, eps_in_sqrt, centered, momentum, nesterov, bias_correction
    )
    return build(rule, learning_rate, Options(**options))


@optimizer
def adadelta(
    learning_rate: NumberOrSchedule | None = None,
    rho: Number = 0.9,
    eps: Number = 1e-6,
    weight_decay: NumberOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    **options: Unpack[SharedOptions],
) -> optax.GradientTransformation:
    """Adadelta, as `optax.adadelta`. Epsilon is inside both roots.

        a = rho * a + (1 - rho) * g^2
        u = g * sqrt(d + eps) / sqrt(a + eps)
        d = rho * d + (1 - rho) * u^2
        w -= learning_rate * u

    As in optax, a rate of None leaves the direction unscaled and unnegated, for a later
    transformation to scale: by itself it would climb the loss. The paper's rate is 1.

    Zeiler, "ADADELTA: an adaptive learning rate method", 2012.
    """
    rate = -1.0 if learning_rate is None else learning_rate
    shared = Options(weight_decay=weight_decay, **options)
    return build(adadelta_rule(rho, eps), rate, shared, {"decay_scale": weight_decay_mask})
