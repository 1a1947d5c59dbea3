"""The gradient of a *stack*: tables of one size in one array of shape `(fields, rows, ...)`.

A stack is one table of `fields * rows` rows under another shape. Its gradient holds the gradient of
that table, which code that works on rows gets from `as_flat`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp

from jaxkv.core import Shape
from jaxkv.core.tracing import trusted

from ._provenance import Provenance
from ._row_sparse import (
    RowSparse,
    distinct_rows,
    entries,
    entry_counts,
    from_merged,
    joined_entries,
    with_provenance,
)


def _of_table(name: str) -> Any:
    return property(lambda self: getattr(self.flat, name))


@jax.tree_util.register_pytree_with_keys_class
class StackedRows(RowSparse):
    """A RowSparse whose rows are along the first two axes. Row `r` of field `f` is `f * rows + r`.

    Attributes:
        flat: The same rows, as those of one table.
    """

    __slots__ = ("flat",)

    indices, dtype = _of_table("indices"), _of_table("dtype")
    _sealed_ids, _values = _of_table("_sealed_ids"), _of_table("_values")
    _provenance, _derivation = _of_table("_provenance"), _of_table("_derivation")

    def __init__(self, flat: RowSparse, shape: Sequence[int]) -> None:
        self.flat, self._shape = flat, tuple(shape)

    def __repr__(self) -> str:
        flat = repr(self.flat).replace(str(self.flat.shape), str(self.shape), 1)
        return f"{flat[:-1]}, ids=field * {self.shape[1]} + row)"

    def coalesce(self) -> RowSparse:
        return StackedRows(self.flat.coalesce(), self.shape)

    def retain(self, ids: Any) -> RowSparse:
        return StackedRows(self.flat.retain(ids), self.shape)

    @trusted
    def __add__(self, other: Any) -> Any:
        if not isinstance(other, RowSparse) or other.shape != self.shape:
            return super().__add__(other)
        return StackedRows(self.flat + single_rows(other), self.shape)

    __radd__ = __add__

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], Any]:
        children, static = self.flat.tree_flatten_with_keys()
        return children, (self.shape, type(self.flat), static)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        shape, kind, own = static
        return cls(kind.tree_unflatten(own, children), shape)

    @classmethod
    def _of(cls, sealed_ids: jax.Array, values: jax.Array, shape: Shape, *rest: Any) -> Self:
        return cls(RowSparse._of(sealed_ids, values, flat_shape(shape), *rest), shape)

    def _with_provenance(self, provenance: Provenance) -> RowSparse:
        return StackedRows(self.flat._with_provenance(provenance), self.shape)

    def _mapped(self, linear: Callable[[jax.Array], jax.Array]) -> RowSparse:
        return StackedRows(self.flat._mapped(linear), self.shape)

    def _added_to(self, array: jax.Array) -> jax.Array:
        if type(self.flat) is RowSparse:  # The kernels take a stack as it is.
            return self.flat._added_to(array)
        return self.flat._added_to(flat_table(array)).reshape(self.shape)


def is_stacked(value: object) -> bool:
    return isinstance(value, StackedRows)


def flat_shape(shape: Sequence[int]) -> Shape:
    """The shape of a stack as one table."""
    return (shape[0] * shape[1], *shape[2:])


def flat_table(stack: Any) -> Any:
    """A stack as one table, which costs nothing inside `jit`."""
    return stack.reshape(flat_shape(stack.shape))


def as_flat(value: Any) -> Any:
    """A stack's gradient as that of one table. Anything else comes back as it is."""
    return value.flat if isinstance(value, StackedRows) else value


def as_stacked(rows: RowSparse, shape: Sequence[int]) -> RowSparse:
    """The inverse of `as_flat`."""
    return StackedRows(rows, shape)


def in_shape(value: Any, shape: Sequence[int]) -> Any:
    """`as_stacked` for a RowSparse of another shape. Anything else comes back as it is."""
    is_flat = isinstance(value, RowSparse) and value.shape != tuple(shape)
    return StackedRows(value, shape) if is_flat else value


def single_rows(rows: RowSparse) -> RowSparse:
    """`as_flat` for any RowSparse of a stack. An entry for a whole field lists all of its rows."""
    if isinstance(rows, StackedRows):
        return rows.flat
    fields, values = entries(rows)
    ids, counts = rows_of_fields(fields, rows.shape), jnp.repeat(entry_counts(rows), rows.shape[1])
    listed = from_merged(ids, flat_table(values), counts, flat_shape(rows.shape))
    return with_provenance(listed, rows._provenance)


def rows_of_fields(fields: jax.Array, shape: Shape) -> jax.Array:
    """The ids of all rows of some fields of a stack, as a vector."""
    rows = jnp.arange(shape[1], dtype=jnp.int32)
    return (jnp.reshape(fields, (-1, 1)) * shape[1] + rows[None]).reshape(-1)


def concatenate(parts: Sequence[RowSparse]) -> RowSparse:
    """The sum of values of one shape, with every entry kept."""
    if not any(map(is_stacked, parts)):
        return joined_entries(parts)
    return StackedRows(joined_entries(list(map(single_rows, parts))), parts[0].shape)


def coalesced(rows: RowSparse) -> RowSparse:
    """The distinct rows in order, with their sums in float32 or wider."""
    return in_shape(distinct_rows(as_flat(rows)), rows.shape)


class UndeclaredStackError(ValueError):
    """A stack's sparse gradient has reached an optimizer that keeps a number for each field."""


def refuse_undeclared(stack: RowSparse, keeper: str) -> NoReturn:
    """Refuses a stack's gradient, for which `keeper` has made one number a field and not a row."""
    raise UndeclaredStackError(
        f"This gradient lists single rows of stacked tables of shape {stack.shape}, but {keeper} "
        "keeps a number for each row, and its `init` could not know that the array is a stack. "
        "Declare it, as in `jaxkv.stacked(optimizer, {'tables': True, 'head': False})`, or use "
        "`jaxkv.Trainer`, which finds stacks by itself."
    )
