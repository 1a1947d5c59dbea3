"""Making a model's arrays on a mesh, or moving them there, as a plan says."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxkv.core import PyTree, by_name, flatten
from jaxkv.core.rowwise import Piecewise, fill_in_chunks, in_pieces
from jaxkv.core.tracing import is_tracing
from jaxkv.distributed import constrained, meshes, on_each_device, replicated, split
from jaxkv.distributed.streams import HostStream
from jaxkv.sparse import OWNERS, per_row
from jaxkv.tables import Policy, RowLayout, Run, call_on_stored

from ._lists import relisted_since
from ._packing import Packing
from ._shards import Shards, closed, is_shards, opened, shardings_of


def place_params(params: PyTree, plan: PyTree, mesh: Mesh) -> PyTree:
    """Copies parameters to the devices. Tables go through the host, and arrive shard by shard."""

    def place(like: Any, leaf: Any) -> Any:
        if is_shards(like):
            return (
                like.from_ids(jnp.asarray(leaf, like.dtype))
                if is_tracing()
                else like.filled(HostStream(np.asarray(leaf, like.dtype)))
            )
        needs_cast = hasattr(leaf, "astype") and leaf.dtype != like.dtype
        return meshes.copy_to_all(leaf.astype(like.dtype) if needs_cast else leaf, mesh)

    return jax.tree.map(place, plan, params, is_leaf=is_shards)


def make_params(make: Callable[[], PyTree], plan: PyTree, mesh: Mesh, run: Run) -> PyTree:
    """Runs `make` so that each device makes only its own part of a table, wherever it can."""
    leaves, structure = flatten(plan, is_shards)

    def made(name: str, like: Any, array: Piecewise) -> Any:
        if not is_shards(like):
            return meshes.fresh_copies(array.whole)
        if like.is_split:
            array.warn_if_whole(f"params{name}")
        if not array.obstacle:
            return like.storing(_made_by_owners(array, like, mesh))
        return like.closed(_sent_to_owners(array.whole, like.layout, mesh))

    def make_parts() -> Any:
        arrays = in_pieces(make) if any(map(is_shards, leaves)) else None
        if arrays is None:
            return meshes.fresh_copies(make())
        return structure.unflatten(map(made, by_name(plan, is_shards), leaves, arrays))

    return run(jax.jit(make_parts, out_shardings=shardings_of(plan, mesh)))


def make_opt_state(policy: Policy, params: PyTree, plan: PyTree, mesh: Mesh, run: Run) -> PyTree:
    """Initialises an optimizer for the stored parameters."""

    def init_opt_state(params: PyTree) -> PyTree:
        state = call_on_stored(lambda x: meshes.fresh_copies(policy.init(x)), opened(params))
        return closed(plan, state)

    return run(jax.jit(init_opt_state, out_shardings=shardings_of(plan, mesh)), params)


def moved(tree: PyTree, plan: PyTree, mesh: Mesh, run: Run) -> PyTree:
    """`tree` laid out as in `plan`, from device to device. What is so already stays untouched."""
    (old, _), (new, structure) = flatten(tree, is_shards), flatten(plan, is_shards)
    differs = [flatten(a)[1] != flatten(b)[1] for a, b in zip(old, new, strict=True)]
    if not any(differs):
        return tree

    def some(leaves: list[Any]) -> PyTree:
        return structure.unflatten(
            x if flag else None for x, flag in zip(leaves, differs, strict=True)
        )

    def move_one(shards: Shards, like: Any) -> Any:
        if is_shards(like):
            return like.from_ids(shards.by_id())
        return constrained(shards, replicated(mesh)).by_id()

    def move(before: PyTree) -> PyTree:
        return relisted_since(before, jax.tree.map(move_one, before, some(new), is_leaf=is_shards))

    after = run(jax.jit(move, out_shardings=shardings_of(some(new), mesh)), some(old))
    rest = iter(jax.tree.leaves(after, is_shards))
    return structure.unflatten(
        next(rest) if flag else x for x, flag in zip(old, differs, strict=True)
    )


def _made_by_owners(array: Piecewise, like: Shards, mesh: Mesh) -> jax.Array:
    """The stored array, made a few rows or lines at a time."""
    layout, packing = like.layout, like.packing

    def own_part() -> jax.Array:
        shard = lax.axis_index(OWNERS) if like.is_split else 0

        def rows_at(places: jax.Array) -> jax.Array:
            ids = layout.ids_on(shard, places)
            rows = array.rows(jnp.minimum(ids, layout.num_rows - 1)).astype(like.dtype)
            return jnp.where(per_row(ids < layout.num_rows, rows), rows, 0)

        def lines_at(lines: jax.Array) -> jax.Array:
            assert packing is not None
            slots = lax.iota(jnp.int32, packing.slots.num_shards)
            rows = rows_at(packing.slots.ids_on(slots[None], lines[:, None]).reshape(-1))
            return Packing(rows.shape).pack(rows)

        if packing:
            return fill_in_chunks(lines_at, packing.slots.shard_rows)
        return fill_in_chunks(rows_at, layout.shard_rows)

    return (on_each_device(own_part, mesh, (), split(mesh).spec) if like.is_split else own_part)()


def _sent_to_owners(table: jax.Array, layout: RowLayout, mesh: Mesh) -> jax.Array:
    """Does what `layout.to_stored` does by an all-to-all, so no device needs the whole table."""
    count = layout.num_shards
    if count == 1:
        return table

    def exchange(block: jax.Array) -> jax.Array:
        by_owner = RowLayout(len(block), count).to_stored(block)
        return lax.all_to_all(by_owner, OWNERS, 0, 0, tiled=True)[: layout.shard_rows]

    blocks = RowLayout(layout.num_rows, count * count).pad(table)
    return on_each_device(exchange, mesh, split(mesh).spec, split(mesh).spec)(blocks)
