"""Gradients of tables that are stacked in one array, `(fields, rows, ...)`, by single rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core import LARGE_TABLE, sum_dtype, warn
from jaxkv.core.tracing import if_computed

from ._row_sparse import RowSparse, distinct_rows, from_merged, joined_entries, with_provenance

_MIXED = "a gradient of single rows is added to one of whole fields"


@jax.tree_util.register_pytree_with_keys_class
class StackedRows(RowSparse):
    """A RowSparse whose rows are along the first two axes. Row `r` of field `f` is `f * rows + r`.

    Code that works on rows takes `as_flat` of it, or `by_field` if it has a number for each field.
    """

    __slots__ = ()

    @property
    def indices(self) -> jax.Array:
        return as_flat(self).indices  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, ids=field * {self.shape[1]} + row)"

    def coalesce(self) -> RowSparse:
        return as_stacked(as_flat(self).coalesce(), self.shape)

    def retain(self, ids: Any) -> RowSparse:
        return as_stacked(as_flat(self).retain(ids), self.shape)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, RowSparse) or other.shape != self.shape:
            return super().__add__(other)
        if not is_stacked(other):
            return by_field(self, _MIXED) + other
        return as_stacked(as_flat(self) + as_flat(other), self.shape)

    __radd__ = __add__

    def _mapped(self, linear: Callable[[jax.Array], jax.Array]) -> RowSparse:
        return as_stacked(as_flat(self)._mapped(linear), self.shape)

    def _added_to(self, array: jax.Array) -> jax.Array:
        return as_flat(self)._added_to(array)  # type: ignore[no-any-return]


def is_stacked(value: Any) -> bool:
    return isinstance(value, StackedRows)


def flat_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of stacked tables as one table."""
    return (shape[0] * shape[1], *shape[2:])


def flat_table(stack: Any) -> Any:
    """Stacked tables as one table, which costs nothing inside `jit`."""
    return stack.reshape(flat_shape(stack.shape))


def as_flat(value: Any) -> Any:
    """A `StackedRows` as the rows of one table. Anything else comes back as it is."""
    return _retyped(value, RowSparse, flat_shape(value.shape)) if is_stacked(value) else value


def as_stacked(rows: RowSparse, shape: Sequence[int]) -> RowSparse:
    """The inverse of `as_flat`."""
    return _retyped(rows, StackedRows, shape)


def in_shape(value: Any, shape: Sequence[int]) -> Any:
    """`as_stacked` for a RowSparse of another shape. Anything else comes back as it is."""
    is_flat = isinstance(value, RowSparse) and value.shape != tuple(shape)
    return as_stacked(value, shape) if is_flat else value


def concatenate(parts: Sequence[RowSparse]) -> RowSparse:
    """The sum of values of one shape, with every entry kept."""
    if not all(map(is_stacked, parts)):
        return joined_entries([by_field(part, _MIXED) for part in parts])
    return as_stacked(joined_entries(list(map(as_flat, parts))), parts[0].shape)


def coalesced(rows: RowSparse) -> RowSparse:
    """The distinct rows in order, with their sums in float32 or wider."""
    return in_shape(distinct_rows(as_flat(rows)), rows.shape)  # type: ignore[no-any-return]


def by_field(value: Any, reason: str) -> Any:
    """A `StackedRows` with an entry for each whole field, with a warning if that costs much."""
    if not is_stacked(value):
        return value
    (fields, rows, *_), sums = value.shape, value.astype(sum_dtype(value.dtype)).todense()
    if math.prod(value.shape) >= LARGE_TABLE:
        message = (
            f"Each step will cost the whole of the stacked tables of shape {value.shape}, since "
            f"{reason}. All rows of a field that is read then count as touched. Store them as one "
            f"table of shape {flat_shape(value.shape)} or as one for each field, or pass "
            "sparse=False for this leaf to accept the cost."
        )
        sums = if_computed(sums, lambda: warn(message))
    is_touched = jnp.zeros(fields, bool).at[value.indices // rows].set(True, mode="drop")
    ids = jnp.where(is_touched, jnp.arange(fields, dtype=jnp.int32), fields)
    merged = from_merged(ids, sums, jnp.ones_like(ids), value.shape)
    return with_provenance(merged, value._provenance, has_fields=True)


def _retyped(rows: RowSparse, kind: type[RowSparse], shape: Sequence[int]) -> RowSparse:
    return kind._of(
        rows._sealed_ids, rows._values, tuple(shape), rows._provenance, rows._derivation
    )
