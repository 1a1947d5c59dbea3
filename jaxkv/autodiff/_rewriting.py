"""Choosing the leaves whose lookups are moved ahead of row-wise work."""

import dataclasses
import math
from collections.abc import Callable, Collection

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


def rewritten(
    trace: Trace, leaves: Collection[int], is_wanted: Callable[[Claim], bool]
) -> tuple[Trace, Usages, Usages]:
    """Moves the lookups of those `leaves` whose gradient is then sparse.

    Returns:
        The new trace, how it uses the leaves whose lookups were moved, and how the others would
        have been used.
    """
    moved: Usages = {}
    failed: Usages = {}
    if not leaves:
        return trace, moved, failed
    rewriter = Rewriter(trace.program, leaves)
    claims = {claim for claim in rewriter.claims if is_wanted(claim) and _fits(trace, claim)}
    while claims:
        with xla_only():
            program = rewriter.rewritten(claims, for_gradient=any(trace.live_outputs))
        usage = usage_in(new := dataclasses.replace(trace, program=program))
        moved = {claim.input: usage[claim.input] for claim in claims}
        if not (dense := {leaf: own for leaf, own in moved.items() if own.dense_uses}):
            return new, moved, failed
        failed |= dense
        claims = {claim for claim in claims if claim.input not in dense}
    return trace, {}, failed


def for_reading(trace: Trace) -> Trace:
    """A trace with no gradient, in which large tables are looked up before they are worked on."""

    def is_large(leaf: int) -> bool:
        table = trace.inputs[leaf]
        return isinstance(table, TableView) or math.prod(type_of(table).shape) >= LARGE_TABLE

    leaves = [x for x in range(len(trace.inputs)) if can_be_table(trace, x) and is_large(x)]
    return rewritten(trace, leaves, lambda claim: True)[0]


def _fits(trace: Trace, claim: Claim) -> bool:
    """Whether the ids of a stack's rows fit in int32."""
    return not claim.is_stack or math.prod(type_of(trace.inputs[claim.input]).shape[:2]) <= MAX_ROWS
