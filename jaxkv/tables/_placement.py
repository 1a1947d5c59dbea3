"""Putting new parameters and optimizer state on a mesh, whole or split by rows.

A *plan* is a tree of types in which each leaf to split is a `Shards`.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkv.common import is_trainable, map_with_name
from jaxkv.distributed import constrained, meshes, parts_of, replicated, split
from jaxkv.optim.state import Role

from ._layout import RowLayout
from ._policy import Policy
from ._shards import Shards, as_stored, is_shards, layouts_of, map_shards, shardings_of, table_types

Run = Callable[..., Any]
"""Calls a jitted function that may hold collectives, on the arguments after it."""


def plan_params(types: Any, shard: Any, mesh: Mesh) -> Any:
    """The plan that splits the leaves that `shard` picks, if they have rows to train."""
    if not all(isinstance(flag, bool) for flag in jax.tree.leaves(shard)) or shard is None:
        raise ValueError(f"shard must be True, False or a pytree prefix of them, not {shard!r}.")
    try:
        picked = jax.tree.broadcast(shard, types)
    except ValueError as error:
        raise ValueError(
            f"shard={shard!r} is not a prefix of the parameters, {jax.tree.structure(types)}. "
            "Give it the same keys and nesting."
        ) from error

    def plan(name: str, like: Any, is_picked: bool) -> Any:
        if not (is_picked and mesh.size > 1 and like.ndim and like.size and is_trainable(like)):
            return like
        layout = RowLayout(like.shape[0], mesh.size)
        shape = (layout.stored_rows, *like.shape[1:])
        return Shards(jax.ShapeDtypeStruct(shape, like.dtype, sharding=split(mesh)), layout, name)

    return map_with_name(plan, types, picked)


def place_params(params: Any, plan: Any, mesh: Mesh) -> Any:
    """Copies parameters to the devices. Tables go through the host, and arrive shard by shard."""

    def place(like: Any, leaf: Any) -> Any:
        if is_shards(like):
            return like.from_host(np.asarray(leaf, like.dtype))
        needs_cast = hasattr(leaf, "astype") and leaf.dtype != like.dtype
        return meshes.copy_to_all(leaf.astype(like.dtype) if needs_cast else leaf, mesh)

    return jax.tree.map(place, plan, params, is_leaf=is_shards)


def make_params(make: Callable[[], Any], plan: Any, mesh: Mesh, run: Run) -> Any:
    """Runs `make` with each table split into blocks, and then moves the rows to their owners."""

    def make_padded() -> Any:
        def pad(like: Any, leaf: Any) -> Any:
            return like.layout.pad(leaf) if is_shards(like) else leaf

        return meshes.fresh_copies(jax.tree.map(pad, plan, make(), is_leaf=is_shards))

    def move(like: Any, blocks: jax.Array) -> Any:
        return like.from_chunks(_emptying(blocks)) if is_shards(like) else blocks

    made = run(jax.jit(make_padded, out_shardings=as_stored(shardings_of(plan, mesh))))
    return jax.tree.map(move, plan, made, is_leaf=is_shards)


def make_opt_state(policy: Policy, params: Any, mesh: Mesh, run: Run) -> Any:
    """Initialises an optimizer so that the state of each table is split as the table is."""
    layouts = layouts_of(params)
    spec = policy.spec(table_types(params), layouts)
    if not spec.goes_by_row({name: layout.stored_rows for name, layout in layouts.items()}):
        raise ValueError(
            f"The optimizer's state for some of {list(layouts)} does not go row by row, so it "
            "cannot be split. Pick only the tables, as in shard={'table': True, 'dense': False}."
        )

    def planned(like: Any, owner: Any, role: Role) -> Any:
        return like if owner is None else Shards(like, layouts[owner], owner, role is Role.IDS)

    leaves = map(planned, jax.tree.leaves(spec.state_types), spec.owners, spec.roles)
    plan = jax.tree.unflatten(jax.tree.structure(spec.state_types), leaves)

    def init_opt_state(params: Any) -> Any:
        arrays = jax.tree.leaves(meshes.fresh_copies(policy.init(as_stored(params))))
        return jax.tree.unflatten(jax.tree.structure(plan), arrays)

    return run(jax.jit(init_opt_state, out_shardings=shardings_of(plan, mesh)), params)


def unshard(tree: Any, names: Collection[str], mesh: Mesh, run: Run) -> Any:
    """Replicates whatever in `tree` belongs to the parameters named, from device to device."""

    def replicate(chosen: list[Shards]) -> list[jax.Array]:
        return [shards.by_id() for shards in constrained(chosen, replicated(mesh))]

    chosen = [x for x in jax.tree.leaves(tree, is_shards) if is_shards(x) and x.table in names]
    if not chosen:
        return tree
    whole = iter(run(jax.jit(replicate, out_shardings=replicated(mesh)), chosen))
    return map_shards(lambda shards: next(whole) if shards.table in names else shards, tree)


def _emptying(blocks: jax.Array) -> Iterator[np.ndarray]:
    yield from (chunk for _, chunk in parts_of(blocks))
    blocks.delete()  # So that a device never holds its part twice.
