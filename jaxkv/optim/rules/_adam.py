"""Adam, and the optimizers that differ from it only in their settings."""

import dataclasses
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import AllOptions, Mask, Number, NumberOrSchedule, Options, SharedOptions
from jaxkv.optim.step import Change, Divisor, Rule, Step, ZeroGradient, average, filled, squares
from jaxkv.sparse import per_row

FirstMoment = Callable[[Step, jax.Array, Number], jax.Array]


def corrected_moment(step: Step, mu: jax.Array, b1: Number) -> jax.Array:
    """Adam's estimate of the gradient."""
    return mu * step.debias(b1)


def nesterov_moment(step: Step, mu: jax.Array, b1: Number) -> jax.Array:
    """The estimate one step ahead."""
    return average(mu * step.debias(b1, ahead=1), step.grad * step.debias(b1), b1)


def adam_direction(
    step: Step,
    b1: Number,
    b2: Number,
    eps: Number,
    eps_root: Number = 0.0,
    first_moment: FirstMoment = corrected_moment,
    eps_before_correction: bool = False,
    bias_correction: bool = True,
) -> Change:
    """Adam's step at a rate of -1. The second moment is row-wise if its slot is."""
    mu = average(step.slots["mu"], step.grad, b1)
    nu = average(step.slots["nu"], squares(step.grad, step.slots["nu"].ndim < mu.ndim), b2)
    estimate, correction = (
        (first_moment(step, mu, b1), step.debias(b2)) if bias_correction else (mu, 1.0)
    )
    if eps_before_correction:
        eps = eps * jnp.sqrt(correction)
    return estimate / per_row(jnp.sqrt(nu * correction + eps_root) + eps, mu), {"mu": mu, "nu": nu}


def adam_rule(
    b1: Number,
    b2: Number,
    eps: Number,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    first_moment: FirstMoment = corrected_moment,
    eps_before_correction: bool = False,
    rowwise: bool = False,
) -> Rule:
    """With `eps_before_correction`, epsilon is added to the root of the uncorrected moment."""

    def descend(step: Step) -> Change:
        direction, slots = adam_direction(
            step, b1, b2, eps, eps_root, first_moment, eps_before_correction
        )
        return -step.rate * direction, slots

    slots = {"mu": filled(dtype=mu_dtype), "nu": filled(rowwise=rowwise)}
    zero_gradient = ZeroGradient("mu", Divisor("nu", b1, b2, eps, eps_root))
    return Rule(descend, slots, zero_gradient=zero_gradient)


def moment_for(nesterov: bool) -> FirstMoment:
    """The first moment that the option `nesterov` asks for."""
    return nesterov_moment if nesterov else corrected_moment


@optimizer
def adam(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Adam, as `optax.adam`. Epsilon is added outside the root, after the bias correction.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g^2
        w -= learning_rate * m / (1 - b1^t) / (sqrt(v / (1 - b2^t) + eps_root) + eps)

    `nesterov=True` gives `nadam`.

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.
    """
    rule = adam_rule(b1, b2, eps, eps_root, mu_dtype, moment_for(nesterov))
    return build(rule, learning_rate, Options(**options))


lazy_adam = adam  # The usual name for Adam with lazy rows, which are the default.


@optimizer
def nadam(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Adam with Nesterov momentum, as `optax.nadam`. `m`, `v` and epsilon are as in `adam`.

        u = b1 * m / (1 - b1^(t + 1)) + (1 - b1) * g / (1 - b1^t)
        w -= learning_rate * u / (sqrt(v / (1 - b2^t) + eps_root) + eps)

    Dozat, "Incorporating Nesterov momentum into Adam", 2016.
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, **options)


@optimizer
def adamw(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: NumberOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    **options: Unpack[SharedOptions],
) -> optax.GradientTransformation:
    """Adam with decoupled decay, as `optax.adamw`. `m`, `v` and epsilon are as in `adam`.

        u = m / (1 - b1^t) / (sqrt(v / (1 - b2^t) + eps_root) + eps)
        w -= learning_rate * (u + weight_decay * w)

    Only the leaves that `mask` picks decay, and lazy rows do so only when touched.

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """
    rule = adam_rule(b1, b2, eps, eps_root, mu_dtype, moment_for(nesterov))
    rule = dataclasses.replace(rule, decay="decoupled")
    shared = Options(weight_decay=weight_decay, **options)
    return build(rule, learning_rate, shared, {"decay_scale": mask})


@optimizer
def rowwise_adam(
    learning_rate: NumberOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    eps_root: Number = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Adam with one second moment a row, which halves its state. Epsilon is as in `adam`.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * mean of g^2 over the row
        w -= learning_rate * m / (1 - b1^t) / (sqrt(v / (1 - b2^t) + eps_root) + eps)

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015, with the row-wise state of
    `rowwise_adagrad`.
    """
    rule = adam_rule(b1, b2, eps, eps_root, mu_dtype, moment_for(nesterov), rowwise=True)
    return build(rule, learning_rate, Options(**options))
