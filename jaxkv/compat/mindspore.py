"""MindSpore's sparse optimizers, by its names and with its defaults and arithmetic."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.compat.arguments import FLAG, Check, checked, find, keywords_of, number
from jaxkv.core import NON_NEGATIVE, POSITIVE, Range
from jaxkv.core.tracing import is_traced
from jaxkv.optim.core import build, factory
from jaxkv.optim.rules import adam_rule, corrected_moment, ftrl_rule, proximal_adagrad_rule
from jaxkv.optim.settings import NON_POSITIVE, Number, NumberOrSchedule, Options, check_keywords
from jaxkv.optim.step import Rule, Step, average

__all__ = ["create_optimizer"]


@factory
def create_optimizer(name: str, **kwargs: Any) -> optax.GradientTransformation:
    """One of MindSpore's sparse optimizers, as an optax transformation.

    Only the listed rows change. As in MindSpore, `weight_decay` is added once for each time a row
    is listed and is not divided by `loss_scale`. Unlike there, it applies to every parameter,
    whatever its name.

    Args:
        name: `"FTRL"`, `"LazyAdam"` or `"ProximalAdagrad"`, in any case.
        **kwargs: MindSpore's options, less `params`. Numbers may be traced. Except in FTRL,
            `learning_rate` may be a function of the number of steps taken, or a list with a rate
            for each step, whose last then holds. `use_locking` has no effect.

    Example:
        >>> optimizer = create_optimizer("LazyAdam", learning_rate=0.1, weight_decay=0.9)
        >>> weight = jnp.ones(2)
        >>> update, _ = optimizer.update(jnp.ones(2), optimizer.init(weight), weight)
        >>> print(f"{optax.apply_updates(weight, update)[0]:.4f}")
        0.9000
    """
    make_rule = find("MindSpore optimizer", name, _RULES)
    check_keywords(name, kwargs, [*keywords_of(make_rule), *_SHARED_DEFAULTS])
    rate_check = _CONSTANT_RATE if make_rule is _ftrl else _changing_rate
    own = checked(kwargs, {**_CHECKS, "learning_rate": rate_check})
    shared = {option: own.pop(option, default) for option, default in _SHARED_DEFAULTS.items()}
    options = Options(
        loss_scale=shared["loss_scale"], weight_decay=shared["weight_decay"], decay_per="entry"
    )
    return build(make_rule(**own), shared["learning_rate"], options)


def _ftrl(
    *, initial_accum: Number = 0.1, lr_power: Number = -0.5, l1: Number = 0.0, l2: Number = 0.0
) -> Rule:
    return ftrl_rule(
        l1, l2, beta=0.0, initial_accumulator_value=initial_accum, learning_rate_power=lr_power
    )


def _lazy_adam(
    *, beta1: Number = 0.9, beta2: Number = 0.999, eps: Number = 1e-8, use_nesterov: bool = False
) -> Rule:
    moment = _look_ahead if use_nesterov else corrected_moment
    return adam_rule(beta1, beta2, eps, first_moment=moment, eps_before_correction=True)


def _look_ahead(step: Step, mu: jax.Array, b1: Number) -> jax.Array:
    """Unlike optax's Nesterov moment, both terms get this step's bias correction."""
    return corrected_moment(step, average(mu, step.grad, b1), b1)


def _proximal_adagrad(*, accum: Number = 0.1, l1: Number = 0.0, l2: Number = 0.0) -> Rule:
    return proximal_adagrad_rule(accum, l1, l2)


def _changing_rate(name: str, value: Any) -> NumberOrSchedule:
    if callable(value):
        return value
    if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) != 1:
        return number(NON_NEGATIVE)(name, value)
    if len(value) == 0:
        raise ValueError(f"{name} is empty. List a rate for each step, or give one number.")
    if not is_traced(value):
        entries = value if isinstance(value, list | tuple) else value.tolist()
        value = [number(NON_NEGATIVE)(f"{name}[{i}]", rate) for i, rate in enumerate(entries)]
    rates = jnp.asarray(value)
    return lambda steps_taken: rates[jnp.minimum(steps_taken, len(rates) - 1)]


_RULES: dict[str, Callable[..., Rule]] = {
    "FTRL": _ftrl,
    "LazyAdam": _lazy_adam,
    "ProximalAdagrad": _proximal_adagrad,
}
_SHARED_DEFAULTS = {
    "learning_rate": 0.001,
    "weight_decay": 0.0,
    "loss_scale": 1.0,
    "use_locking": False,
}
_CONSTANT_RATE = number(POSITIVE._replace(description="one finite number above 0 in FTRL"))
_CHECKS: dict[str, Check] = {
    **dict.fromkeys(["accum", "initial_accum", "l1", "l2", "weight_decay"], number(NON_NEGATIVE)),
    **dict.fromkeys(["beta1", "beta2"], number(Range("a number in (0, 1)", lambda x: 0 < x < 1))),
    **dict.fromkeys(["eps", "loss_scale"], number(POSITIVE)),
    **dict.fromkeys(["use_locking", "use_nesterov"], FLAG),
    "lr_power": number(NON_POSITIVE),
}
