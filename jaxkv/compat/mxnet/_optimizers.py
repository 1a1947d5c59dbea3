"""MXNet's optimizers: for each, its own options and defaults, and the rule that they select."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from optax import GradientTransformation

from jaxkv.core import is_off
from jaxkv.core.tracing import is_traced
from jaxkv.optim import rules
from jaxkv.optim.settings import Number
from jaxkv.optim.step import Change, Slots, Step

from ._shared import Shared


def sgd(
    shared: Shared, *, momentum: Number = 0.0, lazy_update: bool = True
) -> GradientTransformation:
    """The rate is inside the momentum."""
    return shared.build(rules.sgd_rule(momentum, rate_inside=True), lazy=lazy_update)


def nag(shared: Shared, *, momentum: Number = 0.0) -> GradientTransformation:
    """Without momentum it is `sgd`, and so lazy."""
    rule = rules.sgd_rule(momentum, nesterov=True, rate_inside=True)
    return shared.build(rule, lazy=is_off(momentum))


def sgld(shared: Shared, *, seed: int = 0) -> GradientTransformation:
    """`seed` stands in for MXNet's global generator."""
    return shared.build(rules.sgld_rule(seed), lazy=False)


def dcasgd(
    shared: Shared, *, momentum: Number = 0.0, lamda: Number = 0.04
) -> GradientTransformation:
    """The decay stays out of the curvature estimate."""
    return shared.build(replace(rules.dcasgd_rule(momentum, lamda), decay="in_rule"), lazy=False)


def signum(
    shared: Shared, *, momentum: Number = 0.9, wd_lh: Number = 0.0
) -> GradientTransformation:
    """With momentum, `wd` joins the gradient; without, it shrinks the weight as `wd_lh` does."""

    def descend(step: Step) -> Change:
        decoupled = jnp.where(momentum == 0, step.decay, 0.0)
        grad = step.grad + (step.decay - decoupled) * step.weight
        return rules.sign_rule(momentum, momentum, shrinkage=wd_lh + decoupled).step(
            replace(step, grad=grad)
        )

    if is_off(momentum):  # MXNet then takes the sign of the raw gradient.
        shared = replace(shared, rescale_grad=1.0)
    rule = replace(
        rules.sign_rule(momentum, momentum), step=descend, uses_weight=True, decay="in_rule"
    )
    return shared.build(rule, lazy=False)


def adam(
    shared: Shared,
    *,
    beta1: Number = 0.9,
    beta2: Number = 0.999,
    epsilon: Number = 1e-8,
    lazy_update: bool = True,
) -> GradientTransformation:
    """Epsilon is added before the bias correction."""
    rule = rules.adam_rule(beta1, beta2, epsilon, eps_before_correction=True)
    return shared.build(replace(rule, decay="before_clip"), lazy=lazy_update, default_rate=0.001)


def adamax(shared: Shared, *, beta1: Number = 0.9, beta2: Number = 0.999) -> GradientTransformation:
    """It has no epsilon."""
    rule = replace(rules.adamax_rule(beta1, beta2, eps=0.0), decay="before_clip")
    return shared.build(rule, lazy=False, default_rate=0.002)


def nadam(
    shared: Shared,
    *,
    beta1: Number = 0.9,
    beta2: Number = 0.999,
    epsilon: Number = 1e-8,
    schedule_decay: Number = 0.004,
) -> GradientTransformation:
    """The look-ahead momentum warms up, so its bias correction is a running product."""

    def momentum_at(count: jax.Array) -> jax.Array:
        return beta1 * (1 - 0.96 ** (count * schedule_decay) / 2)

    def advance(scalars: Slots, count: jax.Array, rate: Number) -> Slots:
        return {"momentum_product": scalars["momentum_product"] * momentum_at(count)}

    def look_ahead(step: Step, mu: jax.Array, b1: Number) -> jax.Array:
        product = step.context.scalars["momentum_product"]
        now, ahead = momentum_at(step.count), momentum_at(step.count + 1.0)
        return (1 - now) / (1 - product) * step.grad + ahead / (1 - product * ahead) * mu

    rule = rules.adam_rule(beta1, beta2, epsilon, first_moment=look_ahead)
    rule = replace(rule, decay="before_clip", scalars={"momentum_product": 1.0}, advance=advance)
    return shared.build(rule, lazy=False, default_rate=0.001)


def lamb(
    shared: Shared,
    *,
    beta1: Number = 0.9,
    beta2: Number = 0.999,
    epsilon: Number = 1e-6,
    lower_bound: Number = None,
    upper_bound: Number = None,
    bias_correction: bool = True,
) -> GradientTransformation:
    """The bounds are on the weight's norm."""
    bounds = (lower_bound, upper_bound)
    rule = rules.lamb_rule(
        beta1, beta2, epsilon, bias_correction=bias_correction, norm_bounds=bounds
    )
    return shared.build(rule, lazy=False, default_rate=0.001)


def adagrad(shared: Shared, *, eps: Number = 1e-7) -> GradientTransformation:
    """The decay stays out of the sum of squares."""
    return shared.build(replace(rules.adagrad_rule(0.0, eps), decay="decoupled"), lazy=True)


def groupadagrad(shared: Shared, *, eps: Number = 1e-5) -> GradientTransformation:
    """Row-wise Adagrad. A traced `wd` cannot be refused, and acts as it does in `adagrad`."""
    if not is_traced(shared.wd) and shared.wd != 0:
        raise ValueError(
            f"groupadagrad has no weight decay, but wd is {shared.wd}. Leave it out, or use "
            "jaxkv.rowwise_adagrad(weight_decay=...)."
        )
    rule = rules.adagrad_rule(0.0, eps, rowwise=True)
    return shared.build(replace(rule, decay="decoupled"), lazy=True)


def rmsprop(
    shared: Shared,
    *,
    gamma1: Number = 0.9,
    gamma2: Number = 0.9,
    epsilon: Number = 1e-8,
    centered: bool = False,
    clip_weights: Number = None,
) -> GradientTransformation:
    """`gamma2` is a momentum, which only the centered form has."""
    rule = rules.rmsprop_rule(
        gamma1, epsilon, centered=centered, momentum=gamma2 if centered else None
    )
    rule = replace(rule, decay="before_clip")
    return shared.build(rule, lazy=False, default_rate=0.001, clip_weights=clip_weights)


def adadelta(
    shared: Shared, *, rho: Number = 0.9, epsilon: Number = 1e-5
) -> GradientTransformation:
    """MXNet accepts a rate, but never uses it."""
    shared = replace(shared, learning_rate=1.0, lr_scheduler=None, lr_mult=None)
    return shared.build(replace(rules.adadelta_rule(rho, epsilon), decay="decoupled"), lazy=False)


def ftrl(shared: Shared, *, lamda1: Number = 0.01, beta: Number = 1.0) -> GradientTransformation:
    """`wd` is the L2 penalty. It is always lazy, as zero gradients would wipe the unseen rows."""
    rule = rules.ftrl_rule(l1=lamda1, l2=0.0, beta=beta, initial_accumulator_value=0.0)
    return shared.build(replace(rule, decay="in_rule"), lazy=True, default_rate=0.1)


def ftml(
    shared: Shared, *, beta1: Number = 0.6, beta2: Number = 0.999, epsilon: Number = 1e-8
) -> GradientTransformation:
    """The decay is clipped with the gradient."""
    return shared.build(
        replace(rules.ftml_rule(beta1, beta2, epsilon), decay="before_clip"), lazy=False
    )
