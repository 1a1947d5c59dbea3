"""Moving the entries of lookups between the devices that have shares of them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.core import Deal
from jaxkv.distributed import constrained, replicated
from jaxkv.sparse import (
    Derivation,
    LookupEntries,
    RowSparse,
    concatenate,
    derivation_of,
    from_merged,
    listed,
    parts_of,
    per_row,
    with_derivation,
)


def replicated_rows(grad: RowSparse, mesh: Mesh) -> RowSparse:
    """Gives every device all of a gradient's entries. Of a bag, only its one row travels."""
    if derivation_of(grad).bags is not None:
        ids, bags = constrained(listed(grad), replicated(mesh))
        values = bags.values[bags.sources]
        values = values if bags.factors is None else values * per_row(bags.factors, values)
        return with_derivation(RowSparse(ids, values, grad.shape), Derivation(ids, bags))

    def as_rows(ids: jax.Array, values: jax.Array, counts: jax.Array | None) -> RowSparse:
        rows = RowSparse(ids, values, grad.shape)
        return rows if counts is None else from_merged(ids, values, counts, grad.shape)

    # Joined first, the parts would each be split anew.
    rows = concatenate([as_rows(*_to_all(part, mesh)) for part in parts_of(grad)])
    return constrained(rows, replicated(mesh))


def _to_all(part: LookupEntries, mesh: Mesh) -> LookupEntries:
    """Replicates a gradient's entries, after each device has computed only its share."""
    deal = Deal.of(part.ids.shape, mesh.size)
    if deal.shape and deal.shape[deal.axis] >= mesh.size:
        axes = [None] * deal.axis + [mesh.axis_names]
        part = constrained(part, NamedSharding(mesh, PartitionSpec(*axes)))
    return constrained(part, replicated(mesh))


def flattened(arrays: Sequence[jax.Array], row_shape: tuple[int, ...] = ()) -> jax.Array:
    """One list of the entries of several lookups."""
    lists = [lax.collapse(array, 0, array.ndim - len(row_shape)) for array in arrays]
    return jnp.concatenate(lists) if len(lists) > 1 else lists[0]
