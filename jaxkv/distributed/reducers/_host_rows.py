"""Rows on the host, each listed once, as they travel between processes."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from jaxkv.core import KVStoreError, sum_dtype
from jaxkv.core.tracing import is_traced
from jaxkv.distributed import aligned
from jaxkv.sparse import RowSparse, entry_counts, flat_shape, from_merged, in_shape, is_stacked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HostRows:
    """A sparse value as NumPy arrays: ids, how often each was listed, and their values.

    If it `is_stacked`, the rows are along the first two axes of `shape`, as in a `StackedRows`.
    """

    ids: np.ndarray
    counts: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    is_stacked: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def table_shape(self) -> tuple[int, ...]:
        """The shape of the one table that the ids are of."""
        return flat_shape(self.shape) if self.is_stacked else self.shape

    @classmethod
    def of(cls, rows: RowSparse) -> "HostRows":
        """The entries of a value. Inside `jit`, they are traced until they leave the program."""
        arrays = *_ids_and_counts(rows), rows.values
        ids, counts, values = arrays if is_traced(arrays[0]) else map(np.asarray, arrays)
        return cls(ids, counts, values, rows.shape, is_stacked(rows))  # type: ignore[arg-type]

    @classmethod
    def joined(cls, parts: Sequence["HostRows"], capacity: int | None = None) -> "HostRows":
        """All the entries of `parts`, padded to `capacity`."""
        size = sum(len(part.ids) for part in parts)
        first, capacity = parts[0], size if capacity is None else capacity
        if any(part.is_stacked != first.is_stacked for part in parts):
            raise KVStoreError(
                "Some of these gradients list single rows of stacked tables, and others whole "
                "fields. Take them all with the same `sparse` argument."
            )
        if len(parts) == 1 and capacity == size:
            return first

        def join(arrays: list[np.ndarray], padding: int) -> np.ndarray:
            dtype = functools.reduce(jnp.promote_types, {array.dtype for array in arrays})
            whole = aligned((capacity, *arrays[0].shape[1:]), canonicalize_dtype(dtype))
            np.concatenate(arrays, out=whole[:size])
            whole[size:] = padding
            return whole

        return cls(
            join([part.ids for part in parts], first.table_shape[0]),
            join([part.counts for part in parts], 0),
            join([part.values for part in parts], 0),
            first.shape,
            first.is_stacked,
        )

    def merged(self, order_by: np.ndarray | None = None) -> "HostRows":
        """Sums repeats in float32 or wider, and drops padding.

        Args:
            order_by: A number for each entry to sort by, which tells ids apart as they do.
        """
        real = np.flatnonzero(self.ids < self.table_shape[0])
        keys = (self.ids if order_by is None else order_by)[real]
        values = self.values.astype(sum_dtype(self.values.dtype), copy=False)
        if len(real) == len(self.ids) and np.all(keys[1:] > keys[:-1]):
            return dataclasses.replace(self, values=values)
        # Sorting one word is much quicker than a stable `argsort`.
        packed = np.sort(keys.astype(np.int64) << 31 | real)
        order, keys = packed & (2**31 - 1), packed >> 31
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        if len(starts) == len(order):
            return self.holding(self.ids[order], self.counts[order], values.take(order, 0))
        counts = np.add.reduceat(self.counts[order], starts, dtype=np.int32)
        return self.holding(self.ids[order[starts]], counts, _sums(values, order, starts))

    def holding(self, ids: np.ndarray, counts: np.ndarray, values: np.ndarray) -> "HostRows":
        """Rows of an array of the same shape, with other entries."""
        return HostRows(ids, counts, values, self.shape, self.is_stacked)

    def is_valid_for(self, shape: tuple[int, ...]) -> bool:
        """Whether these are well-formed rows of an array of `shape`, with no padding."""
        ids, counts, values = self.ids, self.counts, self.values
        if self.shape != shape or len(shape) <= self.is_stacked:
            return False
        shape = self.table_shape
        return (
            ids.dtype == counts.dtype == np.int32
            and ids.shape == counts.shape == values.shape[:1] != ()
            and values.shape[1:] == shape[1:]
            and jnp.issubdtype(values.dtype, np.number)
            and (not ids.size or bool(0 <= ids.min() <= ids.max() < shape[0] and counts.min() > 0))
        )

    def as_row_sparse(self) -> RowSparse:
        """Inside `jit`, the value that these rows stand for."""
        ids, counts, values = map(jnp.asarray, (self.ids, self.counts, self.values))
        return in_shape(from_merged(ids, values, counts, self.table_shape), self.shape)


def _sums(values: np.ndarray, order: np.ndarray, starts: np.ndarray) -> np.ndarray:
    import scipy.sparse  # Slow to import. Its product is ten times as quick as `np.add.reduceat`.

    layout = np.ones(len(order), values.dtype), order, np.append(starts, len(order))
    picker = scipy.sparse.csr_array(layout, shape=(len(starts), len(values)))
    return (picker @ values.reshape(len(values), -1)).reshape(len(starts), *values.shape[1:])


@functools.partial(jax.jit, inline=True)
def _ids_and_counts(rows: RowSparse) -> tuple[jax.Array, jax.Array]:
    return rows.indices, entry_counts(rows)
