"""The rules and settings whose missed steps have an exact form, and the refusal of the rest."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core import is_narrow
from jaxkv.core.tracing import is_traced
from jaxkv.optim.settings import Number, Options
from jaxkv.optim.step import Rule, required
from jaxkv.sparse import Gradient, provenance_of

_LEAST_EPS = 1e-15  # The series samples second moments well below its square, in float32.
MOVES_ABSENT_ROWS = (
    "that has decay, momentum or noise: it sees only the listed rows. Use the optimizer's own "
    "`weight_decay` and `momentum`."
)
_OTHERWISE = 'Or use sparse_mode="dense", which gives that result at the cost of the whole table.'


def check_exact(rule: Rule, options: Options) -> None:
    """Refuses a rule or settings whose missed steps have no exact form."""
    for holds, problem in _requirements(rule, options):
        if not is_traced(holds) and not holds:
            raise ValueError(refusal(problem))


def refusal(problem: str) -> str:
    """The message for something that cannot catch up. `problem` ends with a remedy."""
    return f'sparse_mode="catch_up" has no exact form for {problem} {_OTHERWISE}'


def check_gradient_source(name: str, grad: Gradient, lags: bool) -> None:
    """Catches a sparse gradient that the dense run would not have had."""
    provenance = provenance_of(grad)
    if provenance.omits_rows and provenance.omits_rows():
        raise ValueError(refusal(f"an earlier link, for params{name}, {MOVES_ABSENT_ROWS}"))
    if provenance.at_array and lags:
        raise TypeError(
            f'With sparse_mode="catch_up" the stored params{name} lags, but the gradient was taken '
            "at a plain array, which may be that one. Differentiate at "
            "`jaxkv.current(params, state)`. nnx.Optimizer cannot do that. Use jaxkv.Trainer there."
        )


def exact_rate(rate: Number, rule: Rule, options: Options) -> Number:
    """`rate`, once the traced settings have passed what `check_exact` asks of the others."""
    for holds, problem in _requirements(rule, options):
        if is_traced(holds):
            rate = jnp.where(required(holds, refusal(problem)), rate, 0)
    return rate


def _requirements(rule: Rule, options: Options) -> Iterator[tuple[Any, str]]:
    yield (
        rule.zero_gradient is not None,
        "this rule. Use sgd, adam, adamw, nadam, rowwise_adam, adagrad, rowwise_adagrad, rmsprop "
        "or adadelta.",
    )
    assert rule.zero_gradient is not None
    yield options.clip_weights is None, "clip_weights, which acts at every step. Leave it out."
    yield options.max_norm is None, "max_norm, which acts at every step. Leave it out."
    yield (
        options.multi_precision != "stochastic",
        "weights that are rounded at every step. Use multi_precision=True.",
    )
    like = jax.ShapeDtypeStruct((1,), jnp.float32)
    yield (
        not any(is_narrow(jax.eval_shape(make, like).dtype) for make in rule.slots.values()),
        "momentum that is rounded at every step. Leave mu_dtype or accumulator_dtype out.",
    )
    if rule.decay != "decoupled" and not rule.zero_gradient.is_linear:
        decay = options.weight_decay
        yield (
            decay is None or (not callable(decay) and decay == 0),
            "weight decay that goes through an adaptive rule. Use adamw, sgd, or weight_decay=0.",
        )
    if (divisor := rule.zero_gradient.divisor) is not None:
        yield divisor.eps_root == 0, "eps_root. Leave it at 0, and use eps."
        yield divisor.eps >= _LEAST_EPS, f"so small an eps. Use {_LEAST_EPS} or more."
        yield divisor.b1 <= divisor.b2, "b1 above b2. Use b2 >= b1."
