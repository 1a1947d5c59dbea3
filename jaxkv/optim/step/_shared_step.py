"""One step of any rule on a block of rows, with the shared options around it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.core import is_off, shapes_by_name, widen
from jaxkv.core.tracing import untrusted
from jaxkv.optim.settings import Options
from jaxkv.sparse import per_row

from . import _noise, _precision
from ._rule import RULE, Context, Slots, Step


class Block(NamedTuple):
    """A leaf with its state, or some rows of them. Weight and master are None if there is none."""

    weight: Any
    master: Any
    slots: Slots

    def exact_weight(self) -> Any:
        """The weight in float32 or wider, with the digits that only its master has."""
        if self.master is not None:
            return _precision.follow(self.master, self.weight)
        return None if self.weight is None else widen(self.weight)


class BlockGradient(NamedTuple):
    """The gradient of a block.

    Attributes:
        sums: The gradient, with repeats summed, in float32 or wider.
        ids: The id of each row.
        touched: Which rows are not padding; None if all are real.
        counts: How many times each row was listed; None for once.
    """

    sums: jax.Array
    ids: jax.Array
    touched: jax.Array | None = None
    counts: jax.Array | None = None


def shared_step(
    context: Context, rows: BlockGradient, block: Block, whole_weight: Callable[[], jax.Array]
) -> tuple[jax.Array, Block]:
    """Returns the update of the block's weight, and the block with its new master and slots."""
    rule, options, weight = context.rule, context.options, block.exact_weight()
    scaled = rows.sums * (options.rescale_grad / options.loss_scale)
    step = Step(
        grad=_clip_and_decay(scaled, weight, context, rows),
        unclipped_grad=scaled,
        weight=weight,
        slots={name: widen(slot) for name, slot in block.slots.items()},
        context=context,
        decay=context.decay if rule.decay == "in_rule" else 0.0,
        ids=rows.ids,
        touched=rows.touched,
        whole_weight=whole_weight,
        is_rounded=block.master is None
        and weight is not None
        and weight.dtype != block.weight.dtype,
    )
    with untrusted(), jax.named_scope(RULE):
        change, slots = rule.step(step)
    given, returned = shapes_by_name(step.slots), shapes_by_name(slots)
    if not given.items() <= returned.items():
        raise ValueError(f"A rule must return slots of the shapes {given}, but gave {returned}.")
    if rule.decay == "decoupled" and not is_off(context.decay):
        change = change - context.rate * context.decay * weight
    if context.update_scale is not None:
        change = change * context.update_scale
    update, master = _land(change.astype(rows.sums.dtype), weight, block, context, rows)
    slots = {name: slots[name].astype(old.dtype) for name, old in block.slots.items()}
    return update, Block(block.weight, master, slots)


def rounds_weight(options: Options, weight: jax.Array | None) -> bool:
    """Whether the optimizer rounds a weight itself, and does not leave that to `apply_updates`."""
    is_narrow = weight is not None and _precision.is_narrow(weight.dtype)
    return is_narrow and (bool(options.multi_precision) or options.bounds_weights)


def _clip_and_decay(
    grad: jax.Array, weight: jax.Array | None, context: Context, rows: BlockGradient
) -> jax.Array:
    def decayed(grad: jax.Array, place: str) -> jax.Array:
        if context.rule.decay != place or is_off(context.decay):
            return grad
        times = 1 if rows.counts is None else per_row(rows.counts.astype(grad.dtype), grad)
        return grad + context.decay * times * weight

    grad = decayed(grad, "before_clip")
    if (bound := context.options.clip_gradient) is not None:
        grad = jnp.clip(grad, -bound, bound)
    return decayed(grad, "after_clip")


def _within_norm(weight: jax.Array, bound: jax.Array | float) -> jax.Array:
    """Scales each row that is longer than `bound` back to it."""
    if weight.ndim <= 1:
        return jnp.clip(weight, -bound, bound)
    squares = jnp.sum(weight * weight, axis=tuple(range(1, weight.ndim)), keepdims=True)
    is_long = squares > bound * bound
    return jnp.where(is_long, weight * (bound / jnp.sqrt(jnp.where(is_long, squares, 1))), weight)


def _land(
    change: jax.Array, weight: Any, block: Block, context: Context, rows: BlockGradient
) -> tuple[jax.Array, jax.Array | None]:
    """Bounds and rounds the new weight. Returns the update that gives it, and the new master."""
    options = context.options
    narrow = rounds_weight(options, block.weight)
    if not narrow and not options.bounds_weights:
        return change, None
    exact, dtype, bound = weight + change, block.weight.dtype, None
    if options.clip_weights is not None:
        bound = _precision.representable_bound(options.clip_weights, dtype)
        exact = jnp.clip(exact, -bound, bound)
    if options.max_norm is not None:
        exact = _within_norm(exact, options.max_norm)
    if not narrow:
        stored = exact
    elif options.multi_precision == "stochastic":
        uniform = _noise.dither(context, rows.ids, exact)
        stored = _precision.round_stochastically(exact, dtype, uniform)
    else:
        stored = _precision.round_to_nearest(exact, dtype)
    update = _precision.aim(widen(block.weight), stored, bound)
    return update, None if block.master is None else exact
