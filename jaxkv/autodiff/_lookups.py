"""Running a lookup, with a kernel where there is one, and making the entries of its gradient."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import kernels, sparse
from jaxkv.common import LARGE_TABLE
from jaxkv.sparse import RowSparse, Shortcuts
from jaxkv.tracing import Equation, is_traced, jaxprs

from ._plan import Site
from ._row_reads import RowRead

POOLING = "pooling bags"


class Listing(NamedTuple):
    """The rows that a site has read: their ids, and if it weighs its bags, their factors."""

    ids: jax.Array
    factors: jax.Array | None = None


def nothing_listed(site: Site) -> Listing:
    """The listing of a site in a branch that is not taken."""
    shape = site.stack + site.read.ids_shape
    has_factors = site.pooling is not None and site.pooling.factors is not None
    factors = jnp.zeros(shape, jnp.float32) if has_factors else None
    listing = Listing(jnp.full(shape, site.read.table_shape[0], jnp.int32), factors)
    return jax.tree.map(jaxprs.as_varying, listing)


def tap_for(site: Site, dtype: Any) -> jax.Array:
    """The zeros to add to a site's rows, or to their sums."""
    read = site.read
    if site.pooling is None:
        return jnp.zeros(site.stack + read.result_shape, dtype)
    return jnp.zeros(site.stack + read.ids_shape[:-1] + read.table_shape[1:], jnp.float32)


def gather(equation: Equation, read: RowRead, table: jax.Array, indices: Any) -> jax.Array:
    """The result of a lookup's equation."""

    def natively(table: jax.Array, *indices: jax.Array) -> jax.Array:
        if read.is_simple:
            ids = indices[0]
        else:
            ids = read.clamped_ids(indices) if read.fill is None else read.ids(indices)
        table = sparse.flat_table(table) if read.is_stacked else table
        return read.from_entries(kernels.look_up(table, ids.reshape(-1), read.fill))

    def reference(*operands: Any) -> jax.Array:
        return _in_xla(equation, read, *operands)

    if equation.primitive.name != "gather" and _may_be_copied(table):
        # XLA would read a slice again for each of its users, some of them after the table's write.
        return read.from_entries(sparse.take_rows(table, read.clamped_ids(indices).reshape(-1)))
    if equation.primitive.name != "gather":
        return reference(table, *indices)
    own = jax.typeof(table)  # The equation may be that of a cast of the table.
    like = jax.ShapeDtypeStruct(read.result_shape, own.dtype, weak_type=own.weak_type)
    return kernels.run(
        kernels.LOOKING_UP, reference, natively, table, *indices, like=like, is_lookup=True
    )


def _may_be_copied(table: jax.Array) -> bool:
    return (
        is_traced(table) and table.size >= LARGE_TABLE and not sparse.mesh_of(table).explicit_axes
    )


def pool(equation: Equation, read: RowRead, table: Any, indices: Any, factors: Any) -> Any:
    """The float32 sums of the bags of a simple lookup, whose rows are first times `factors`."""

    def natively(table: jax.Array, ids: jax.Array, factors: Any) -> jax.Array:
        return kernels.look_up(table, ids.reshape(read.ids_shape), read.fill, factors, pools=True)

    def reference(table: jax.Array, ids: jax.Array, factors: Any) -> jax.Array:
        rows = _in_xla(equation, read, table, ids).astype(jnp.float32)
        rows = rows if factors is None else rows * sparse.per_row(factors, rows)
        return jnp.sum(rows, axis=len(read.ids_shape) - 1)

    like = jax.ShapeDtypeStruct(read.ids_shape[:-1] + read.table_shape[1:], jnp.float32)
    operands = table, *indices, factors
    return kernels.run(POOLING, reference, natively, *operands, like=like, is_lookup=True)


def _in_xla(equation: Equation, read: RowRead, *operands: Any) -> jax.Array:
    return sparse.vectorized_gather(jaxprs.bind(equation, operands)[0], read.table_shape[1:])


def gradient_of(site: Site, listing: Listing, cotangent: jax.Array, dtype: Any) -> RowSparse:
    """The entries of one site, from the gradient of its tap."""
    (ids, factors), shape, bags = listing, site.read.table_shape, None
    if site.pooling is None:
        values = site.read.as_entries(cotangent)
    else:
        values = jnp.broadcast_to(jnp.expand_dims(cotangent, ids.ndim - 1), ids.shape + shape[1:])
        values = values if factors is None else values * sparse.per_row(factors, values)
        values = values.astype(dtype)
    rows = RowSparse(ids, values, shape)
    if not kernels.may_apply(None, ids, values):
        return _with_part(rows, ids, values, len(site.stack)) if is_traced(values) else rows
    # A narrow type rounds each entry after its factor.
    if site.pooling is not None and (factors is None or dtype == jnp.float32):
        count = math.prod(ids.shape[:-1])
        sources = lax.broadcasted_iota(jnp.int32, (count, ids.shape[-1]), 0).reshape(-1)
        shared = cotangent.reshape(count, *shape[1:]).astype(dtype)
        bags = kernels.Bags(shared, sources, None if factors is None else factors.reshape(-1))
    return sparse.with_shortcuts(rows, Shortcuts(ids.reshape(-1), bags))


def _with_part(rows: RowSparse, ids: jax.Array, values: jax.Array, num_scans: int) -> RowSparse:
    """The axes of scans go after the others, of which the first is most likely the batch's."""
    scans = range(num_scans), range(ids.ndim - num_scans, ids.ndim)
    part = sparse.Part(*(jnp.moveaxis(sparse.unsplit(x), *scans) for x in (ids, values)))
    return sparse.with_shortcuts(rows, Shortcuts(parts=(part,)))
