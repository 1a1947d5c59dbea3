"""What an update rule is. A rule is written once, for dense float32 arrays."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkv.core import check_choice
from jaxkv.core.tracing import trusted
from jaxkv.optim.settings import Number, Options
from jaxkv.sparse import TOTALS, over_owners, per_row

Slots = dict[str, jax.Array]
Change = tuple[jax.Array, Slots]
SlotMaker = Callable[[jax.Array], jax.Array]
RULE = "jaxkv_rule"
"""The scope of a rule's step, which sees each row once, with its repeats summed."""

Decay = Literal["after_clip", "before_clip", "decoupled", "in_rule"]


@dataclasses.dataclass(frozen=True)
class Context:
    """What is the same for all the rows of one leaf in one step.

    Attributes:
        count: The number of this step, from 1.
        rate: The learning rate.
        decay: The weight decay.
        scalars: The rule's scalar state, already advanced to this step.
        settings: The leaf's value of each per-leaf setting.
        salt: A number that tells this leaf from the others, for random draws.
        row_ids: Maps places in the leaf to row ids, so that draws do not depend on its layout.
        update_scale: What the weight's change is multiplied by, or None.
        over_rounds: Turns a sum over the rows at hand into that over all the step's rows.
    """

    rule: "Rule"
    options: Options
    count: jax.Array
    rate: Number
    decay: Number
    scalars: Slots
    settings: Mapping[str, Any]
    salt: int
    row_ids: Callable[[jax.Array], jax.Array]
    update_scale: Number = None
    over_rounds: Callable[[jax.Array], jax.Array] = over_owners


@dataclasses.dataclass(frozen=True)
class Step:
    """What a rule sees: a whole leaf, or the touched rows of one followed by padding.

    Attributes:
        grad: The gradient after the shared options.
        unclipped_grad: The gradient after rescaling alone.
        weight: The weight, or its master. None if the rule does not ask for it.
        slots: The rule's state for these rows.
        context: The step's number and settings.
        decay: The weight decay if the rule is to apply it, and otherwise 0.
        ids: The id of each row.
        touched: Which rows are not padding; None if all are real.
        whole_weight: Reads every row of the weight, at the cost of the whole table.
        is_rounded: Whether the weight is narrow and has no master.
    """

    grad: jax.Array
    unclipped_grad: jax.Array
    weight: Any
    slots: Slots
    context: Context
    decay: Number
    ids: jax.Array
    touched: jax.Array | None
    whole_weight: Callable[[], jax.Array]
    is_rounded: bool

    @property
    def rate(self) -> Number:
        """The learning rate."""
        return self.context.rate

    @property
    def count(self) -> jax.Array:
        """The number of this step, from 1."""
        return self.context.count

    @trusted
    def norm(self, x: jax.Array) -> jax.Array:
        """The Euclidean norm of `x` over the real rows."""
        if self.touched is not None:
            x = jnp.where(per_row(self.touched, x), x, 0)
        return safe_sqrt(self.context.over_rounds(_squares(x)))

    def debias(self, beta: Number, ahead: int = 0) -> jax.Array:
        """The factor `1 / (1 - beta^t)` that makes up for an average's start at zero."""
        count = self.count.astype(self.grad.dtype)
        return 1 / (1 - beta ** (count + ahead))


@dataclasses.dataclass(frozen=True)
class Divisor:
    """Adam's second moment: the slot that holds it, and the settings that shape its series."""

    slot: str
    b1: Number
    b2: Number
    eps: Number
    eps_root: Number


@dataclasses.dataclass(frozen=True)
class ZeroGradient:
    """What a rule does with a zero gradient, if each slot is then only multiplied by a number.

    Attributes:
        momentum: The slot in proportion to which the weight keeps moving, if any.
        divisor: The slot whose root divides that movement, if any.
        fades: Whether any slot changes at all.
        is_linear: Whether the rule is linear in the gradient, so that weight decay may be in it.
    """

    momentum: str | None = None
    divisor: Divisor | None = None
    fades: bool = True
    is_linear: bool = False


@dataclasses.dataclass(frozen=True)
class Rule:
    """An update rule.

    Attributes:
        step: Returns what to add to the weight, and the new slots. It may mix rows only through
            `Step.norm`.
        slots: Makes each slot from the weight. A slot's first axis is the weight's.
        uses_weight: Whether `step` reads the weight.
        decay: Where weight decay goes: into the gradient after or before it is clipped; straight
            into the weight, times the rate; or to the rule, as `Step.decay`.
        scalars: The first values of state that is not per row.
        advance: Returns the scalars for the step of this number and rate.
        zero_gradient: What lets absent rows catch up; None if they cannot.
    """

    step: Callable[[Step], Change]
    slots: Mapping[str, SlotMaker] = dataclasses.field(default_factory=dict)
    uses_weight: bool = False
    decay: Decay = "after_clip"
    scalars: Mapping[str, float] = dataclasses.field(default_factory=dict)
    advance: Callable[[Slots, jax.Array, Number], Slots] = lambda scalars, count, rate: scalars
    zero_gradient: ZeroGradient | None = None

    def __post_init__(self) -> None:
        check_choice("decay", self.decay, get_args(Decay))


@trusted
def whole_weight_squares(step: Step) -> jax.Array:
    """The sum of the squares of all the weight's rows, on whichever devices they are."""
    return over_owners(_squares(step.whole_weight()))


@jax.named_scope(TOTALS)
def _squares(x: jax.Array) -> jax.Array:
    return jnp.sum(x * x)


def filled(value: Number = 0, dtype: DTypeLike | None = None, rowwise: bool = False) -> SlotMaker:
    """A slot that starts at `value`, with one number for each weight or for each row."""

    def make(weight: jax.Array) -> jax.Array:
        if rowwise:
            return jnp.full(weight.shape[:1], value, weight.dtype)
        return jnp.full_like(weight, value, jax.dtypes.canonicalize_dtype(dtype or weight.dtype))

    return make


def average(old: jax.Array, new: jax.Array, beta: Number) -> jax.Array:
    """One step of an exponential moving average."""
    return beta * old + (1 - beta) * new


def squares(grad: jax.Array, rowwise: bool) -> jax.Array:
    """The gradient's squares, or their mean over each row."""
    return jnp.mean(grad * grad, axis=tuple(range(1, grad.ndim))) if rowwise else grad * grad


def shrink(x: jax.Array, amount: Number) -> jax.Array:
    """Moves `x` towards zero by `amount`, and stops there."""
    return jnp.sign(x) * jnp.maximum(jnp.abs(x) - amount, 0)


def safe_sqrt(x: jax.Array) -> jax.Array:
    """A square root whose derivative is finite at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def safe_divide(x: Number, y: Number, otherwise: Number = 0) -> jax.Array:
    """`x / y`, or `otherwise` where `y` is zero."""
    return jnp.where(y == 0, otherwise, x / jnp.where(y == 0, 1, y))
