"""Deciding which leaves get a row-sparse gradient, and saying why."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax

from jaxkv.core import PyTree, is_function
from jaxkv.core.rowwise import Claim
from jaxkv.sparse import TableView, type_of

from ._indexing import indexed_inputs, looked_up_inputs
from ._plan import LookupPlan, Usage, make_plan
from ._rewriting import can_be_table, is_costly, rewritten, usage_in, without_unused_reads
from ._trace import Trace

SparseOption: TypeAlias = bool | Literal["auto"] | PyTree | Callable[[PyTree], PyTree]
"""The `sparse` argument: one choice, a pytree prefix of choices, or a function that gives one."""

# The released manual has two names for the default. They mean the same.
_DEFAULT = "auto", "rewrite"


class Decision(NamedTuple):
    """What kind of gradient one leaf gets.

    Attributes:
        name: The leaf's place among the arguments.
        shape: The leaf's shape.
        sparse: Whether its gradient is a RowSparse.
        reason: Why, with source lines.
        wanted: Whether the `sparse` argument demands a sparse or a dense gradient; None if neither.
        indexed: Whether a gradient flows to it and it is looked up, or indexed in some other way.
    """

    name: str
    shape: tuple[int, ...]
    sparse: bool
    reason: str
    wanted: bool | None
    indexed: bool


def decide(trace: Trace, sparse: SparseOption) -> tuple[Trace, list[Decision]]:
    """Returns the trace with its lookups moved where that helps, and a decision for each input."""
    wanted, usage = _wanted_by_leaf(trace, sparse), usage_in(trace)
    leaves = range(len(wanted))
    # Dense zeros would let weight decay move a frozen table.
    for leaf in looked_up_inputs(trace.program):
        usage[leaf].looked_up_without_gradient = True
    indexed = {leaf for leaf in indexed_inputs(trace.program) if usage[leaf].dense_uses}

    def helps(claim: Claim) -> bool:
        own = usage[claim.input]
        return bool(own.dense_uses) or claim.is_of_part or own.read_without_gradient

    def is_gain(leaf: int, new: Usage) -> bool:
        if new.dense_uses or new.lookups:
            return not new.dense_uses
        return not new.read_without_gradient or is_costly(trace.inputs[leaf])

    movable = [x for x in leaves if can_be_table(trace, x) and wanted[x] is not False]
    # Only those that are sparse already, so that a view gets the same kind of gradient as an array.
    views = [
        leaf
        for leaf in movable
        if isinstance(trace.inputs[leaf], TableView) and _decide_leaf(usage[leaf], True, None)[0]
    ]
    trace, moved, failed, looked_up = rewritten(trace, movable, views, helps, is_gain)
    indexed |= {leaf for leaf in looked_up if usage[leaf].dense_uses}
    now = usage_in(trace) if moved else usage

    def decision(leaf: int) -> Decision:
        own = usage[leaf]
        if leaf in moved or (now[leaf].dense_uses and not own.dense_uses):
            # A frozen layer that is still read whole is no table, though its logits are picked.
            is_table = own.looked_up_without_gradient or not now[leaf].read_without_gradient
            own = dataclasses.replace(now[leaf], looked_up_without_gradient=is_table)
        elif own.dense_uses:  # Rewriting tells which use it cannot move a lookup past.
            own = failed.get(leaf, own)
        return Decision(
            trace.names[leaf],
            type_of(trace.inputs[leaf]).shape,
            *_decide_leaf(own, can_be_table(trace, leaf), wanted[leaf]),
            wanted=wanted[leaf],
            indexed=bool(usage[leaf].lookups or leaf in moved) or leaf in indexed,
        )

    return trace, list(map(decision, leaves))


def plan_for(trace: Trace, decisions: Sequence[Decision]) -> LookupPlan:
    """The plan that taps the lookups of the sparse leaves alone."""
    program = without_unused_reads(trace.program, trace.inputs)
    tables = [decision.sparse for decision in decisions]
    return make_plan(program, tables, trace.live_outputs)[0]


def _decide_leaf(usage: Usage, is_table: bool, wanted: bool | None) -> tuple[bool, str]:
    if wanted is False:
        return False, "sparse=False"
    if not is_table and usage.lookups:
        return False, f"it is not a float array, though it is looked up by {usage.lookups[0]}"
    if not is_table:
        return False, "it is not a float array with rows"
    if usage.dense_uses:
        return False, f"it is used by {usage.dense_uses[0]}, which is not a row lookup"
    if usage.lookups:
        return True, "it is looked up by " + ", ".join(dict.fromkeys(usage.lookups))
    if usage.read_without_gradient and not usage.looked_up_without_gradient and not wanted:
        return False, "it is never looked up, and no gradient flows to it"
    return True, "no gradient flows to it, so it lists no rows"


def _wanted_by_leaf(trace: Trace, sparse: SparseOption) -> list[bool | None]:
    structure = trace.arguments.structure
    if callable(sparse) and is_function(
        sparse
    ):  # Views are no arrays, so it sees shapes and dtypes.
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(type_of, trace.inputs)]
        sparse = sparse(trace.arguments.fill(types))
    for choice in [None] if sparse is None else jax.tree.leaves(sparse):
        if not (isinstance(choice, bool) or (isinstance(choice, str) and choice in _DEFAULT)):
            raise ValueError(
                "sparse must be 'auto', True, False, a pytree prefix of them, or a "
                f"function that gives one, not {choice!r}."
            )
    try:
        by_leaf = jax.tree.broadcast(sparse, structure.unflatten([0] * structure.num_leaves))
    except ValueError as error:
        raise ValueError(
            f"sparse={sparse!r} is not a prefix of the differentiated arguments, {structure}. "
            "Give it the same keys and nesting."
        ) from error
    choices = trace.arguments.take(jax.tree.leaves(by_leaf))
    return [None if choice in _DEFAULT else choice for choice in choices]
