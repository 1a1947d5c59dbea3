"""The gradients that `accumulate` has gathered."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv import sparse
from jaxkv.core import AnyArray, PyTree, ordering, sum_dtype
from jaxkv.core.tracing import jaxprs
from jaxkv.sparse import RowSparse, put_rows, take_rows

LISTED_WITHOUT_ENTRIES = -1
"""The count of a row that was reset, and must not be put on the list a second time."""


class Pending(NamedTuple):
    """One leaf's gradients so far.

    The number of entries in a batch is not known when the state is made, so all is sized by the
    table; a step reads and writes only the rows touched.

    Attributes:
        sums: Their sum, in the rows that were listed. The other rows hold anything.
        listings: The count of each row's entries. Checkpoints know the field by this name.
        touched: The ids of the rows listed, in its first `num_touched` places.
        num_touched: How many distinct rows were listed.
    """

    sums: jax.Array
    listings: jax.Array
    touched: jax.Array
    num_touched: jax.Array


def nothing_pending(weight: AnyArray) -> Pending:
    """The state of a new leaf."""
    sums = jnp.zeros_like(weight, sum_dtype(jnp.result_type(weight)))
    rows = sums.shape[:1]
    return Pending(sums, jnp.zeros(rows, jnp.int32), jnp.zeros(rows, jnp.int32), jnp.int32(0))


@jax.named_scope(jaxprs.ROW_LISTS)
def with_dense(pending: Pending, grad: jax.Array) -> Pending:
    """Adds a dense gradient, which touches every row."""
    ids = jnp.arange(pending.touched.size, dtype=jnp.int32).reshape(pending.touched.shape)
    sums = _listed(pending.listings, pending.sums) + jnp.asarray(grad, pending.sums.dtype)
    return Pending(sums, jnp.maximum(pending.listings, 1), ids, jnp.int32(ids.size))


def with_rows(pending: Pending, grad: RowSparse) -> Pending:
    """Adds a sparse gradient."""
    plan, sums = sparse.merge_entries(grad)
    num_rows = grad.shape[0]
    before = ordering.read_once(take_rows(pending.listings, plan.ids))
    is_new = (plan.ids < num_rows) & (before == 0)
    places = pending.num_touched + jnp.cumsum(is_new, dtype=jnp.int32) - 1
    sums = _listed(before, take_rows(pending.sums, plan.ids)) + sums.astype(pending.sums.dtype)
    counts = jnp.maximum(jnp.maximum(before, 0) + plan.sum(sparse.entry_counts(grad)), 1)
    return Pending(
        sums=put_rows(pending.sums, plan.ids, sums),
        listings=put_rows(pending.listings, plan.ids, counts),
        touched=put_rows(pending.touched, jnp.where(is_new, places, num_rows), plan.ids),
        num_touched=pending.num_touched + jnp.sum(is_new, dtype=jnp.int32),
    )


def listed_ids(pending: Pending, start: jax.Array | int, size: int) -> jax.Array:
    """The ids at `size` places of the list, with padding after its end."""
    places = start + jnp.arange(size, dtype=jnp.int32)
    ids = take_rows(pending.touched, places)
    return jnp.where(places < pending.num_touched, ids, len(pending.touched))


def listed_rows(
    pending: Pending, start: jax.Array | int, size: int, factor: jax.Array | float
) -> RowSparse:
    """The rows at `size` places of the list, times a factor."""
    ids, shape = listed_ids(pending, start, size), pending.sums.shape
    counts, sums = take_rows(pending.listings, ids), take_rows(pending.sums, ids)
    ids = jnp.where(counts == LISTED_WITHOUT_ENTRIES, shape[0], ids)
    sums = jnp.where(sparse.per_row(ids < shape[0], sums), sums * factor, 0)
    return sparse.from_merged(ids, sums, jnp.maximum(counts, 1), shape)


def _listed(counts: jax.Array, sums: jax.Array) -> jax.Array:
    return jnp.where(sparse.per_row(counts > 0, sums), sums, 0)


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
        mini_step: How many gradients are pending.
        pending: A tree like the parameters, of what has been gathered.
        inner_state: The optimizer's state.
    """

    mini_step: jax.Array
    pending: PyTree
    inner_state: PyTree
