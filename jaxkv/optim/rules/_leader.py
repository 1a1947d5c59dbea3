"""Follow-the-leader rules, which compute each weight afresh from running sums."""

import dataclasses
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import optax

from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import AllOptions, Number, NumberOrSchedule, Options
from jaxkv.optim.step import Change, Rule, Step, average, filled, safe_divide, shrink


def ftrl_rule(
    l1: Number,
    l2: Number,
    beta: Number,
    initial_accumulator_value: Number,
    learning_rate_power: Number = -0.5,
    keep_warm_start: bool = False,
    is_rate_constant: bool = True,
) -> Rule:
    """Weight decay that is left to this rule joins the L2 penalty in the divisor."""
    is_root = isinstance(learning_rate_power, float) and learning_rate_power == -0.5

    def power(total: jax.Array) -> jax.Array:
        return jnp.sqrt(total) if is_root else total**-learning_rate_power

    def solve(step: Step) -> Change:
        old_total, linear = step.slots["sum_of_squares"], step.slots["linear"]
        total = old_total + step.grad**2
        growth = (power(total) - power(old_total)) / step.rate
        old_divisor, divisor = (
            (beta + power(h)) / step.rate + 2 * l2 + step.decay for h in (old_total, total)
        )
        # Deriving the sum at every step allows for a change of the rate. At a constant one it would
        # only lose the digits that a rounded weight lacks, so there the first step is enough.
        follows_weight = keep_warm_start and not (step.is_rounded and is_rate_constant)
        is_derived = step.weight != 0 if follows_weight else linear == 0
        if keep_warm_start:  # Start from the sum that would have led to the present weight.
            derived = -step.weight * old_divisor - jnp.sign(step.weight) * l1
            linear = jnp.where(is_derived, derived, linear)
        linear = linear + step.grad - growth * step.weight
        weight = safe_divide(-shrink(linear, l1), divisor, otherwise=step.weight)
        change = weight - step.weight
        if follows_weight:  # The same number, without the rounding that would add up over steps.
            keeps_sign = jnp.sign(weight) * jnp.sign(step.weight) > 0
            change = jnp.where(keeps_sign, safe_divide(-step.grad, divisor), change)
        return change, {"sum_of_squares": total, "linear": linear}

    slots = {"sum_of_squares": filled(initial_accumulator_value), "linear": filled()}
    return Rule(_resting_at_rate_zero(solve), slots, uses_weight=True)


def ftml_rule(b1: Number, b2: Number, eps: Number) -> Rule:
    """FTRL with moving averages in place of sums."""

    def solve(step: Step) -> Change:
        nu = average(step.slots["nu"], step.grad**2, b2)
        # The divisor multiplies the whole weight, and `1 - b2^t` in float32 has too few digits.
        seen = -jnp.expm1(step.count.astype(nu.dtype) * jnp.log1p(b2 - 1.0))
        divisor = (jnp.sqrt(nu / seen) + eps) / (step.rate * step.debias(b1))
        growth = divisor - b1 * step.slots["divisor"]
        linear = average(step.slots["linear"], step.grad, b1) - growth * step.weight
        weight = safe_divide(-linear, divisor, otherwise=step.weight)
        return weight - step.weight, {"nu": nu, "divisor": divisor, "linear": linear}

    slots = {"nu": filled(), "divisor": filled(), "linear": filled()}
    return Rule(_resting_at_rate_zero(solve), slots, uses_weight=True)


def _resting_at_rate_zero(solve: Callable[[Step], Change]) -> Callable[[Step], Change]:
    """Makes a rule change nothing while its rate is zero, as at the start of a warm-up.

    These rules would otherwise divide by zero.
    """

    def guarded(step: Step) -> Change:
        resting = step.rate == 0
        context = dataclasses.replace(step.context, rate=jnp.where(resting, 1.0, step.rate))
        change, slots = solve(dataclasses.replace(step, context=context))
        kept = {name: jnp.where(resting, step.slots[name], slots[name]) for name in slots}
        return jnp.where(resting, 0, change), kept

    return guarded


@optimizer
def ftrl(
    learning_rate: NumberOrSchedule,
    l1: Number = 0.0,
    l2: Number = 0.0,
    beta: Number = 0.0,
    initial_accumulator_value: Number = 0.1,
    learning_rate_power: Number = -0.5,
    *,
    keep_warm_start: bool = False,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """FTRL-Proximal, whose L1 penalty makes weights exactly zero. `beta` acts as its epsilon.

        p = -learning_rate_power
        z += g - ((h + g^2)^p - h^p) * w / learning_rate
        h += g^2
        w = -sign(z) * max(|z| - l1, 0) / ((beta + h^p) / learning_rate + 2 * l2)

    The weight is computed from `z`, which starts at zero, so a warm start is mostly forgotten
    when a row is first updated: a zero gradient sets it to zero. With `sparse_mode="dense"` or a
    dense gradient, that is every row at once. The rate also scales the whole weight and not just
    its change, so a schedule that decays to zero takes the weights to zero with it.

    `keep_warm_start=True` avoids both: each step starts from the `z` that gives the present weight
    at the present rate. A step at a rate of exactly zero changes nothing.

    McMahan et al., "Ad click prediction: a view from the trenches", 2013.
    """
    settings = l1, l2, beta, initial_accumulator_value, learning_rate_power
    rule = ftrl_rule(*settings, keep_warm_start, isinstance(learning_rate, int | float))
    return build(rule, learning_rate, Options(**options))


@optimizer
def ftml(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.6,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Follow the moving leader. Epsilon is outside the root, after the bias correction.

        v = b2 * v + (1 - b2) * g^2
        d' = (1 - b1^t) / learning_rate * (sqrt(v / (1 - b2^t)) + eps)
        z = b1 * z + (1 - b1) * g - (d' - b1 * d) * w
        d = d'
        w = -z / d

    A step at a rate of zero changes nothing.

    Zheng and Kwok, "Follow the moving leader in deep learning", 2017.
    """
    return build(ftml_rule(b1, b2, eps), learning_rate, Options(**options))
