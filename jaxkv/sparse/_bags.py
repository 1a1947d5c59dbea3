"""Looking up bags of ids, and pooling each."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv.core import AnyArray, sum_dtype, widen
from jaxkv.core.tracing import checked_zeros, is_traced
from jaxkv.kernels.reference import per_row, scatter_add, segments_of

from ._ids import MAX_ROWS, as_ids
from ._lookup import RowsOrZeros

Combiner = Literal["sum", "mean", "sqrtn", "max"]
_DISORDERED = "offsets must not decrease, and must be from 0 to the number of ids, which is {}."


def embedding_bag(
    table: jax.Array,
    ids: ArrayLike | Sequence[Any],
    weights: ArrayLike | Sequence[Any] | None = None,
    combiner: Combiner = "sum",
    *,
    offsets: ArrayLike | Sequence[Any] | None = None,
) -> jax.Array:
    """Looks up bags of ids and pools each, in float32 or wider.

    Args:
        table: A float array of rank 1 or more.
        ids: Integer ids whose last axis is the bag. Pad bags with negative ids.
        weights: One factor for each id; 1 by default.
        combiner: `"sum"` gives the weighted sum. `"mean"` divides it by the sum of the weights,
            and `"sqrtn"` by the root of the sum of their squares. `"max"` gives the largest number
            of each column, and takes no weights. Padding does not count. An empty bag gives
            zeros, as does any whose divisor is zero.
        offsets: For bags of any lengths in one vector of ids: bag `k` is
            `ids[offsets[k]:offsets[k + 1]]`. So there is one more offset than there are bags. Ids
            past the last offset are padding. Offsets that decrease or pass the end of the ids
            raise `ValueError`; traced, they make the result NaN.

    Returns:
        An array of the table's type, with a row for each bag: of shape `ids.shape[:-1] +
        table.shape[1:]`, or with offsets `(len(offsets) - 1, *table.shape[1:])`.

    Examples:
        >>> table = jnp.array([1.0, 2.0, 4.0])
        >>> embedding_bag(table, [[0, 2], [1, -1], [-1, -1]], combiner="mean").tolist()
        [2.5, 2.0, 0.0]
        >>> embedding_bag(table, [0, 2, 1], offsets=[0, 2, 3, 3], combiner="max").tolist()
        [4.0, 2.0, 0.0]
    """
    if combiner not in get_args(Combiner):
        raise ValueError(f"Unknown combiner {combiner!r}. Choose one of {get_args(Combiner)}.")
    if combiner == "max" and weights is not None:
        raise ValueError('combiner="max" takes no weights. Leave them out, or use "sum".')
    ids = as_ids(ids)
    if ids.ndim == 0:
        raise ValueError(
            "embedding_bag pools the last axis of ids, but got a scalar. Use `lookup`."
        )
    bags: _EvenBags | _RaggedBags = _EvenBags(ids.ndim - 1)
    if offsets is not None:
        bags, ids = _ragged(ids, as_ids(offsets, "offsets"))
    read, listed = RowsOrZeros.of(table, ids, None), jnp.asarray(ids >= 0)
    if combiner == "max":
        rows = widen(read.rows())
        largest = bags.max(jnp.where(per_row(listed, rows), rows, -jnp.inf))
        pooled = jnp.where(per_row(bags.any(listed), largest), largest, 0)
    else:
        pooled = _summed(bags, read, listed, weights, combiner)
    if read.past_the_end is not None:  # After the sum, so that no bag's rows need be written out.
        is_wrong = bags.any(read.past_the_end)
        pooled += per_row(jnp.where(is_wrong, jnp.nan, 0).astype(pooled.dtype), pooled)
    if isinstance(bags, _RaggedBags) and is_traced(bags.are_in_order):
        pooled = jnp.where(bags.are_in_order, pooled, jnp.nan)
    return pooled.astype(read.table.dtype)


class _EvenBags(NamedTuple):
    """Bags along one axis."""

    axis: int

    def sum(self, values: jax.Array) -> jax.Array:
        return jnp.sum(values, self.axis)

    def max(self, values: jax.Array) -> jax.Array:
        return jnp.max(values, self.axis, initial=-jnp.inf)

    def any(self, flags: jax.Array) -> jax.Array:
        return jnp.any(flags, self.axis)


class _RaggedBags(NamedTuple):
    """Bags between offsets. `segments` has each id's, and is out of range for padding."""

    offsets: Any
    segments: jax.Array
    are_in_order: Any

    def sum(self, values: jax.Array) -> jax.Array:
        zeros = jnp.zeros((self.offsets.shape[0] - 1, *values.shape[1:]), values.dtype)
        return scatter_add(zeros, self.segments, values, self.offsets)

    def max(self, values: jax.Array) -> jax.Array:
        return jax.ops.segment_max(values, self.segments, self.offsets.shape[0] - 1)

    def any(self, flags: jax.Array) -> jax.Array:
        return self.sum(flags.astype(jnp.int32)) > 0


def _ragged(ids: AnyArray, offsets: AnyArray) -> tuple[_RaggedBags, Any]:
    """The bags, and the ids with -1 for those that are in none."""
    if ids.ndim != 1 or offsets.ndim != 1 or not offsets.size:
        raise ValueError(
            f"With offsets, ids and offsets must be vectors, but have the shapes {ids.shape} and "
            f"{offsets.shape}. Give the start of each bag, and then the end of the last."
        )
    count = ids.shape[0]
    xp: Any = jnp if is_traced(offsets) else np  # Concrete ids can be checked inside a trace too.
    offsets = xp.asarray(offsets)
    are_in_order = xp.all(offsets[1:] >= offsets[:-1]) & (offsets[0] >= 0) & (offsets[-1] <= count)
    if is_traced(are_in_order):
        faults = (~are_in_order).astype(jnp.int32)
        are_in_order = checked_zeros(faults, _DISORDERED.format(count)) == 0
    elif not are_in_order:
        raise ValueError(f"{_DISORDERED.format(count)} Make them with `np.cumsum([0, *lengths])`.")
    bags = _RaggedBags(offsets, segments_of(offsets, count), are_in_order)
    places = xp.arange(count, dtype=offsets.dtype)
    is_in_a_bag = (places >= offsets[0]) & (places < offsets[-1])
    xp = jnp if is_traced([ids, offsets]) else np
    # Padding needs a sign. An unsigned id that is cut here stays past the end of any table.
    signed = (
        xp.asarray(ids) if ids.dtype.kind == "i" else xp.minimum(ids, MAX_ROWS).astype(np.int32)
    )
    return bags, xp.where(is_in_a_bag, signed, -1)


def _summed(
    bags: _EvenBags | _RaggedBags,
    read: RowsOrZeros,
    listed: jax.Array,
    weights: Any,
    combiner: str,
) -> jax.Array:
    if weights is not None:
        weights = jnp.asarray(weights).astype(sum_dtype(read.table.dtype))
        if weights.shape != listed.shape:
            raise ValueError(
                f"weights have shape {weights.shape}, but ids have {listed.shape}. "
                "Give one weight for each id."
            )
        weights = jnp.where(listed, weights, 0)
    pooled = read.sums(weights, bags.offsets if isinstance(bags, _RaggedBags) else None)
    if pooled is None:
        rows = widen(read.rows())
        pooled = bags.sum(rows if weights is None else rows * per_row(weights, rows))
    if combiner == "sum":
        return pooled
    if weights is None:  # Integers are quicker to sum in a fixed order.
        total = bags.sum(listed.astype(jnp.int32)).astype(pooled.dtype)
    else:
        total = bags.sum(weights if combiner == "mean" else weights**2)
    total = per_row(total, pooled)
    safe_total = jnp.where(total == 0, 1, total)  # Keeps an empty bag's gradient finite.
    divisor = safe_total if combiner == "mean" else jnp.sqrt(safe_total)
    return pooled / divisor * (total != 0).astype(pooled.dtype)
