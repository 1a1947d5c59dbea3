"""Rules that follow the sign of an averaged gradient."""

import dataclasses
from typing import Unpack

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxkv.core import is_off
from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import AllOptions, Mask, Number, NumberOrSchedule, Options, SharedOptions
from jaxkv.optim.step import Change, Rule, Step, average, filled


def sign_rule(
    b1: Number, b2: Number, dtype: DTypeLike | None = None, shrinkage: Number = 0.0
) -> Rule:
    """Steps by the sign of an average at `b1`, and remembers one at `b2`."""

    def descend(step: Step) -> Change:
        direction = jnp.sign(average(step.slots["mu"], step.grad, b1))
        if not is_off(shrinkage):
            direction = direction + shrinkage * step.weight
        return -step.rate * direction, {"mu": average(step.slots["mu"], step.grad, b2)}

    return Rule(descend, {"mu": filled(dtype=dtype)}, uses_weight=not is_off(shrinkage))


@optimizer
def lion(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: NumberOrSchedule = 1e-3,
    mask: Mask = None,
    **options: Unpack[SharedOptions],
) -> optax.GradientTransformation:
    """Evolved sign momentum, as `optax.lion`. It has no epsilon.

        w -= learning_rate * (sign(b1 * m + (1 - b1) * g) + weight_decay * w)
        m = b2 * m + (1 - b2) * g

    Chen et al., "Symbolic discovery of optimization algorithms", 2023.
    """
    rule = dataclasses.replace(sign_rule(b1, b2, mu_dtype), decay="decoupled")
    shared = Options(weight_decay=weight_decay, **options)
    return build(rule, learning_rate, shared, {"decay_scale": mask})


@optimizer
def signum(
    learning_rate: NumberOrSchedule,
    momentum: Number = 0.9,
    decoupled_weight_decay: Number = 0.0,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Descent by the sign of the momentum. It has no epsilon.

        m = momentum * m + (1 - momentum) * g
        w -= learning_rate * (sign(m) + decoupled_weight_decay * w)

    Bernstein et al., "signSGD: compressed optimisation for non-convex problems", 2018.
    """
    momentum = 0.0 if momentum is None else momentum
    rule = sign_rule(momentum, momentum, shrinkage=decoupled_weight_decay)
    return build(rule, learning_rate, Options(**options))
