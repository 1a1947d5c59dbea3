"""The gradients that `accumulate` has gathered."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv import sparse
from jaxkv.core import AnyArray, PyTree, ordering, sum_dtype
from jaxkv.core.tracing import jaxprs
from jaxkv.kernels import Bags
from jaxkv.sparse import Derivation, RowSparse, put_rows, take_rows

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
    return with_rows_of_each([(pending, grad)])[0]


def with_rows_of_each(pairs: Sequence[tuple[Pending, RowSparse]]) -> list[Pending]:
    """Adds a sparse gradient to each of some leaves. Like tables share one call of a kernel."""

    def listed(pending: Pending, new_ids: jax.Array, rows: Sequence[jax.Array]) -> Pending:
        is_new, count = new_ids < len(pending.touched), pending.num_touched
        places = jnp.where(is_new, count + jnp.cumsum(is_new, dtype=jnp.int32) - 1, -1)
        touched = put_rows(pending.touched, places, new_ids)
        return Pending(rows[0], rows[1], touched, count + jnp.sum(is_new, dtype=jnp.int32))

    visited = sparse.visit_rows([_adding(*pair) for pair in pairs], "accumulating rows")
    return [listed(pending, *own) for (pending, _), own in zip(pairs, visited, strict=True)]


def _adding(pending: Pending, grad: RowSparse) -> sparse.RowStep:
    """The step that adds to the sums and the counts, and gives the ids that were not yet listed."""
    counts, num_rows = sparse.merged_counts(grad), grad.shape[0]

    def add(
        ids: jax.Array, sums: jax.Array, _: None, old: list[jax.Array]
    ) -> tuple[jax.Array, list[jax.Array]]:
        before = ordering.read_once(old[1])
        sums = _listed(before, old[0]) + sums.astype(pending.sums.dtype)
        after = jnp.maximum(jnp.maximum(before, 0) + counts, 1)
        return jnp.where(before == 0, ids, num_rows), [sums, after]

    return sparse.RowStep(grad, None, [pending.sums, pending.listings], add)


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
    sums = scaled_sums(ids, sums, factor, shape[0])
    rows = sparse.from_merged(ids, sums, jnp.maximum(counts, 1), shape)
    factored = None
    if sums.dtype == jnp.float32:  # A kernel reads the sums where they are.
        factored = Bags(pending.sums, ids, jnp.full(size, factor, sums.dtype))
    return sparse.with_derivation(rows, Derivation(ids, factored=factored, is_distinct=True))


def scaled_sums(
    ids: jax.Array, sums: jax.Array, factor: jax.Array | float, num_rows: int
) -> jax.Array:
    """Rows of the sums times a factor, with zeros for padding."""
    return jnp.where(sparse.per_row(ids < num_rows, sums), sums * factor, 0)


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
