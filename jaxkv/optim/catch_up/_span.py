"""What a run of zero gradients does to a row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.optim.step import Slots
from jaxkv.sparse import per_row

from . import _series


class Span(NamedTuple):
    """The effect of some steps without a gradient. A first axis, if any, lists several spans.

    With `m` the slot that moves the weight, if there is one:

        w += shrink * w + drift * m
        m = kept * m + pull * w
        any other slot *= kept

    Attributes:
        shrink: The weight's factor less one, which keeps the digits of a slight decay.
        kept: Each slot's factor.
        drift: Under the name of `m`. Its last axis has one number, or the terms of a series.
        pull: Under the name of `m`, if weight decay goes through it.
        knee: Under the name of the slot that `drift` is a series in, if it is one.
    """

    shrink: jax.Array
    kept: Slots
    drift: Slots
    pull: Slots
    knee: Slots

    def emptied(self) -> "Span":
        """Spans of no steps, in the same shapes."""
        zeros = jax.tree.map(jnp.zeros_like, self)
        return zeros._replace(kept=jax.tree.map(jnp.ones_like, self.kept), knee=self.knee)

    def then(self, later: "Span") -> "Span":
        """This span followed by `later`. A series in `later` must have this span's knee."""
        shrink = self.shrink + (later.shrink + later.shrink * self.shrink)
        kept = {name: factor * later.kept[name] for name, factor in self.kept.items()}
        drift, pull = {}, {}
        for name, own in self.drift.items():
            gain = later.shrink[..., None] * own
            if name in later.drift:
                gain += self.kept[name][..., None] * later.drift[name]
            drift[name] = own + gain
        for name, own in self.pull.items():
            shrink += later.drift[name][..., 0] * own
            kept[name] += later.pull[name] * self.drift[name][..., 0]
            pull[name] = later.pull[name] * (1 + self.shrink) + later.kept[name] * own
        return Span(shrink, kept, drift, pull, self.knee)

    def drifted(self, weight: jax.Array, slots: Slots) -> jax.Array:
        """How far the momentum carries rows, each over its own span."""
        change = jnp.zeros_like(weight)
        for name, terms in self.drift.items():
            distance = terms[:, 0]
            for divisor, knee in self.knee.items():
                distance = _series.evaluate(terms, knee, slots[divisor])
            change = per_row(distance, weight) * slots[name]
        return change.astype(weight.dtype)

    def new_slots(self, weight: jax.Array, slots: Slots) -> Slots:
        """The slots of rows, each after its own span."""
        new = {name: per_row(self.kept[name], slot) * slot for name, slot in slots.items()}
        for name, pull in self.pull.items():
            new[name] += per_row(pull, weight) * weight
        return {name: new[name].astype(slot.dtype) for name, slot in slots.items()}


def select(condition: jax.Array, chosen: Span, other: Span) -> Span:
    """Picks from two lists of spans, one by one."""

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(per_row(condition, b), a, b).astype(b.dtype)

    return jax.tree.map(pick, chosen, other)
