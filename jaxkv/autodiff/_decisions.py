"""Deciding which leaves get a row-sparse gradient, and saying why."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.common import LARGE_TABLE, warn
from jaxkv.sparse import TableView, as_array, type_of
from jaxkv.tracing import if_computed

from ._indexing import indexed_inputs, looked_up_inputs
from ._plan import Plan, Usage, make_plan
from ._trace import Trace


class Decision(NamedTuple):
    """What kind of gradient one leaf gets.

    Attributes:
        name: The leaf's place among the arguments.
        shape: The leaf's shape.
        sparse: Whether its gradient is a RowSparse.
        reason: Why, with source lines.
        wanted: The leaf's entry in the `sparse` argument.
        indexed: Whether a gradient flows to it and it is looked up, or indexed in some other way.
    """

    name: str
    shape: tuple[int, ...]
    sparse: bool
    reason: str
    wanted: bool | str
    indexed: bool


def decide(trace: Trace, sparse: Any) -> list[Decision]:
    """Returns a decision for each input of `trace`."""
    wanted = _wanted_by_leaf(trace, sparse)
    types = [type_of(leaf) for leaf in trace.inputs]
    is_table = [aval.ndim > 0 and jnp.issubdtype(aval.dtype, jnp.floating) for aval in types]
    _, usage = make_plan(trace.program, is_table, _live_outputs(trace))
    # Dense zeros would let weight decay move a frozen table.
    for leaf in looked_up_inputs(trace.program):
        usage[leaf].looked_up_without_gradient = True
    indexed = {leaf for leaf in indexed_inputs(trace.program) if usage[leaf].dense_uses}
    return [
        Decision(
            trace.names[leaf],
            types[leaf].shape,
            *_decide_leaf(usage[leaf], is_table[leaf], wanted[leaf]),
            wanted=wanted[leaf],
            indexed=bool(usage[leaf].lookups) or leaf in indexed,
        )
        for leaf in range(len(types))
    ]


def plan_for(trace: Trace, decisions: Sequence[Decision]) -> Plan:
    """The plan that taps the lookups of the sparse leaves alone."""
    tables = [decision.sparse for decision in decisions]
    return make_plan(trace.program, tables, _live_outputs(trace))[0]


def report_fallbacks(decisions: Sequence[Decision]) -> None:
    """Raises for leaves that had to be sparse, and warns once about large tables that are not."""
    dense = [decision for decision in decisions if not decision.sparse]
    if refused := [decision for decision in dense if decision.wanted is True]:
        raise ValueError(
            f"sparse=True cannot be met. {_reasons(refused)} Read only whole rows of a table, "
            "as in `table[ids]`, or pass 'auto' or False for this leaf."
        )
    if slow := [x for x in dense if _is_costly(x) and x.indexed]:
        warnings.warn(
            f"Each step will cost the whole table. {_reasons(slow)} Look up whole rows first and "
            "apply that operation to them, or pass sparse=False for this leaf to accept the cost.",
            stacklevel=3,
        )


def read_whole(decision: Decision, leaf: Any) -> Any:
    """A leaf with a dense gradient. Warns if it is sharded, unless `report_fallbacks` has."""
    array, is_remote = as_array(leaf), isinstance(leaf, TableView) and leaf.is_remote
    if not is_remote or not _is_costly(decision) or decision.indexed:
        return array
    message = (
        f"Each step will put a sharded table together. {_reasons([decision])} Leave this leaf out "
        "of `shard`, or pass sparse=False for it to accept the cost."
    )
    return if_computed(array, lambda: warn(message))


def _is_costly(dense: Decision) -> bool:
    return bool(dense.wanted) and math.prod(dense.shape) >= LARGE_TABLE


def _reasons(decisions: Sequence[Decision]) -> str:
    return " ".join(f"{v.name} gets a dense gradient: {v.reason}." for v in decisions)


def _decide_leaf(usage: Usage, is_table: bool, wanted: bool | str) -> tuple[bool, str]:
    if not wanted:
        return False, "sparse=False"
    if not is_table:
        return False, "it is not a float array with rows"
    if usage.dense_uses:
        return False, f"it is used by {usage.dense_uses[0]}, which is not a row lookup"
    if usage.lookups:
        return True, "it is looked up by " + ", ".join(dict.fromkeys(usage.lookups))
    if usage.read_without_gradient and not usage.looked_up_without_gradient and wanted == "auto":
        return False, "it is never looked up, and no gradient flows to it"
    return True, "no gradient flows to it, so it lists no rows"


def _wanted_by_leaf(trace: Trace, sparse: Any) -> list[bool | str]:
    for choice in [None] if sparse is None else jax.tree.leaves(sparse):
        if not isinstance(choice, bool | str) or choice not in (True, False, "auto"):
            raise ValueError(
                f"sparse must be 'auto', True, False or a pytree prefix of them, not {choice!r}."
            )
    structure = trace.arguments.structure
    try:
        by_leaf = jax.tree.broadcast(sparse, structure.unflatten([0] * structure.num_leaves))
    except ValueError as error:
        raise ValueError(
            f"sparse={sparse!r} is not a prefix of the differentiated arguments, {structure}. "
            "Give it the same keys and nesting."
        ) from error
    return trace.arguments.take(jax.tree.leaves(by_leaf))


def _live_outputs(trace: Trace) -> list[bool]:
    return [i < trace.num_loss_outputs for i in range(len(trace.program.out_avals))]
