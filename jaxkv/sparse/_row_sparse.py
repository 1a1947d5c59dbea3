"""The row-sparse array."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkv import kernels
from jaxkv.core.tracing import is_traced, jaxprs
from jaxkv.kernels.reference import per_row

from ._final_array import FinalArray
from ._ids import as_ids, checked_row_count, pad_out_of_range
from ._sharding import unsplit
from ._shortcuts import Part, Readers, Shortcuts, joined


class Notes(NamedTuple):
    """What is known of where a RowSparse came from, so that a wrong use of it can be caught.

    `final` and `at_array` are part of its type, and so pass into and out of `jit`. In both, None
    stands for not known.

    Attributes:
        final: For an update that is right only if it is applied as it is, the error for a change.
            For any other update of an optimizer, the empty string.
        omits_rows: Tells whether an earlier link would have moved the rows that are not listed.
        promises_dense: Whether an earlier link promised the result of a dense run.
        at_array: Whether it is a gradient that was taken at a plain array, and not at a view.
        has_fields: Whether each entry is a whole field of stacked tables, and not one row.
    """

    final: str | None = None
    omits_rows: Callable[[], bool] | None = None
    promises_dense: bool = False
    at_array: bool | None = None
    has_fields: bool = False


class _NotedShape(tuple[int, ...]):
    """The static part of a RowSparse of which more than the shape is known.

    Two are equal unless their notes contradict each other. So `jit` traces anew for another kind of
    value, while one branch of a `cond` may give an update and the other zeros.
    """

    final: str | None = None
    at_array: bool | None = None
    readers: Callable[[], Readers | None] | None = None  # Weak, or caches would keep tracers.

    def __eq__(self, other: object) -> bool:
        pairs = ((getattr(self, x), getattr(other, x, None)) for x in ("final", "at_array"))
        return super().__eq__(other) is True and all(a == b or None in (a, b) for a, b in pairs)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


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

    __slots__ = ("_notes", "_sealed_ids", "_shape", "_shortcuts", "_values")
    _shortcuts: Shortcuts  # Unset if there are none.
    __array_ufunc__ = None  # Makes `numpy_array + self` call `__radd__`.

    def __init__(self, indices: Any, values: Any, shape: Sequence[int]) -> None:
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
        self._shape, self._notes = shape, Notes()

    @classmethod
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
    def indices(self) -> jax.Array:
        """The int32 id of each entry. Padding reads as `shape[0]`."""
        ids, own = _unseal(self._sealed_ids, self._shape[0]), shortcuts_of(self)
        return own.readers.before(ids) if own.waits and own.readers else ids

    @property
    def values(self) -> jax.Array:
        """The row of each entry. Those of padding mean nothing."""
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that this stands for."""
        return self._shape

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the values."""
        return self._values.dtype

    def todense(self) -> jax.Array:
        """Returns the whole array."""
        return jnp.zeros(self.shape, self.dtype) + self

    def coalesce(self) -> RowSparse:
        """Sums repeats: the result lists each touched row once, in order, and then padding."""
        ids, sums = entries(distinct_rows(self))
        merged = RowSparse(ids, sums.astype(self.dtype), self.shape)
        return noted(merged, self._notes)

    def astype(self, dtype: DTypeLike) -> RowSparse:
        """Casts the values."""
        return self._mapped(lambda values: values.astype(dtype))

    def retain(self, ids: Any) -> RowSparse:
        """Keeps the entries of the rows in `ids`, and turns the others into padding."""
        own, values = entries(self)
        wanted = pad_out_of_range(unsplit(as_ids(ids)), self.shape[0])
        with jax.named_scope(jaxprs.ACROSS_ROWS):
            kept = jnp.isin(own, wanted, method="binary_search")  # The default compares all pairs.
        values = jnp.where(per_row(kept, values), values, jnp.zeros((), self.dtype))
        ids = jnp.where(kept, own, self.shape[0])
        rows = from_merged(ids, values, entry_counts(self), self.shape)
        return noted(rows, self._notes)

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
            notes = Notes._make(a or b for a, b in zip(self._notes, other._notes, strict=True))
            return noted(joined_entries([self, other]), notes)
        return self._added_to(jnp.asarray(other))

    __radd__ = __add__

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

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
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

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Reads the pickles of releases that had no notes."""
        for name, value in (state[1] | {"_notes": Notes()}).items():
            setattr(self, name, value)

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], tuple[Any, ...]]:
        key, notes = jax.tree_util.GetAttrKey, self._notes
        children = (key("indices"), self._sealed_ids), (key("values"), self._values)
        readers = None if notes.final else shortcuts_of(self).readers
        if notes.final is notes.at_array is readers is None:
            return children, self._shape
        shape = _NotedShape(self._shape)
        shape.final, shape.at_array = notes.final, notes.at_array
        shape.readers = weakref.ref(readers) if readers else None
        return children, shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[Any, ...], children: Iterable[Any]) -> RowSparse:
        self = object.__new__(cls)
        self._sealed_ids, self._values = children
        self._shape, self._notes = tuple(shape), Notes()
        if isinstance(shape, _NotedShape):
            self._notes = Notes(final=shape.final, at_array=shape.at_array)
            if shape.readers:
                self._shortcuts = Shortcuts(readers=shape.readers(), waits=True)
        return self

    def _scaled(self, operation: Callable[[Any, Any], Any], scalar: Any) -> RowSparse:
        if self._notes.final and (is_traced(scalar) or np.asarray(scalar) != 1):
            refuse_final(self)
        # The caller's number may go by the rows.
        return self._mapped(
            jax.named_scope(jaxprs.ACROSS_ROWS)(lambda values: operation(values, scalar))
        )

    def _mapped(self, linear: Callable[[jax.Array], jax.Array]) -> RowSparse:
        """These entries, after a cast or a scaling of their values."""
        rows = RowSparse.tree_unflatten(self._shape, (self._sealed_ids, linear(entries(self)[1])))
        rows._notes, rows._shortcuts = self._notes, shortcuts_of(self).mapped(linear)
        return rows

    def _added_to(self, array: jax.Array) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.inexact) or jnp.iscomplexobj(self.values):
            array = array.astype(jnp.result_type(array, self.values))
        added = shortcuts_of(self).added
        if added and (result := added.take(array)) is not None:
            return result
        return kernels.add_entries(array, kernel_entries(self))


def shortcuts_of(rows: Any) -> Shortcuts:
    return getattr(rows, "_shortcuts", Shortcuts())


def with_shortcuts(rows: RowSparse, shortcuts: Shortcuts) -> RowSparse:
    """Tells a RowSparse that was just made its cheaper forms."""
    rows._shortcuts = shortcuts
    return rows


def with_readers(value: Any, readers: Readers | None) -> Any:
    """Tells a gradient or an update that was just made what else has read its table."""
    if readers is None or not isinstance(value, RowSparse):
        return value
    return with_shortcuts(value, shortcuts_of(value)._replace(readers=readers))


def listed(rows: RowSparse) -> tuple[jax.Array, kernels.Bags]:
    """`entries` in their cheapest form. Any id that is out of range is padding."""
    ids, bags, *_ = shortcuts_of(rows)
    return entries(rows)[0] if ids is None else ids, bags or kernels.Bags(rows.values)


def kernel_entries(rows: RowSparse) -> kernels.Entries:
    """`entries` with their cheapest form."""
    return kernels.Entries(
        rows.shape[0], listed(rows)[0], entries(rows)[1], shortcuts_of(rows).bags
    )


def parts_of(rows: RowSparse) -> tuple[Part, ...]:
    """`entries` as the devices of a mesh hold them."""
    return shortcuts_of(rows).parts or (Part(*entries(rows), entry_counts(rows)),)


def notes_of(value: Any) -> Notes:
    """The notes of a RowSparse; empty ones for anything else."""
    return value._notes if isinstance(value, RowSparse) else Notes()


def noted(value: Any, notes: Notes) -> Any:
    """A RowSparse with other notes. Anything else comes back as it is."""
    if not isinstance(value, RowSparse):
        return value
    copy = jax.tree.map(lambda leaf: leaf, value)
    copy._notes = notes
    return with_shortcuts(copy, shortcuts_of(value))


def final_error(value: Any) -> str | None:
    """For an update that is right only if it is applied as it is, the error for a change."""
    return value.error if isinstance(value, FinalArray) else notes_of(value).final


def refuse_final(value: Any) -> None:
    """Refuses to change an update that is right only if it is applied as it is."""
    if error := final_error(value):
        raise ValueError(error)


def is_row_sparse(value: Any) -> bool:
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
    return merge_each([rows])[0]


def merge_each(lists: Iterable[RowSparse]) -> list[tuple[kernels.Merge, jax.Array]]:
    """`merge_entries` of each, in few calls of a kernel."""
    return kernels.merge_and_sum(
        [kernels.Entries(x.shape[0], *entries(x), shortcuts_of(x).bags) for x in lists]
    )


def joined_entries(parts: Sequence[RowSparse]) -> RowSparse:
    """`concatenate` for plain rows."""
    values = jnp.concatenate([entries(part)[1] for part in parts])
    sealed = jnp.concatenate([part._sealed_ids for part in parts])
    rows = RowSparse.tree_unflatten(parts[0].shape, (sealed, values))
    if any(shortcuts_of(part).bags for part in parts):
        return with_shortcuts(rows, joined([listed(part) for part in parts]))
    if any(shortcuts_of(part).parts for part in parts):
        return with_shortcuts(rows, Shortcuts(parts=sum(map(parts_of, parts), ())))
    return rows


def entry_counts(rows: RowSparse) -> jax.Array:
    """How many times each entry counts as listed: once, unless `from_merged` made it."""
    return jax.random.key_data(rows._sealed_ids)[..., 1].astype(jnp.int32) + 1


def from_merged(
    ids: jax.Array, sums: jax.Array, counts: jax.Array, shape: tuple[int, ...]
) -> RowSparse:
    """Builds merged entries that remember their `entry_counts`, which `decay_per="entry"` needs."""
    return RowSparse.tree_unflatten(shape, (_seal(ids, shape[0], counts - 1), sums))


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


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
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


def _checked_scalar(scalar: Any) -> Any:
    is_numeric = isinstance(scalar, jax.Array | np.ndarray | np.generic | int | float | complex)
    if not is_numeric or jnp.ndim(scalar) != 0:
        raise TypeError(
            f"A RowSparse can be multiplied or divided only by a scalar, but got "
            f"{type(scalar).__name__} of shape {getattr(scalar, 'shape', None)}. "
            "Work on `.values`, or call `.todense()`."
        )
    return scalar


def distinct_rows(rows: RowSparse) -> RowSparse:
    """`coalesced` for plain rows."""
    plan, sums = merge_entries(rows)
    order = jnp.argsort(plan.ids)
    counts = plan.sum(entry_counts(rows))
    return from_merged(plan.ids[order], sums[order], counts[order], rows.shape)
