"""The operation that merges the entries that list the same row."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree, Shape, sum_dtype
from jaxkv.kernels import reference
from jaxkv.kernels.core import Backend, Bags, Declined, Merged, Visit, is_listed_by_id, is_stored

from ._eligibility import may_apply
from ._primitive import Operation

_SUMMING = "summing repeats"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Entries:
    """A list of a table's rows, which may name a row many times.

    Attributes:
        num_rows: The rows of the table.
        ids: An int32 for each entry. One that is out of range is padding.
        values: A row for each entry, or None if only the ids matter.
        bags: The same values in the form that a kernel reads most cheaply.
        is_distinct: Whether it names no row twice, or is only read, so that it needs no merging.
        is_counted: Whether a step is also told how many entries each row has.
    """

    num_rows: int = dataclasses.field(metadata={"static": True})
    ids: jax.Array
    values: Any = None
    bags: Bags | None = None
    is_distinct: bool = dataclasses.field(default=False, metadata={"static": True})
    is_counted: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shortest(self) -> Bags:
        """The values in their most compact form."""
        return self.bags or Bags(self.values)

    @classmethod
    def of_zeros(cls, ids: jax.Array, shape: Shape) -> "Entries":
        """Entries that only pick rows of a table of `shape`, each by itself."""
        values, one = (jnp.zeros((count, *shape[1:]), jnp.float32) for count in (len(ids), 1))
        return cls(shape[0], ids, values, Bags(one), is_distinct=True)


class Merge(NamedTuple):
    """How a list of entries folds into one that names each row at most once.

    Attributes:
        ids: The row of each merged entry, or for padding the number of rows. In no set order.
        segments: The merged entry that each original one goes to; out of range for padding.
    """

    ids: jax.Array
    segments: jax.Array

    def sum(self, values: jax.Array) -> jax.Array:
        """Sums the entries' values by row, in float32 or wider. Padding gets zeros."""
        entries = Entries(len(self.ids), self.segments, values)
        # A kernel's list is no longer than the entries.
        if len(values) < len(self.ids) or not _may_sum(entries):
            return reference.summed(self.segments, values, len(self.ids))
        return _merge([entries])[0][1]


@functools.partial(jax.jit, static_argnames="num_rows")
def merge(ids: jax.Array, num_rows: int) -> Merge:
    """Plans the merge of a vector of int32 ids."""
    return _merge([Entries(num_rows, ids)])[0][0] if len(ids) else Merge(ids, ids)


def merge_and_sum(lists: Sequence[Entries]) -> list[tuple[Merge, jax.Array]]:
    """The merge of each list, and each merged entry's sum in float32 or wider."""

    def in_two_steps(entries: Entries) -> tuple[Merge, jax.Array]:
        plan = merge(entries.ids, entries.num_rows)
        return plan, reference.summed(plan.segments, entries.values, len(plan.ids))

    pairs = [(entries, _may_sum(entries)) for entries in lists]
    together = iter(_merge([entries for entries, may_sum in pairs if may_sum]))
    return [next(together) if may_sum else in_two_steps(entries) for entries, may_sum in pairs]


def _may_sum(entries: Entries) -> bool:
    return is_stored(entries.values.dtype) and may_apply(_SUMMING)


def _types(entries: Entries) -> tuple[Merge, jax.ShapeDtypeStruct | None]:
    count, values = len(entries.ids), entries.values
    size = min(count, entries.num_rows)
    plan = Merge._make(jax.ShapeDtypeStruct((n,), jnp.int32) for n in (size, count))
    if values is None:
        return plan, None
    return plan, jax.ShapeDtypeStruct((size, *values.shape[1:]), sum_dtype(values.dtype))


def _reference(entries: Entries) -> tuple[Merge, jax.Array | None]:
    plan = Merge(*reference.merged_ids(entries.ids, entries.num_rows))
    if entries.values is None:
        return plan, None
    return plan, reference.summed(plan.segments, entries.values, len(plan.ids))


def _natively(backend: Backend, lists: Sequence[Entries], wanted: Sequence[PyTree]) -> list[Any]:
    """Gets the merged ids and the sums from a visit.

    The backend's `merge` runs only if the segments are wanted, or if there are no sums to make.
    """
    visits, plans = {}, {}
    for index, (own, (plan, has_sums)) in enumerate(zip(lists, wanted, strict=True)):
        if has_sums:
            uses = [Merged(0)] * plan.ids + [Merged(1)]
            visits[index] = Visit(own.num_rows, own.ids, own.shortest, [], uses)
        if not has_sums or (plan.segments and not is_listed_by_id(own.ids, own.num_rows)):
            plans[index] = own.ids, own.num_rows
    visited = dict(zip(visits, backend.visit([*visits.values()]), strict=True))
    planned = dict(zip(plans, backend.merge([*plans.values()]), strict=True))

    def result(own: Entries, sums: Any, plan: Any) -> Any:
        if refusals := [x for x in (sums, plan) if isinstance(x, Declined)]:
            return refusals[0]
        segments = own.ids if is_listed_by_id(own.ids, own.num_rows) else plan[1]
        return Merge(sums[0] if len(sums) == 2 else plan[0], segments), sums[-1]

    return [
        result(own, visited.get(index, [None]), planned.get(index, [None, None]))
        for index, own in enumerate(lists)
    ]


_merge: Operation[Entries, tuple[Merge, Any]] = Operation(
    name=lambda entries: "finding repeated ids" if entries.values is None else _SUMMING,
    types=_types,
    reference=lambda lists: list(map(_reference, lists)),
    native=_natively,
)
