"""Choosing the leaves whose lookups are moved ahead of row-wise work."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxkv.core import LARGE_TABLE, is_trainable
from jaxkv.core.rowwise import Claim, Rewriter
from jaxkv.kernels import xla_only
from jaxkv.sparse import MAX_ROWS, TableView, type_of

from ._plan import Usage, make_plan
from ._trace import Trace

Usages = dict[int, Usage]


def usage_in(trace: Trace) -> Usages:
    """How a trace uses each input that may be a table."""
    # A complex table gets a dense gradient, but its lookups are worth a warning.
    is_table = [x.ndim > 0 and is_trainable(x) for x in map(type_of, trace.inputs)]
    return make_plan(trace.program, is_table, trace.live_outputs)[1]


def can_be_table(trace: Trace, leaf: int) -> bool:
    like = type_of(trace.inputs[leaf])
    return like.ndim > 0 and bool(jnp.issubdtype(like.dtype, jnp.floating))


class Rewriting(NamedTuple):
    """What came of moving lookups ahead of row-wise work.

    Attributes:
        trace: The trace with the lookups moved.
        moved: How that trace uses each leaf whose lookups were moved.
        failed: For each leaf that would have gained nothing, how it would have been used.
        looked_up: The leaves that a lookup of rows leads back to, whether or not it was moved.
    """

    trace: Trace
    moved: Usages
    failed: Usages
    looked_up: set[int]


def rewritten(
    trace: Trace,
    leaves: Collection[int],
    is_wanted: Callable[[Claim], bool],
    is_gain: Callable[[int, Usage], bool],
) -> Rewriting:
    """Moves the wanted lookups of those `leaves` whose usage is then a gain."""
    if not leaves:
        return Rewriting(trace, {}, {}, set())
    rewriter = Rewriter(trace.program, leaves)
    claims = {claim for claim in rewriter.claims if is_wanted(claim) and _fits(trace, claim)}
    looked_up = {claim.input for claim in claims if claim.is_by_rows}
    failed: Usages = {}
    while claims:
        with xla_only():
            program = rewriter.rewritten(claims, for_gradient=any(trace.live_outputs))
        usage = usage_in(new := dataclasses.replace(trace, program=program))
        moved = {claim.input: usage[claim.input] for claim in claims}
        if not (in_vain := {leaf: own for leaf, own in moved.items() if not is_gain(leaf, own)}):
            return Rewriting(new, moved, failed, looked_up)
        failed |= in_vain
        claims = {claim for claim in claims if claim.input not in in_vain}
    return Rewriting(trace, {}, failed, looked_up)


def for_reading(trace: Trace) -> Trace:
    """A trace with no gradient, in which large tables are looked up before they are worked on."""
    leaves = [x for x in range(len(trace.inputs)) if can_be_table(trace, x)]
    large = [x for x in leaves if is_costly(trace.inputs[x])]
    return rewritten(trace, large, lambda claim: True, lambda leaf, usage: True).trace


def is_costly(table: Any) -> bool:
    """Whether work on all of an array or a view is worth avoiding even without a gradient."""
    return isinstance(table, TableView) or math.prod(type_of(table).shape) >= LARGE_TABLE


def _fits(trace: Trace, claim: Claim) -> bool:
    """Whether the ids of a stack's rows fit in int32."""
    return not claim.is_stack or math.prod(type_of(trace.inputs[claim.input]).shape[:2]) <= MAX_ROWS
