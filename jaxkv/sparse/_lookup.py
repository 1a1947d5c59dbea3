"""Lookups that know about padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv import kernels
from jaxkv.core import AnyArray, sum_dtype
from jaxkv.core.tracing import checked_zeros, is_traced
from jaxkv.kernels.reference import per_row

from ._ids import as_ids, pad_out_of_range
from ._sharding import rows_sharding

_PAST_THE_END = "Id {} is past the end of a table of {} rows."


def lookup(
    table: jax.Array, ids: ArrayLike | Sequence[Any], padding_id: int | None = None
) -> jax.Array:
    """Reads rows, without the silent wrapping and clamping of `table[ids]`.

    A negative id, or `padding_id`, reads zeros and trains nothing. An id past the end raises
    `IndexError` where the ids are concrete. Traced, it reads NaN and trains nothing, and
    `jax.experimental.checkify` names it.

    Args:
        table: A float array of rank 1 or more.
        ids: Integer ids of any shape.
        padding_id: A further id that stands for no row.

    Returns:
        An array of shape `ids.shape + table.shape[1:]`.

    Examples:
        >>> lookup(jnp.array([10.0, 11.0, 12.0]), [2, -1, 0], padding_id=0).tolist()
        [12.0, 0.0, 0.0]
    """
    read = RowsOrZeros.of(table, ids, padding_id)
    rows, past_the_end = read.rows(), read.past_the_end
    return rows if past_the_end is None else jnp.where(per_row(past_the_end, rows), jnp.nan, rows)


class RowsOrZeros(NamedTuple):
    """A lookup whose ids have been checked.

    Attributes:
        ids: The ids, with the number of rows for any that reads zeros.
        past_the_end: Which ids were past the end, if that is not known yet.
    """

    table: jax.Array
    ids: jax.Array
    past_the_end: jax.Array | None = None

    @classmethod
    def of(cls, table: Any, ids: ArrayLike | Sequence[Any], padding_id: int | None) -> Self:
        table, ids = _checked_table(table), as_ids(ids)
        num_rows = table.shape[0]
        if not is_traced([ids, padding_id]):
            ids = np.asarray(ids)  # Stays concrete inside a trace.
        listed = ids >= 0
        if padding_id is not None:
            listed &= _differs(ids, padding_id)
        past_the_end = listed & (ids >= num_rows)
        row_ids = jnp.where(listed, pad_out_of_range(ids, num_rows), num_rows)
        if isinstance(past_the_end, np.ndarray | np.bool_) and past_the_end.any():
            raise IndexError(
                _PAST_THE_END.format(ids[past_the_end].max(), num_rows)
                + " Make the table larger, or map ids into it with `jaxkv.hash_ids`."
            )
        if not is_traced(past_the_end):
            return cls(table, row_ids)
        message = _PAST_THE_END.format("{}", num_rows)
        return cls(table, row_ids, checked_zeros(jnp.where(past_the_end, ids, 0), message) > 0)

    def rows(self) -> jax.Array:
        rows = self._by_kernel(kernels.LOOKING_UP)
        return _gather(self.table, self.ids) if rows is None else rows

    def sums(self, factors: jax.Array | None, offsets: AnyArray | None) -> jax.Array | None:
        """The float32 sums of the bags, or None if no kernel may make them."""
        if sum_dtype(self.table.dtype) != jnp.float32:
            return None
        return self._by_kernel(kernels.POOLING, pools=True, factors=factors, offsets=offsets)

    def _by_kernel(self, name: str, **bags: Any) -> jax.Array | None:
        table, ids = self.table, self.ids
        sizes = [size for x in jax.tree.leaves([table, ids, bags]) for size in jnp.shape(x)]
        if any(map(jax.export.is_symbolic_dim, sizes)) or not kernels.may_apply(name):
            return None
        lookup = kernels.Lookup(
            table, ids, indices=[ids], fill=0, as_written=_gather, is_of_batch=True, **bags
        )
        return kernels.look_up_unordered([lookup])[0]


def _gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    sharding = rows_sharding(table, ids)
    return table.at[ids].get(
        mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding
    )


def _differs(ids: AnyArray, padding_id: int) -> AnyArray:
    padding = as_ids(padding_id, "padding_id")
    if padding.ndim:
        raise ValueError(f"padding_id must be one integer, but has shape {padding.shape}.")
    return ids != padding


def _checked_table(table: Any) -> jax.Array:
    table = jnp.asarray(table)
    if table.ndim == 0 or not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(
            f"A table must be a float array of rank 1 or more, but got {table.dtype} of shape "
            f"{table.shape}. The table comes first and the ids second."
        )
    return table
