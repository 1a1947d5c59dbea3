"""The span of one step, measured by giving the rule itself a zero gradient.

So no rule is written a second time, and a setting that changes in mid-run is recorded as it was.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkv.core import is_off
from jaxkv.optim.settings import Options
from jaxkv.optim.step import (
    Block,
    BlockGradient,
    Context,
    Divisor,
    Rule,
    Slots,
    ZeroGradient,
    shared_step,
)

from . import _series
from ._history import BLOCK_STEPS, History, last_knee, record
from ._span import Span

_NEGLIGIBLE = 1e-8  # The part of a series that may be left out; below float32's resolution.
_KNEE_SLACK = 1.25  # A series holds terms whose knee is within this factor of its own.


def leaves_rows_still(rule: Rule, options: Options) -> bool:
    """Whether a zero gradient changes nothing, so that lazy rows are exact."""
    return not (_dynamics(rule).fades and rule.slots) and is_off(options.weight_decay)


def no_steps(rule: Rule, options: Options, dtype: DTypeLike) -> Span:
    """The span that changes nothing, in the form that the rule needs."""
    dynamics, zero, one = _dynamics(rule), jnp.zeros((), dtype), jnp.ones((), dtype)
    moving = [name for name in rule.slots if name == dynamics.momentum]
    is_pulled = dynamics.is_linear and not is_off(options.weight_decay)
    terms = _series.TERMS if dynamics.divisor else 1
    return Span(
        shrink=zero,
        kept=dict.fromkeys(rule.slots, one),
        drift=dict.fromkeys(moving, jnp.zeros(terms, dtype)),
        pull=dict.fromkeys(moving if is_pulled else [], zero),
        knee={dynamics.divisor.slot: one} if dynamics.divisor else {},
    )


def record_step(history: History, context: Context) -> History:
    """Adds the step of `context` to a history."""
    rule, dtype = context.rule, history.head.shrink.dtype
    dynamics, form = _dynamics(rule), no_steps(rule, context.options, dtype)
    if form.pull.keys() != history.head.pull.keys():
        raise ValueError(
            'With sparse_mode="catch_up" and momentum, the state has another form with weight '
            "decay than without. To turn decay on or off in mid-run, give it as a schedule from "
            "the start."
        )

    def step_idle(weight: jax.Array, slots: Slots) -> tuple[jax.Array, Slots]:
        rows = BlockGradient(jnp.zeros_like(weight), jnp.zeros(len(weight), jnp.int32))
        block = Block(weight, None, slots)
        change, block = shared_step(context, rows, block, block.exact_weight)
        return change, block.slots

    # Two rows: a unit weight with no momentum, and unit momentum with no weight.
    weight, ones = jnp.array([1, 0], dtype), jnp.ones(2, dtype)
    slots = {name: 1 - weight if name in form.drift else ones for name in rule.slots}
    change, slots = step_idle(weight, slots)
    step = Span(
        shrink=change[0],
        kept={name: slot[1] for name, slot in slots.items()},
        drift={name: jnp.full_like(terms, change[1]) for name, terms in form.drift.items()},
        pull={name: slots[name][0] for name in form.pull},
        knee={},
    )
    listed = jax.tree.map(lambda x: x[None], step)
    divisor, momentum = dynamics.divisor, dynamics.momentum
    if divisor is None or momentum is None:
        return record(history, step, lambda spans: listed, live_blocks=1)

    def step_after(spans: Span) -> Span:
        knee = spans.knee[divisor.slot]
        moments = _series.sample_roots(knee) ** 2 * spans.kept[divisor.slot][:, None]
        slots = {momentum: jnp.ones_like(moments), divisor.slot: moments}
        distances, _ = step_idle(jnp.zeros_like(moments), slots)
        return listed._replace(drift={momentum: _series.fit(distances, knee)})

    knee, live_blocks = _size_series(divisor, context.count.astype(dtype))
    step = step._replace(knee={divisor.slot: knee.astype(dtype)})
    # A jump of the knee tells of new betas, and `eps` may also creep.
    eps = jnp.asarray(divisor.eps, dtype)
    is_cut = _are_apart(eps, history.eps) | _are_apart(knee.astype(dtype), last_knee(history))
    history = history._replace(eps=jnp.where(is_cut, eps, history.eps))
    return record(history, step, step_after, live_blocks, is_cut)


def _are_apart(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.maximum(a, b) > _KNEE_SLACK * jnp.minimum(a, b)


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


def _dynamics(rule: Rule) -> ZeroGradient:
    assert rule.zero_gradient is not None  # `check_exact` refuses a rule without one.
    return rule.zero_gradient
