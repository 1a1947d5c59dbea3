"""Running a lookup, with a kernel where there is one, and making the entries of its gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkv import kernels, sparse
from jaxkv.core import LARGE_TABLE
from jaxkv.core.tracing import Equation, is_traced, jaxprs
from jaxkv.kernels.reference import vectorized_gather
from jaxkv.sparse import Derivation, RowSparse

from ._plan import Site
from ._row_reads import RowRead


class Listing(NamedTuple):
    """The rows that a site has read.

    Attributes:
        ids: Their ids.
        factors: If it weighs its bags, a number for each id.
        segments: If its bags have offsets, the bag of each id.
    """

    ids: jax.Array
    factors: jax.Array | None = None
    segments: jax.Array | None = None


def nothing_listed(site: Site) -> Listing:
    """The listing of a site in a branch that is not taken."""
    shape, pooling = site.stack + site.read.ids_shape, site.pooling
    listing = Listing(
        jnp.full(shape, site.read.table_shape[0], jnp.int32),
        jnp.zeros(shape, jnp.float32) if pooling and pooling.factors is not None else None,
        jnp.zeros(shape, jnp.int32) if pooling and pooling.ragged_bags else None,
    )
    return jax.tree.map(jaxprs.as_varying, listing)


def tap_for(site: Site, dtype: DTypeLike) -> jax.Array:
    """The zeros to add to a site's rows, or to their sums."""
    read = site.read
    if site.pooling is None:
        return jnp.zeros(site.stack + read.result_shape, dtype)
    bags = (site.pooling.ragged_bags,) if site.pooling.ragged_bags else read.ids_shape[:-1]
    return jnp.zeros(site.stack + bags + read.table_shape[1:], jnp.float32)


def lookup_for(
    equation: Equation, read: RowRead, table: Any, indices: Sequence[jax.Array]
) -> kernels.Lookup:
    """What a `gather` reads, with the axes of its ids first."""

    def as_written(*operands: jax.Array) -> jax.Array:
        return read.as_entries(jaxprs.bind(equation, operands)[0])

    whole = [sparse.unsplit(index) for index in indices]
    if read.is_simple:
        ids = jnp.reshape(whole[0], read.ids_shape)
    else:
        ids = read.clamped_ids(whole) if read.fill is None else read.ids(whole)
    return kernels.Lookup(
        table,
        ids,
        indices=indices,
        fill=read.fill,
        row_axes=1 + read.is_stacked,
        as_written=as_written,
        is_vectorized=True,
        is_of_batch=True,
    )


def gather(
    equation: Equation, read: RowRead, table: jax.Array, indices: Sequence[jax.Array]
) -> jax.Array:
    """The result of a lookup's equation, in a call of its own."""
    if equation.primitive.name == "gather" and kernels.may_apply(kernels.LOOKING_UP):
        return read.from_entries(kernels.look_up([lookup_for(equation, read, table, indices)])[0])
    if equation.primitive.name != "gather" and _may_be_copied(table):
        # XLA would read a slice again for each of its users, some of them after the table's write.
        return read.from_entries(sparse.take_rows(table, read.clamped_ids(indices).reshape(-1)))
    return vectorized_gather(jaxprs.bind(equation, [table, *indices])[0], read.table_shape[1:])


def _may_be_copied(table: jax.Array) -> bool:
    return (
        is_traced(table) and table.size >= LARGE_TABLE and not sparse.mesh_of(table).explicit_axes
    )


def gradient_of(site: Site, listing: Listing, cotangent: jax.Array, dtype: DTypeLike) -> RowSparse:
    """The entries of one site, from the gradient of its tap."""
    (ids, factors, segments), shape, bags = listing, site.read.table_shape, None
    if site.pooling is None:
        values = site.read.as_entries(cotangent)
    else:
        values = _spread(cotangent, listing, shape[1:])
        values = values if factors is None else values * sparse.per_row(factors, values)
        values = values.astype(dtype)
    rows = RowSparse(ids, values, shape)
    if not is_traced(values):
        return rows
    parts = (_part(ids, values, len(site.stack)),)
    if not kernels.may_apply():
        return sparse.with_derivation(rows, Derivation(lookups=parts))
    # A narrow type rounds each entry after its factor.
    if site.pooling is not None and (factors is None or dtype == jnp.float32):
        shared = cotangent.reshape(-1, *shape[1:]).astype(dtype)
        count = math.prod(ids.shape[:-1])
        sources = lax.broadcasted_iota(jnp.int32, (count, ids.shape[-1]), 0).reshape(-1)
        if segments is not None:  # `sources` has each id's turn of the scans around it, if any.
            sources = sources * (len(shared) // count) + segments.reshape(-1)
        bags = kernels.Bags(shared, sources, None if factors is None else factors.reshape(-1))
    return sparse.with_derivation(rows, Derivation(ids.reshape(-1), bags, parts))


def _spread(by_bag: jax.Array, listing: Listing, row_shape: tuple[int, ...]) -> jax.Array:
    """Gives each id the row of its bag."""
    axis = listing.ids.ndim - 1
    if listing.segments is None:
        return jnp.broadcast_to(jnp.expand_dims(by_bag, axis), listing.ids.shape + row_shape)
    return jnp.take_along_axis(by_bag, sparse.per_row(listing.segments, by_bag), axis, mode="clip")


def _part(ids: jax.Array, values: jax.Array, num_scans: int) -> sparse.LookupEntries:
    """The entries of a lookup, in the lookup's own shape.

    The axes of scans are moved last, so that the batch's axis is most likely to come first.
    """
    scans = range(num_scans), range(ids.ndim - num_scans, ids.ndim)
    return sparse.LookupEntries(*(jnp.moveaxis(sparse.unsplit(x), *scans) for x in (ids, values)))
