"""Moving the entries of lookups between the devices that have shares of them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.core import Deal
from jaxkv.distributed import constrained, replicated
from jaxkv.sparse import LookupEntries


def to_all(part: LookupEntries, mesh: Mesh) -> LookupEntries:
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
