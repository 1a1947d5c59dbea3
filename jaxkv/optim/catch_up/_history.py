"""The span from each recent step to the present, at a bounded cost a step.

Steps go into a ring, in blocks. A block is *live* while it is being filled, and for as long as the
momentum left by its steps needs a series; each step extends every span of a live block. After
that, all the block's spans continue alike, so one more span serves them all.

A series fits one knee. When a changed setting moves the knee, the spans of the live blocks are
*cut*: they are extended no more, and the span that starts at that step carries on for them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import PyTree
from jaxkv.core.tracing import is_traced
from jaxkv.sparse import take_rows

from ._span import Span, select

# These set the shapes of saved state. They are powers of two, since kernels do not divide integers.
_BLOCK_BITS = 8
BLOCK_STEPS = 1 << _BLOCK_BITS
NUM_BLOCKS = 128
LONGEST_LAG = (NUM_BLOCKS - 1) * BLOCK_STEPS


class History(NamedTuple):
    """What the recent steps did to absent rows.

    Attributes:
        now: The number of steps recorded, as uint32. It may wrap around.
        live_blocks: How many of the newest blocks are live.
        eps: The epsilon at the last cut, or 0 before the first step.
        head: For each step, the span from it to the last step at which its block was live.
        middle: For each block, the span from there to the start of the newest block.
        tail: For each block, the rest. Apart from `middle`, it gathers fewer rounding errors.
        cuts: For each step, the length at which its span was cut, or 0, as uint16. None if there
            are no series.
    """

    now: jax.Array
    live_blocks: jax.Array
    eps: jax.Array
    head: Span
    middle: Span
    tail: Span
    cuts: jax.Array | None


def empty_history(no_steps: Span) -> History:
    """A history of spans in the form of the single span `no_steps`."""

    def repeated(span: Span, times: int) -> Span:
        return jax.tree.map(lambda x: lax.broadcast(x, (times,)), span)

    shared = without_series(no_steps)
    return History(
        now=jnp.uint32(0),
        live_blocks=jnp.int32(1),
        eps=jnp.zeros((), no_steps.shrink.dtype),
        head=repeated(no_steps, NUM_BLOCKS * BLOCK_STEPS),
        middle=repeated(shared, NUM_BLOCKS),
        tail=repeated(shared, NUM_BLOCKS),
        cuts=jnp.zeros(NUM_BLOCKS * BLOCK_STEPS, jnp.uint16) if no_steps.knee else None,
    )


def without_series(span: Span) -> Span:
    """What is left of a span once the momentum that needs a series has died away."""
    return span._replace(drift={}, knee={}) if span.knee else span


def _places(history: History, lags: jax.Array | int) -> jax.Array:
    return ((history.now - lags) & (NUM_BLOCKS * BLOCK_STEPS - 1)).astype(jnp.int32)


def last_knee(history: History) -> jax.Array:
    """The knee of the newest series."""
    (knees,) = history.head.knee.values()
    return lax.dynamic_index_in_dim(knees, _places(history, 1), keepdims=False)


def spans_of(history: History, lags: jax.Array) -> tuple[Span, jax.Array | None]:
    """For a vector of lags, the span of the last `lags` steps, and how many of them are cut off.

    The span of a lag of 0 means nothing.
    """
    places = _places(history, lags)
    head = jax.tree.map(lambda x: take_rows(x, places), history.head)
    rest = history.middle.then(history.tail)
    rest, left = jax.tree.map(lambda x: take_rows(x, places >> _BLOCK_BITS), rest), None
    if history.cuts is not None:
        cuts = take_rows(history.cuts, places).astype(lags.dtype)
        rest = select(cuts > 0, rest.emptied(), rest)
        left = jnp.where((cuts > 0) & (lags > cuts), lags - cuts, 0)
    spans = head.then(rest)
    return spans._replace(shrink=jnp.where(lags > LONGEST_LAG, jnp.nan, spans.shrink)), left


def record(
    history: History,
    step: Span,
    step_after: Callable[[Span], Span],
    live_blocks: jax.Array | int,
    is_cut: jax.Array | bool = False,
) -> History:
    """Adds one step.

    Args:
        history: The history.
        step: The step's span, with the knee for spans that start at it.
        step_after: Gives the step's span as it continues each of a list of spans.
        live_blocks: How many blocks must be live. The number never falls, since momentum from
            before a change of the betas still needs its series.
        is_cut: Whether the live spans end before this step.
    """
    newest = (history.now // BLOCK_STEPS % NUM_BLOCKS).astype(jnp.int32)
    filled = (history.now % BLOCK_STEPS).astype(jnp.int32)
    wanted = jnp.minimum(live_blocks, NUM_BLOCKS).astype(jnp.int32)
    live_blocks = jnp.maximum(wanted, history.live_blocks)
    fresh = jax.tree.map(lambda x: x[None], step.emptied())
    offsets, rest = jnp.arange(BLOCK_STEPS, dtype=jnp.int32), history.middle.then(history.tail)

    def start(age: jax.Array | int) -> jax.Array:
        return (newest - age) % NUM_BLOCKS * BLOCK_STEPS

    def read(
        ring: tuple[Span, jax.Array | None], age: jax.Array | int
    ) -> tuple[Span, jax.Array | None]:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start(age), BLOCK_STEPS), ring)

    def extended(
        age: jax.Array | int, spans: Span, cuts: jax.Array | None
    ) -> tuple[Span, jax.Array | None]:
        longer = spans.then(step_after(spans))
        if cuts is None:
            return longer, None
        steps = jnp.maximum(age * BLOCK_STEPS + filled - offsets, 0).astype(cuts.dtype)
        # A block that has come back to life has some of its steps in `middle` and `tail`.
        own = jax.tree.map(lambda x: x[start(age) // BLOCK_STEPS][None], rest)
        is_whole = (cuts == 0) | (steps == 0)
        spans = select(is_whole, spans.then(own), spans)
        cuts = jnp.where(is_whole, jnp.where(is_cut, steps, 0), cuts)
        return select(cuts > 0, spans, longer), cuts

    # Each turn reads for the next: XLA would copy what one turn both read and then wrote.
    def extend(age: jax.Array | int, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        ring, block = carry
        ring = jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new.astype(x.dtype), start(age), 0),
            ring,
            extended(age, *block),
        )
        return ring, read(ring, age + 1)

    ring = history.head, history.cuts
    spans, cuts = read(ring, 0)
    carry = ring, (select(offsets >= filled, fresh, spans), cuts)
    if is_traced(live_blocks):
        carry = lax.fori_loop(0, live_blocks, extend, carry)
    else:  # Outside `jit`, a loop would be compiled anew at every call.
        for age in range(int(live_blocks)):
            carry = extend(age, carry)

    ages = (newest - jnp.arange(NUM_BLOCKS, dtype=jnp.int32)) % NUM_BLOCKS
    middle, tail, none = history.middle, history.tail, history.tail.emptied()
    middle = select(filled == 0, select(ages == 0, none, middle.then(tail)), middle)
    tail = select(filled == 0, none, tail)
    shared = jax.tree.map(lambda x: x[None], without_series(step))
    tail = select(ages >= live_blocks, tail.then(shared), tail)
    head, cuts = carry[0]
    return History(history.now + 1, live_blocks, history.eps, head, middle, tail, cuts)
