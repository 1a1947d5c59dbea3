"""The span of one step, measured by giving the rule itself a zero gradient.

So no rule is written a second time, and a setting that changes in mid-run is recorded as it was.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.typing import DTypeLike

from jaxkv.optim import _series
from jaxkv.optim._history import BLOCK_STEPS, History, record
from jaxkv.optim._precision import is_narrow
from jaxkv.optim._rule import Clock, Coasting, Divisor, Rule, Slots
from jaxkv.optim._settings import Options, is_static_zero
from jaxkv.optim._shared_step import Block, Rows, shared_step
from jaxkv.optim._span import Span
from jaxkv.sparse._ids import is_traced

_NEGLIGIBLE = 1e-8  # The part of a series that may be left out; below float32's resolution.
_LEAST_EPS = 1e-15  # The series samples second moments well below its square, in float32.
_OTHERWISE = 'Or use sparse_mode="dense", which gives that result at the cost of the whole table.'


def check_exact(rule: Rule, options: Options) -> None:
    """Refuses a rule or settings whose missed steps have no exact form."""
    for holds, problem in _requirements(rule, options):
        if not is_traced(holds) and not holds:
            raise ValueError(refusal(problem))


def refusal(problem: str) -> str:
    """The message for something that cannot catch up. `problem` ends with a remedy."""
    return f'sparse_mode="catch_up" has no exact form for {problem} {_OTHERWISE}'


def exact_rate(rate: Any, rule: Rule, options: Options) -> Any:
    """`rate`, or NaN if a traced setting is one that `check_exact` would have refused."""
    for holds, problem in _requirements(rule, options):
        if is_traced(holds):
            checkify.debug_check(holds, refusal(problem))
            rate = jnp.where(holds, rate, jnp.nan)
    return rate


def _requirements(rule: Rule, options: Options) -> Iterator[tuple[Any, str]]:
    yield (
        rule.coasting is not None,
        "this rule. Use sgd, adam, adamw, nadam, rowwise_adam, adagrad, rowwise_adagrad, rmsprop "
        "or adadelta.",
    )
    assert rule.coasting is not None
    yield options.clip_weights is None, "clip_weights, which acts at every step. Leave it out."
    yield (
        options.multi_precision != "stochastic",
        "weights that are rounded at every step. Use multi_precision=True.",
    )
    like = jax.ShapeDtypeStruct((1,), jnp.float32)
    yield (
        not any(is_narrow(jax.eval_shape(make, like).dtype) for make in rule.slots.values()),
        "momentum that is rounded at every step. Leave mu_dtype or accumulator_dtype out.",
    )
    if rule.decay != "decoupled" and not rule.coasting.is_linear:
        decay = options.weight_decay
        yield (
            decay is None or (not callable(decay) and decay == 0),
            "weight decay that goes through an adaptive rule. Use adamw, sgd, or weight_decay=0.",
        )
    if (divisor := rule.coasting.divisor) is not None:
        yield divisor.eps_root == 0, "eps_root. Leave it at 0, and use eps."
        yield divisor.eps >= _LEAST_EPS, f"so small an eps. Use {_LEAST_EPS} or more."
        yield divisor.b1 <= divisor.b2, "b1 above b2. Use b2 >= b1."


def is_idle(rule: Rule, options: Options) -> bool:
    """Whether a zero gradient changes nothing, so that lazy rows are exact."""
    return not (_coasting(rule).fades and rule.slots) and is_static_zero(options.weight_decay)


def no_steps(rule: Rule, options: Options, dtype: DTypeLike) -> Span:
    """The span that changes nothing, in the form that the rule needs."""
    coasting, zero, one = _coasting(rule), jnp.zeros((), dtype), jnp.ones((), dtype)
    moving = [name for name in rule.slots if name == coasting.momentum]
    is_pulled = coasting.is_linear and not is_static_zero(options.weight_decay)
    terms = _series.TERMS if coasting.divisor else 1
    return Span(
        shrink=zero,
        kept=dict.fromkeys(rule.slots, one),
        drift=dict.fromkeys(moving, jnp.zeros(terms, dtype)),
        pull=dict.fromkeys(moving if is_pulled else [], zero),
        knee={coasting.divisor.slot: one} if coasting.divisor else {},
    )


def with_one_eps(history: History, rule: Rule, clock: Clock) -> tuple[History, Clock]:
    """Requires the epsilon that the history began with: a series has one knee, and so fits one."""
    if (divisor := _coasting(rule).divisor) is None:
        return history, clock
    eps = jnp.asarray(divisor.eps, history.eps.dtype)
    is_kept = (history.eps == 0) | (history.eps == eps)
    if not is_traced(is_kept) and not is_kept:
        raise ValueError(refusal("an eps that changes while rows lag. Call `jaxkv.settle` first."))
    # No `checkify` check: it would make JAX dispatch every step through Python.
    rate = jnp.where(is_kept, clock.rate, jnp.nan)
    return history._replace(eps=eps), dataclasses.replace(clock, rate=rate)


def record_step(history: History, rule: Rule, options: Options, clock: Clock) -> History:
    """Adds the step of `clock` to a history."""
    coasting, dtype = _coasting(rule), history.head.shrink.dtype
    form = no_steps(rule, options, dtype)

    def coast(weight: jax.Array, slots: Slots) -> tuple[jax.Array, Slots]:
        rows = Rows(jnp.zeros_like(weight), jnp.zeros(len(weight), jnp.int32))
        block = Block(weight, None, slots)
        change, block = shared_step(rule, options, clock, rows, block, block.exact_weight)
        return change, block.slots

    # Two rows: a unit weight with no momentum, and unit momentum with no weight.
    weight, ones = jnp.array([1, 0], dtype), jnp.ones(2, dtype)
    change, slots = coast(weight, {n: 1 - weight if n in form.drift else ones for n in rule.slots})
    step = Span(
        shrink=change[0],
        kept={name: slot[1] for name, slot in slots.items()},
        drift={name: jnp.full_like(terms, change[1]) for name, terms in form.drift.items()},
        pull={name: slots[name][0] for name in form.pull},
        knee={},
    )
    listed = jax.tree.map(lambda x: x[None], step)
    divisor, momentum = coasting.divisor, coasting.momentum
    if divisor is None or momentum is None:
        return record(history, step, lambda spans: listed, live_blocks=1)

    def step_after(spans: Span) -> Span:
        knee = spans.knee[divisor.slot]
        moments = _series.sample_roots(knee) ** 2 * spans.kept[divisor.slot][:, None]
        slots = {momentum: jnp.ones_like(moments), divisor.slot: moments}
        distances, _ = coast(jnp.zeros_like(moments), slots)
        return listed._replace(drift={momentum: _series.fit(distances, knee)})

    knee, live_blocks = _size_series(divisor, clock.count.astype(dtype))
    step = step._replace(knee={divisor.slot: knee.astype(dtype)})
    return record(history, step, step_after, live_blocks)


def _size_series(divisor: Divisor, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The knee of the series that starts at step `count`, and how many blocks it lasts."""
    b2 = jnp.maximum(divisor.b2, _NEGLIGIBLE)
    ratio = divisor.b1 / jnp.sqrt(b2)  # Of one term to the one before.
    mean_age = 1 / (1 - ratio)
    # In the first steps, the bias correction must suit the shortest spans as well as the longest.
    correction = 1 - b2 ** (count - 1 + jnp.sqrt(mean_age))
    knee = divisor.eps * jnp.sqrt(correction / b2**mean_age)
    steps = jnp.log(_NEGLIGIBLE) / jnp.log(ratio)
    return knee, 1 + jnp.ceil(steps / BLOCK_STEPS)


def _coasting(rule: Rule) -> Coasting:
    assert rule.coasting is not None  # `check_exact` has seen to it.
    return rule.coasting
