"""The gradients that `accumulate` has gathered."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import kernels, sparse
from jaxkv.core import AnyArray, PyTree, ordering, sum_dtype
from jaxkv.core.tracing import jaxprs
from jaxkv.sparse import Derivation, RowSparse, take_rows

_WORD = 32
LISTED_WITHOUT_ENTRIES = -1
"""The count of a row that was reset, and must not be put on the list a second time."""


class IdList(Protocol):
    """The ids of some rows, in the first `num_touched` of as many places as the table has rows."""

    @property
    def touched(self) -> jax.Array: ...

    @property
    def num_touched(self) -> jax.Array: ...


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
    visited = sparse.visit_rows([_adding(*pair) for pair in pairs], "accumulating rows")
    lists = appended([(own, new) for (own, _), (new, _) in zip(pairs, visited, strict=True)])
    return [Pending(rows[0], rows[1], *own) for (_, rows), own in zip(visited, lists, strict=True)]


def appended(pairs: Sequence[tuple[IdList, jax.Array]]) -> list[tuple[jax.Array, jax.Array]]:
    """Each list's `touched` and `num_touched` with some more ids, among which is padding."""
    steps, counts = [], []
    for listed, new_ids in pairs:
        is_new = new_ids < len(listed.touched)
        ranks, count = _ranks(is_new)
        places = jnp.where(is_new, listed.num_touched + ranks, -1)
        steps.append(_putting(listed.touched, places, new_ids))
        counts.append(listed.num_touched + count)
    return list(
        zip((own.state for own in kernels.step(steps, "listing rows")), counts, strict=True)
    )


def _putting(vector: jax.Array, places: jax.Array, integers: jax.Array) -> kernels.KernelStep:
    grad = kernels.Entries.of_zeros(places, vector.shape)
    return kernels.KernelStep(grad, None, vector, lambda *_: (None, integers))


def _ranks(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each flag, how many before it are set, and how many are in all.

    The flags are counted as the bits of words, since a long `cumsum` is slow on a CPU.
    """
    bits = jnp.uint32(1) << jnp.arange(_WORD, dtype=jnp.uint32)[None]
    by_word = jnp.pad(flags, (0, -len(flags) % _WORD)).reshape(-1, _WORD)
    words = jnp.sum(jnp.where(by_word, bits, 0), axis=1, dtype=jnp.uint32, keepdims=True)
    counts = lax.population_count(words).astype(jnp.int32)
    within = lax.population_count(words & (bits - 1)).astype(jnp.int32)
    ranks = jnp.cumsum(counts, axis=0, dtype=jnp.int32) - counts + within
    return ranks.reshape(-1)[: len(flags)], jnp.sum(counts, dtype=jnp.int32)


def _adding(pending: Pending, grad: RowSparse) -> sparse.RowStep:
    """The step that adds to the sums and the counts, and gives the ids that were not yet listed."""

    def add(
        ids: jax.Array, summed: Sequence[jax.Array], _: None, old: list[jax.Array]
    ) -> tuple[jax.Array, list[jax.Array]]:
        (sums, counts), before = summed, ordering.read_once(old[1])
        sums = _listed(before, old[0]) + sums.astype(pending.sums.dtype)
        after = jnp.maximum(jnp.maximum(before, 0) + counts, 1)
        return jnp.where(before == 0, ids, grad.shape[0]), [sums, after]

    return sparse.RowStep(grad, None, [pending.sums, pending.listings], add, counts_entries=True)


def listed_ids(listed: IdList, start: jax.Array | int, size: int) -> jax.Array:
    """The ids at `size` places of the list, with padding after its end."""
    places = start + jnp.arange(size, dtype=jnp.int32)
    ids = take_rows(listed.touched, places)
    return jnp.where(places < listed.num_touched, ids, len(listed.touched))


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
        factored = kernels.Bags(pending.sums, ids, jnp.full(size, factor, sums.dtype))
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
