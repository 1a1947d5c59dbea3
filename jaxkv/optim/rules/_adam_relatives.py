"""Rules that keep Adam's first moment and scale it in another way."""

from typing import Unpack

import jax.numpy as jnp
import optax

from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import AllOptions, Mask, Number, NumberOrSchedule, Options, SharedOptions
from jaxkv.optim.step import Change, Rule, Step, average, filled, safe_divide

from ._adam import adam_direction, corrected_moment, moment_for
from ._sgd import trust_ratio


def adamax_rule(b1: Number, b2: Number, eps: Number) -> Rule:
    """A weight whose gradients have all been zero stays put, even if `eps` is zero."""

    def descend(step: Step) -> Change:
        mu = average(step.slots["mu"], step.grad, b1)
        nu = jnp.maximum(b2 * step.slots["nu"], jnp.abs(step.grad) + eps)
        return -step.rate * safe_divide(corrected_moment(step, mu, b1), nu), {"mu": mu, "nu": nu}

    return Rule(descend, {"mu": filled(), "nu": filled()})


def lamb_rule(
    b1: Number,
    b2: Number,
    eps: Number,
    eps_root: Number = 0.0,
    bias_correction: bool = True,
    norm_bounds: tuple[Number, Number] = (None, None),
) -> Rule:
    """`norm_bounds` are the least and the most that the weight's norm counts as."""

    def descend(step: Step) -> Change:
        direction, slots = adam_direction(
            step, b1, b2, eps, eps_root, bias_correction=bias_correction
        )
        direction = direction + step.decay * step.weight
        ratio = trust_ratio(jnp.clip(step.norm(step.weight), *norm_bounds), step.norm(direction))
        return -step.rate * ratio * direction, slots

    return Rule(descend, {"mu": filled(), "nu": filled()}, uses_weight=True, decay="in_rule")


@optimizer
def adamax(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Adam with the infinity norm, as `optax.adamax`. Epsilon is inside the maximum.

        m = b1 * m + (1 - b1) * g
        v = max(b2 * v, |g| + eps)
        w -= learning_rate * m / (1 - b1^t) / v

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.
    """
    return build(adamax_rule(b1, b2, eps), learning_rate, Options(**options))


@optimizer
def adabelief(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-16,
    eps_root: Number = 1e-16,
    weight_decay: NumberOrSchedule | None = None,
    weight_decay_mask: Mask = None,
    *,
    nesterov: bool = False,
    **options: Unpack[SharedOptions],
) -> optax.GradientTransformation:
    """AdaBelief, as `optax.adabelief`. `eps_root` goes into the state, `eps` outside the root.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (g - m)^2 + eps_root
        w -= learning_rate * (m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay * w)

    Zhuang et al., "AdaBelief optimizer: adapting stepsizes by the belief in observed gradients",
    2020.
    """

    def descend(step: Step) -> Change:
        mu = average(step.slots["mu"], step.grad, b1)
        nu = average(step.slots["nu"], (step.grad - mu) ** 2, b2) + eps_root
        direction = moment_for(nesterov)(step, mu, b1) / (jnp.sqrt(nu * step.debias(b2)) + eps)
        return -step.rate * direction, {"mu": mu, "nu": nu}

    rule = Rule(descend, {"mu": filled(), "nu": filled()}, decay="decoupled")
    shared = Options(weight_decay=weight_decay, **options)
    return build(rule, learning_rate, shared, {"decay_scale": weight_decay_mask})


@optimizer
def lamb(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-6,
    eps_root: Number = 0.0,
    weight_decay: NumberOrSchedule = 0.0,
    mask: Mask = None,
    **options: Unpack[SharedOptions],
) -> optax.GradientTransformation:
    """Adam with a layer-wise rate, as `optax.lamb`. `m`, `v` and epsilon are as in `adam`.

        u = m / (1 - b1^t) / (sqrt(v / (1 - b2^t) + eps_root) + eps) + weight_decay * w
        w -= learning_rate * u * |w| / |u|

    The ratio is 1 if either norm is zero. For lazy rows, the norms cover the touched rows.

    You et al., "Large batch optimization for deep learning: training BERT in 76 minutes", 2020.
    """
    rule = lamb_rule(b1, b2, eps, eps_root)
    shared = Options(weight_decay=weight_decay, **options)
    return build(rule, learning_rate, shared, {"decay_scale": mask})
