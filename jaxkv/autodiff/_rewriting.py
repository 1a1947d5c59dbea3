"""Choosing the leaves whose lookups are moved ahead of row-wise work."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxkv.core import LARGE_TABLE, Shape, is_float, is_trainable
from jaxkv.core.rowwise import Claim, Rewriter
from jaxkv.core.tracing import Program, jaxprs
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
    views: Collection[int],
    is_wanted: Callable[[Claim], bool],
    is_gain: Callable[[int, Usage], bool],
) -> Rewriting:
    """Moves the wanted lookups of those `leaves` whose usage is then a gain.

    `views` are the leaves that are views, and that get a sparse gradient in any case.
    """
    if not leaves:
        return Rewriting(trace, {}, {}, set())
    rewriter = Rewriter(trace.program, leaves, views)
    shapes = [type_of(x).shape for x in trace.inputs]
    claims = {x for x in rewriter.claims if is_wanted(x) and _fits(shapes[x.input], x)}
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


def for_reading(program: Program, inputs: Sequence[Any]) -> Program:
    """A program with no gradient, in which large tables are looked up before they are worked on.

    `inputs` has the array or the view that each input will be, or None if it is no table.
    """
    tables = {i: type_of(x) for i, x in enumerate(inputs) if x is not None and is_costly(x)}
    views = {i for i in tables if isinstance(inputs[i], TableView)}
    tables = {i: x for i, x in tables.items() if i in views or is_float(x)}
    if not tables:
        return program
    rewriter = Rewriter(program, tables, views)
    claims = {claim for claim in rewriter.claims if _fits(tables[claim.input].shape, claim)}
    if not claims:
        return without_unused_reads(program, inputs)
    with xla_only():
        return rewriter.rewritten(claims, for_gradient=False)


def without_unused_reads(program: Program, inputs: Sequence[Any]) -> Program:
    """Drops dead code if there are views, since reading one may cost more than XLA can undo."""
    has_views = any(isinstance(x, TableView) for x in inputs)
    return jaxprs.without_dead_code(program) if has_views else program


def is_costly(table: Any) -> bool:
    """Whether work on all of an array or a view is worth avoiding even without a gradient."""
    return isinstance(table, TableView) or math.prod(type_of(table).shape) >= LARGE_TABLE


def _fits(shape: Shape, claim: Claim) -> bool:
    """Whether the ids of a stack's rows fit in int32."""
    return not claim.is_stack or math.prod(shape[:2]) <= MAX_ROWS
