"""Telling the user of a large table that is looked up, and has a gradient as large as itself."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from jax.typing import ArrayLike

from jaxkv.core import LARGE_TABLE, is_table_like, warn
from jaxkv.core.tracing import if_computed
from jaxkv.sparse import TableView, as_array

from ._decisions import Decision
from ._indexing import indexed_twice, looked_up_after_work
from ._plan import Usage
from ._rewriting import can_be_table, usage_in
from ._trace import Trace

_BY_HAND = "Look up whole rows first and apply that operation to them"
_REAL = "Look up the real and imaginary parts in two float tables"
_FEWER = "Look up only the rows that the batch needs"


class Wording(Protocol):
    """The words of a front end whose users name leaves, and choose `sparse`, in another way."""

    def reworded(self, leaf: int, decision: Decision) -> Decision: ...

    def accepting(self, leaves: Sequence[int]) -> str:
        """What to pass to accept the cost of these leaves."""


def report_costs(trace: Trace, decisions: Sequence[Decision], wording: Wording | None) -> set[int]:
    """Raises for dense leaves that had to be sparse, and warns once of costly gradients.

    Returns the leaves that it has warned of.
    """
    decisions = [wording.reworded(*x) for x in enumerate(decisions)] if wording else decisions
    if refused := [x for x in decisions if not x.sparse and x.wanted]:
        raise ValueError(
            f"sparse=True cannot be met. {' '.join(map(_is_dense, refused))} Read only whole rows "
            "of a table, as in `table[ids]`, or pass 'auto' or False for this leaf."
        )
    large = {leaf: x for leaf, x in enumerate(decisions) if _is_large(x)}
    if not large:
        return set()
    usage, faults = usage_in(trace), {}
    worked_on = looked_up_after_work(trace.program, large)
    twice = indexed_twice(trace.program) if any(usage[leaf].reads for leaf in large) else {}
    for leaf, decision in large.items():
        if leaf in worked_on and _lists_all_rows(usage[leaf]):
            twice[leaf] = worked_on[leaf]
        if decision.sparse and (cause := _why_as_large(decision, usage[leaf], twice.get(leaf))):
            faults[leaf] = f"{decision.name} gets a gradient as large as itself: {cause}."
    for leaf, decision in large.items():
        is_looked_up = decision.indexed or leaf in worked_on
        if not decision.sparse and is_looked_up and _has_gradient(usage[leaf]):
            faults[leaf] = _is_dense(decision)

    def remedy(leaf: int) -> str:
        if not can_be_table(trace, leaf):
            return _REAL
        return _FEWER if large[leaf].sparse else _BY_HAND

    if faults:
        advice = ". ".join(dict.fromkeys(map(remedy, faults)))
        choice = wording.accepting([*faults]) if wording else "sparse=False for this leaf"
        warn(
            f"Each step will cost the whole table. {' '.join(faults.values())} {advice}, or pass "
            f"{choice} to accept the cost."
        )
    return set(faults)


def read_whole(decision: Decision, leaf: Any, is_reported: bool) -> ArrayLike:
    """The array of a leaf with a dense gradient. Warns if it is sharded and not yet reported."""
    array, is_remote = as_array(leaf), isinstance(leaf, TableView) and leaf.is_remote
    if not is_remote or not _is_large(decision) or is_reported:
        return array
    message = (
        f"Each step will put a sharded table together. {_is_dense(decision)} Leave this leaf out "
        "of `shard`, or pass sparse=False for it to accept the cost."
    )
    return if_computed(array, lambda: warn(message))


def _is_large(decision: Decision) -> bool:
    return decision.wanted is not False and math.prod(decision.shape) >= LARGE_TABLE


def _has_gradient(usage: Usage) -> bool:
    return bool(usage.lookups or usage.dense_uses)


def _lists_all_rows(usage: Usage) -> bool:
    return sum(math.prod(read.ids_shape) / read.table_shape[0] for read in usage.reads) > 0.99


def _is_dense(decision: Decision) -> str:
    return f"{decision.name} gets a dense gradient: {decision.reason}."


def _why_as_large(decision: Decision, usage: Usage, second_lookup: str | None) -> str | None:
    """Why a sparse gradient is as large as its table, if the model is the cause.

    A batch may well have more ids than a table has rows. That cost is the batch's, and no fault.
    """
    if second_lookup and usage.reads:
        return f"it lists all that {usage.lookups[0]} reads, of which {second_lookup} uses little"
    runs = [x.ids_shape[-1] for x in usage.reads if "start_indices" in x.params]
    if runs and sum(runs) >= decision.shape[0] and is_table_like(decision.shape):
        return f"{usage.lookups[0]} and other slices read as many rows as it has"
    for read, description in zip(usage.reads, usage.lookups, strict=True):
        if read.ids_shape == read.table_shape[:1] and is_table_like(read.table_shape):
            return f"{description} reads as many rows as it has"
    return None
