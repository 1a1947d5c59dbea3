"""A step in which each device runs the optimizer on the rows that it owns, and on no others."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxkv.core import Deal, PyTree
from jaxkv.distributed import on_each_device, replicated, split
from jaxkv.sparse import OWNERS, Gradient, LookupEntries, RowSparse, is_row_sparse, parts_of
from jaxkv.tables import Policy, RowLayout

from . import _exchange
from ._dealing import flattened
from ._shards import closed, layouts_of, opened, specs_of, table_types

Step = Callable[[Any, Mapping[str, Any], Any, Any], Any]
"""Takes opened arrays, gradients, whether they are finite, and `row_ids`. Gives the next arrays."""


def suit(policy: Policy, params: PyTree, grads: Mapping[str, Any]) -> bool:
    """Whether a step should run on the rows' owners.

    It should if a split table has a sparse gradient, and the optimizer gives the same result there.
    """
    layouts = layouts_of(params)
    if not _for_owners(grads, layouts):
        return False
    dense = {name for name, grad in grads.items() if not is_row_sparse(grad)}
    is_padded = any(x.stored_rows > x.num_rows for name, x in layouts.items() if name in dense)
    sizes = {name: layout.shard_rows for name, layout in layouts.items()}
    sparse = (layouts.keys() | grads.keys()) - dense
    return policy.spec(table_types(params), layouts).suits_owners(sparse, sizes, is_padded)


def push(
    step: Step,
    arrays: PyTree,
    grads: Mapping[str, Any],
    finite: jax.Array | bool,
    mesh: Mesh,
    room: int | None,
) -> tuple[PyTree, jax.Array] | None:
    """Takes a step on the owners. Returns the next arrays, and whether the step was taken.

    It is not taken if some ids do not fit in their buckets. The result is None if JAX refuses the
    optimizer, which it does if state that all owners share would come to differ between them.
    """
    layouts, each, whole = layouts_of(arrays[0]), split(mesh).spec, replicated(mesh).spec
    sent = _dealt(grads, layouts, mesh)
    dense = {k: x.to_stored(grads[k]) for k, x in layouts.items() if k in grads and k not in sent}
    shared = {name: grad for name, grad in grads.items() if name not in layouts}

    def exchange(sent: Any) -> Any:
        entries = {k: _flat(parts, grads[k].shape[1:]) for k, parts in sent.items()}
        return _exchange.push(entries, layouts, room)

    def on_each_owner(
        arrays: PyTree,
        own: dict[str, Gradient],
        shared: dict[str, Gradient],
        finite: jax.Array | bool,
    ) -> PyTree:
        owner = lax.axis_index(OWNERS)
        row_ids = {name: functools.partial(x.ids_on, owner) for name, x in layouts.items()}
        return closed(arrays, step(opened(arrays), own | shared, finite, row_ids))

    received, fits = on_each_device(exchange, mesh, each, (each, whole))(sent)
    specs, is_taken = specs_of(arrays, mesh), fits & finite
    # `over_owners` goes by the types that the check gives.
    stepping = on_each_device(on_each_owner, mesh, (specs, each, whole, whole), specs, checks=True)
    try:
        return stepping(arrays, received | dense, shared, is_taken), is_taken
    except (TypeError, ValueError):
        return None


def room_needed(params: PyTree, grads: Mapping[str, Any], mesh: Mesh) -> jax.Array | None:
    """The least room for a `push`. None if the gradients' shapes show that any will do."""
    layouts = layouts_of(params)
    ids = {k: [part.ids for part in own] for k, own in _dealt(grads, layouts, mesh).items()}
    counts = {name: sum(x.size for x in own) // mesh.size for name, own in ids.items()}
    if not _exchange.may_overflow(counts, layouts):
        return None

    def count(ids: dict[str, list[jax.Array]]) -> jax.Array:
        return _exchange.room_needed({name: flattened(own) for name, own in ids.items()}, layouts)

    return on_each_device(count, mesh, split(mesh).spec, replicated(mesh).spec)(ids)


def _for_owners(grads: Mapping[str, Any], layouts: Mapping[str, RowLayout]) -> dict[str, RowSparse]:
    return {name: grad for name, grad in grads.items() if name in layouts and is_row_sparse(grad)}


def _dealt(
    grads: Mapping[str, Any], layouts: Mapping[str, RowLayout], mesh: Mesh
) -> dict[str, list[LookupEntries]]:
    def dealt(part: LookupEntries) -> LookupEntries:
        if not part.ids.size:  # XLA can refuse a `shard_map` whose operands are all empty.
            shape = mesh.size, *part.values.shape[part.ids.ndim :]
            part = LookupEntries(
                jnp.full(mesh.size, -1, jnp.int32), jnp.zeros(shape, part.values.dtype)
            )
        deal = Deal.of(part.ids.shape, mesh.size)
        counts = None if part.counts is None else deal.dealt(part.counts, 0)
        return LookupEntries(deal.dealt(part.ids, -1), deal.dealt(part.values, 0), counts)

    return {k: list(map(dealt, parts_of(x))) for k, x in _for_owners(grads, layouts).items()}


def _flat(parts: list[LookupEntries], row_shape: tuple[int, ...]) -> LookupEntries:
    counts = [jnp.ones_like(part.ids) if part.counts is None else part.counts for part in parts]
    values = flattened([part.values for part in parts], row_shape)
    return LookupEntries(flattened([part.ids for part in parts]), values, flattened(counts))
