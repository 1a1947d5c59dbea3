"""Rules whose rate falls with the sum of all squared gradients."""

from typing import Unpack

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import AllOptions, Number, NumberOrSchedule, Options
from jaxkv.optim.step import Change, Rule, Slots, Step, ZeroGradient, filled, shrink, squares
from jaxkv.sparse import per_row


def adagrad_rule(initial_accumulator_value: Number, eps: Number, rowwise: bool = False) -> Rule:
    """With `rowwise`, a row shares one sum."""

    def descend(step: Step) -> Change:
        rate, slots = _adaptive_rate(step, eps, rowwise)
        return -rate * step.grad, slots

    slots = {"sum_of_squares": filled(initial_accumulator_value, rowwise=rowwise)}
    return Rule(descend, slots, zero_gradient=ZeroGradient(fades=False))


def proximal_adagrad_rule(initial_accumulator_value: Number, l1: Number, l2: Number) -> Rule:
    """Adagrad's step, followed by the proximal step of the penalties."""

    def descend(step: Step) -> Change:
        rate, slots = _adaptive_rate(step, eps=0.0, rowwise=False)
        weight = shrink(step.weight - rate * step.grad, rate * l1) / (1 + rate * l2)
        return weight - step.weight, slots

    return Rule(descend, {"sum_of_squares": filled(initial_accumulator_value)}, uses_weight=True)


def _adaptive_rate(step: Step, eps: Number, rowwise: bool) -> tuple[jax.Array, Slots]:
    total = step.slots["sum_of_squares"] + squares(step.grad, rowwise)
    rate = step.rate * jnp.where(total == 0, 0, lax.rsqrt(total + eps))
    return per_row(rate, step.grad), {"sum_of_squares": total}


@optimizer
def adagrad(
    learning_rate: NumberOrSchedule,
    initial_accumulator_value: Number = 0.1,
    eps: Number = 1e-7,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Adagrad, as `optax.adagrad`. Epsilon is inside the root.

        h += g^2
        w -= learning_rate * g / sqrt(h + eps)

    Without weight decay, lazy rows give the same result as dense ones.

    Duchi et al., "Adaptive subgradient methods for online learning and stochastic optimization",
    2011.
    """
    return build(adagrad_rule(initial_accumulator_value, eps), learning_rate, Options(**options))


@optimizer
def proximal_adagrad(
    learning_rate: NumberOrSchedule,
    l1: Number = 0.0,
    l2: Number = 0.0,
    initial_accumulator_value: Number = 0.1,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Adagrad with L1 and L2 penalties. It has no epsilon: where `h` is zero, nothing moves.

        h += g^2
        e = learning_rate / sqrt(h)
        x = w - e * g
        w = sign(x) * max(|x| - e * l1, 0) / (1 + e * l2)

    Duchi and Singer, "Efficient learning using forward-backward splitting", 2009.
    """
    rule = proximal_adagrad_rule(initial_accumulator_value, l1, l2)
    return build(rule, learning_rate, Options(**options))
