"""The row-sparse array."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkv import kernels
from jaxkv.core import Shape
from jaxkv.core.tracing import is_traced, jaxprs, trusted, untrusted
from jaxkv.kernels.reference import per_row

from ._derivation import UNKNOWN, Derivation, DerivationLink, LookupEntries, Readers, joined_bags
from ._final_array import ChangedUpdateError, FinalArray
from ._ids import as_ids, checked_row_count, pad_out_of_range
from ._provenance import BY_HAND, Provenance, RowSparseType
from ._sharding import unsplit

_Value = TypeVar("_Value")


@jax.tree_util.register_pytree_with_keys_class
class RowSparse:
    """An array that is zero outside the listed rows, as a pytree of static size.

    Ids may repeat, in which case their values add up, and may come in any order. An id outside
    `[0, rows)` is padding. A row is *touched* when it is listed, even with zeros.

    The ids are stored as PRNG key data, so generic code that would do arithmetic on them, such as
    `jax.tree.map(jnp.add, a, b)`, `lax.psum` or most optax transformations, raises an error about
    the dtype `key<fry>` instead of moving rows. Use the operators here and jaxkv's optimizers.

    Args:
        indices: Integer row ids, of any shape.
        values: One row for each id, of shape `indices.shape + shape[1:]`.
        shape: The shape of the array that this stands for, of rank 1 or more.

    Examples:
        >>> RowSparse([2, 0, 2], [1.0, 5.0, 3.0], shape=(4,)).todense().tolist()
        [5.0, 0.0, 4.0, 0.0]
    """

    __slots__ = ("_derivation", "_provenance", "_sealed_ids", "_shape", "_values")
    # The children of the pytree.
    _sealed_ids: jax.Array
    _values: jax.Array
    # Its static data.
    _shape: Shape
    _provenance: Provenance
    # Cheaper forms of the same value, inside the trace that made it.
    _derivation: Derivation

    __array_ufunc__ = None  # Makes `numpy_array + self` call `__radd__`.

    @trusted
    def __init__(
        self,
        indices: ArrayLike | Sequence[Any],
        values: ArrayLike | Sequence[Any],
        shape: Sequence[int],
    ) -> None:
        shape = _checked_shape(shape)
        ids = unsplit(as_ids(indices, "RowSparse indices"))
        values = unsplit(jnp.asarray(values))
        expected = ids.shape + shape[1:]
        if values.shape != expected and not (ids.size == 0 and values.shape == (0,)):
            raise ValueError(
                f"RowSparse values have shape {values.shape}, but indices of shape {ids.shape} "
                f"into an array of shape {shape} need {expected}. Give one whole row for each id."
            )
        self._sealed_ids = _seal(ids, checked_row_count(shape[0]))
        self._values = values.reshape(ids.size, *shape[1:])
        self._shape, self._provenance, self._derivation = shape, BY_HAND, UNKNOWN

    @classmethod
    @trusted
    def fromdense(cls, x: ArrayLike, size: int | None = None) -> RowSparse:
        """Lists the rows of `x` that are not all zero.

        Args:
            x: An array of rank 1 or more.
            size: The number of entries, padded as needed. By default just enough where `x` is
                concrete, and one for every row where it is traced. Too few is an error where `x`
                is concrete; traced, all values become NaN.
        """
        x = jnp.asarray(x)
        num_rows = _checked_shape(x.shape)[0]
        nonzero = jnp.any(x != 0, axis=tuple(range(1, x.ndim)))
        needed = jnp.sum(nonzero)
        if size is None:
            size = num_rows if is_traced(needed) else int(needed)
        if size < 0 or (not is_traced(needed) and size < needed):
            raise ValueError(
                f"size={size} cannot hold the non-zero rows of x. Raise it or leave it out."
            )
        (ids,) = jnp.nonzero(nonzero, size=size, fill_value=num_rows)
        values = kernels.take_rows(x, ids)
        values = jnp.where(per_row(ids < num_rows, values), values, jnp.zeros((), x.dtype))
        if is_traced(needed) and size < num_rows:
            if size == 0 or not jnp.issubdtype(x.dtype, jnp.inexact):
                raise ValueError(
                    f"A traced {x.dtype} array might not fit in size={size} entries, and no NaN "
                    "could mark the loss. Leave `size` out."
                )
            values = jnp.where(needed > size, jnp.nan, values)
        return cls(ids, values, x.shape)

    @property
    @trusted
    def indices(self) -> jax.Array:
        """The int32 id of each entry. Padding reads as `shape[0]`."""
        return self._derivation.after_readers(_unseal(self._sealed_ids, self._shape[0]))

    @property
    def values(self) -> jax.Array:
        """The row of each entry. Those of padding mean nothing."""
        return self._values

    @property
    def shape(self) -> Shape:
        """The shape of the array that this stands for."""
        return self._shape

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the values."""
        return self._values.dtype

    @trusted
    def todense(self) -> jax.Array:
        """Returns the whole array."""
        return jnp.zeros(self.shape, self.dtype) + self

    @trusted
    def coalesce(self) -> RowSparse:
        """Sums repeats: the result lists each touched row once, in order, and then padding."""
        ids, sums = entries(distinct_rows(self))
        merged = RowSparse(ids, sums.astype(self.dtype), self.shape)
        return with_provenance(merged, self._provenance)

    @trusted
    def astype(self, dtype: DTypeLike) -> RowSparse:
        """Casts the values."""
        return self._mapped(lambda values: values.astype(dtype))

    @trusted
    def retain(self, ids: ArrayLike | Sequence[int]) -> RowSparse:
        """Keeps the entries of the rows in `ids`, and turns the others into padding."""
        own, values = entries(self)
        wanted = pad_out_of_range(unsplit(as_ids(ids)), self.shape[0])
        with untrusted():
            kept = jnp.isin(own, wanted, method="binary_search")  # The default compares all pairs.
        values = jnp.where(per_row(kept, values), values, jnp.zeros((), self.dtype))
        ids = jnp.where(kept, own, self.shape[0])
        rows = from_merged(ids, values, entry_counts(self), self.shape)
        return with_provenance(rows, self._provenance)

    @trusted
    def __add__(self, other: Any) -> Any:
        """Joins the entries of two RowSparse, or adds rows to an array and keeps its float type."""
        if type(other) is int and other == 0:  # The start of Python's `sum`.
            return self
        if not isinstance(other, RowSparse | jax.Array | np.ndarray):
            return NotImplemented
        if other.shape != self.shape:
            raise ValueError(
                f"Cannot add a RowSparse of shape {self.shape} and a value of shape "
                f"{other.shape}. The shapes must be equal; use `.todense()` to broadcast."
            )
        if isinstance(other, RowSparse):
            refuse_final(self)
            refuse_final(other)
            provenance = self._provenance | other._provenance
            return with_provenance(joined_entries([self, other]), provenance)
        return self._added_to(jnp.asarray(other))

    __radd__ = __add__

    @trusted
    def __neg__(self) -> RowSparse:
        refuse_final(self)
        return self._mapped(operator.neg)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mul__(self, scalar: ArrayLike) -> RowSparse:
        return self._scaled(operator.mul, _checked_scalar(scalar))

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> RowSparse:
        return self._scaled(operator.truediv, _checked_scalar(scalar))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("A RowSparse is not converted to an array implicitly. Call `.todense()`.")

    def __repr__(self) -> str:
        sizes = getattr(self._sealed_ids, "shape", None)
        if sizes is None or not hasattr(self._values, "dtype"):  # `tree.map` put other things here.
            return f"RowSparse(shape={self.shape}, values={self._values!r})"
        count = "x".join(map(str, sizes))
        return f"RowSparse(shape={self.shape}, dtype={self.dtype}, entries={count})"

    def __reduce__(self) -> tuple[Any, ...]:
        children, static = self.tree_flatten_with_keys()
        return self.tree_unflatten, (static, [child for _, child in children])

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], Any]:
        key = jax.tree_util.GetAttrKey
        children = (key("indices"), self._sealed_ids), (key("values"), self._values)
        link = None if self._derivation is UNKNOWN else DerivationLink(self._derivation)
        return children, RowSparseType(self._shape, self._provenance, link)

    @classmethod
    def tree_unflatten(cls, static: RowSparseType, children: Iterable[Any]) -> Self:
        ids, values = children
        derivation = static.derivation.follow(ids, values) if static.derivation else UNKNOWN
        return cls._of(ids, values, static.shape, static.provenance, derivation)

    @classmethod
    def _of(
        cls,
        sealed_ids: jax.Array,
        values: jax.Array,
        shape: Shape,
        provenance: Provenance = BY_HAND,
        derivation: Derivation = UNKNOWN,
    ) -> Self:
        """Sets the fields without checking them, since a tree function may put anything there."""
        self = object.__new__(cls)
        self._sealed_ids, self._values, self._shape = sealed_ids, values, shape
        self._provenance, self._derivation = provenance, derivation
        return self

    def _with_provenance(self, provenance: Provenance) -> RowSparse:
        return self._of(self._sealed_ids, self._values, self._shape, provenance, self._derivation)

    @trusted
    def _scaled(self, operation: Callable[[Any, Any], Any], scalar: ArrayLike) -> RowSparse:
        if self._provenance.final and (is_traced(scalar) or np.asarray(scalar) != 1):
            refuse_final(self)

        def scaled(values: jax.Array) -> jax.Array:
            # The scalar is the caller's, and may have been computed from all rows.
            with untrusted(), jax.named_scope(jaxprs.SCALING):
                return operation(values, scalar)

        return self._mapped(scaled)

    def _mapped(self, linear: Callable[[jax.Array], jax.Array]) -> RowSparse:
        """These entries, after a cast or a scaling of their values."""
        old = entries(self)[1]
        rows = RowSparse._of(self._sealed_ids, linear(old), self._shape, self._provenance)
        if not is_traced(rows.values):
            return rows
        return with_derivation(rows, self._derivation.mapped(linear, old))

    def _added_to(self, array: jax.Array) -> jax.Array:
        return add_each([(array, self)])[0]


def add_each(pairs: Sequence[tuple[jax.Array, RowSparse]]) -> list[jax.Array]:
    """`table + rows` for each pair. The sums that no step has made share one call of a kernel."""

    def promoted(table: jax.Array, rows: RowSparse) -> jax.Array:
        keeps_dtype = jnp.issubdtype(table.dtype, jnp.inexact) and not jnp.iscomplexobj(rows.values)
        return table if keeps_dtype else table.astype(jnp.result_type(table, rows.values))

    pairs = [(promoted(table, rows), rows) for table, rows in pairs]
    stepped = [rows._derivation.added_to(table) for table, rows in pairs]
    rest = [pair for pair, new in zip(pairs, stepped, strict=True) if new is None]
    added = iter(kernels.add_entries([(table, kernel_entries(rows)) for table, rows in rest]))
    return [next(added) if new is None else new for new in stepped]


def provenance_of(value: object) -> Provenance:
    """The provenance of a RowSparse. Nothing is known of any other value."""
    return value._provenance if isinstance(value, RowSparse) else BY_HAND


def with_provenance(value: _Value, provenance: Provenance | None = None, **changes: Any) -> _Value:
    """A RowSparse with another provenance, or with changes to its own. Other values pass."""
    if not isinstance(value, RowSparse):
        return value
    provenance = dataclasses.replace(provenance or value._provenance, **changes)
    return value._with_provenance(provenance)  # type: ignore[return-value]


def derivation_of(value: object) -> Derivation:
    """The derivation of a RowSparse. Nothing is known of any other value."""
    return value._derivation if isinstance(value, RowSparse) else UNKNOWN


def with_derivation(rows: RowSparse, derivation: Derivation) -> RowSparse:
    """The same rows, with a record of how they were computed if they are being traced."""
    leaves = rows._sealed_ids, rows._values
    if not is_traced(leaves):
        return rows
    derivation = dataclasses.replace(derivation, leaves=leaves)
    return rows._of(*leaves, rows._shape, rows._provenance, derivation)


def with_readers(value: _Value, readers: Readers | None) -> _Value:
    """A gradient or an update that knows what has read its table. Other values pass."""
    if readers is None or not isinstance(value, RowSparse):
        return value
    return with_derivation(value, dataclasses.replace(value._derivation, readers=readers))  # type: ignore[return-value]


def listed(rows: RowSparse) -> tuple[jax.Array, kernels.Bags]:
    """The ids and the values, with one row for each bag if possible. Padding is out of range."""
    ids, bags = rows._derivation.ids, rows._derivation.bags
    return entries(rows)[0] if ids is None else ids, bags or kernels.Bags(rows.values)


def kernel_entries(rows: RowSparse) -> kernels.Entries:
    """The entries as the kernels take them."""
    known, (ids, _) = rows._derivation, listed(rows)
    bags = known.factored or known.bags
    return kernels.Entries(rows.shape[0], ids, entries(rows)[1], bags, known.is_distinct)


def parts_of(rows: RowSparse) -> tuple[LookupEntries, ...]:
    """The entries of each lookup that `rows` came from, as the devices of a mesh hold them."""
    return rows._derivation.lookups or (LookupEntries(*entries(rows), entry_counts(rows)),)


def final_error(value: object) -> str | None:
    """For an update that is right only if it is applied as it is, the error for a change."""
    return value.error if isinstance(value, FinalArray) else provenance_of(value).final


def refuse_final(value: object) -> None:
    """Refuses to change an update that is right only if it is applied as it is."""
    if error := final_error(value):
        raise ChangedUpdateError(error)


def is_row_sparse(value: object) -> bool:
    """An `is_leaf` that keeps tree functions out of a RowSparse."""
    return isinstance(value, RowSparse)


def entries(rows: RowSparse) -> tuple[jax.Array, jax.Array]:
    """Returns the ids and values, refusing a value that is not one plain list of entries."""
    ids, values = rows.indices, rows.values
    if ids.ndim != 1 or values.shape != ids.shape + rows.shape[1:]:
        raise ValueError(
            f"This RowSparse of shape {rows.shape} has ids of shape {ids.shape} and values of "
            f"shape {values.shape}: vmap, pmap or scan has probably stacked several. Use it inside "
            "that transformation, pick one with `jax.tree.map(lambda x: x[i], value)`, or sum them "
            "with `RowSparse(value.indices, value.values, value.shape)`."
        )
    return ids, values


def merge_entries(rows: RowSparse) -> tuple[kernels.Merge, jax.Array]:
    """Returns the merge of `rows`' entries, and each merged entry's sum in float32 or wider."""
    return kernels.merge_and_sum([kernel_entries(rows)])[0]


def joined_entries(parts: Sequence[RowSparse]) -> RowSparse:
    """The entries of several RowSparse values of one table, one after another."""
    values = jnp.concatenate([entries(part)[1] for part in parts])
    sealed = jnp.concatenate([part._sealed_ids for part in parts])
    rows = RowSparse._of(sealed, values, parts[0].shape)
    has_bags = any(part._derivation.bags for part in parts)
    derivation = joined_bags([listed(part) for part in parts]) if has_bags else UNKNOWN
    if any(part._derivation.lookups for part in parts):
        derivation = dataclasses.replace(derivation, lookups=sum(map(parts_of, parts), ()))
    return rows if derivation is UNKNOWN else with_derivation(rows, derivation)


def entry_counts(rows: RowSparse) -> jax.Array:
    """How many times each entry counts as listed: once, unless `from_merged` made it."""
    return jax.random.key_data(rows._sealed_ids)[..., 1].astype(jnp.int32) + 1


def from_merged(ids: jax.Array, sums: jax.Array, counts: jax.Array, shape: Shape) -> RowSparse:
    """Builds merged entries that remember their `entry_counts`, which `decay_per="entry"` needs."""
    return RowSparse._of(_seal(ids, shape[0], counts - 1), sums, tuple(shape))


def no_entries(shape: Sequence[int], dtype: DTypeLike) -> RowSparse:
    """The RowSparse that touches no row."""
    return RowSparse(np.zeros(0, np.int32), jnp.zeros((0, *shape[1:]), dtype), shape)


@jax.jit  # The number of rows is not static, so that many tables share one trace.
def _seal(ids: jax.Array, num_rows: int, repeats: ArrayLike = 0) -> jax.Array:
    ids = ids.reshape(-1)
    is_listed = (ids >= 0) & (ids < num_rows)
    # Zero stands for padding, so that `zeros_like` gives a value that touches nothing.
    word = jnp.where(is_listed, ids + 1, 0).astype(jnp.uint32)
    words = jnp.stack([word, jnp.where(is_listed, repeats, 0).astype(jnp.uint32)], axis=-1)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _unseal(sealed: jax.Array, num_rows: int) -> jax.Array:
    word = jax.random.key_data(sealed)[..., 0].astype(jnp.int32)
    return jnp.where(word > 0, word - 1, num_rows)


def _checked_shape(shape: Sequence[int]) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = ()
    if not sizes or min(sizes) < 0:
        raise ValueError(
            f"A RowSparse needs a shape of one or more sizes, rows first, but got {shape!r}. "
            "Pass the whole table's `.shape`."
        )
    return sizes


def _checked_scalar(scalar: ArrayLike) -> Any:
    is_numeric = isinstance(scalar, jax.Array | np.ndarray | np.generic | int | float | complex)
    if not is_numeric or jnp.ndim(scalar) != 0:
        raise TypeError(
            f"A RowSparse can be multiplied or divided only by a scalar, but got "
            f"{type(scalar).__name__} of shape {getattr(scalar, 'shape', None)}. "
            "Work on `.values`, or call `.todense()`."
        )
    return scalar


@trusted
def distinct_rows(rows: RowSparse) -> RowSparse:
    """The distinct rows of one table in order, with their sums in float32 or wider."""
    plan, sums = merge_entries(rows)
    order = jnp.argsort(plan.ids)
    counts = plan.sum(entry_counts(rows))
    return from_merged(plan.ids[order], sums[order], counts[order], rows.shape)
