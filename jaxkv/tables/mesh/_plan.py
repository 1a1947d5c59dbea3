"""Deciding which of a model's arrays are split, and which are packed.

A *plan* is a tree of abstract arrays with their shardings, some of them in a `Shards`.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxkv.core import (
    LARGE_TABLE,
    PyTree,
    Shaped,
    by_name,
    is_table_like,
    is_trainable,
    map_with_name,
    picked,
    warn,
)
from jaxkv.distributed import meshes, replicated, split
from jaxkv.optim.state import Role
from jaxkv.tables import Policy

from ._packing import LINE
from ._shards import ListLengths, Shards, is_shards, layouts_of, map_shards, table_types

_LARGE_LAYER = 10 * LARGE_TABLE


@dataclasses.dataclass(frozen=True)
class Layouts:
    """A trainer's `shard` and `pack`. True, and None for `pack`, mean "if it is a table"."""

    mesh: Mesh
    shard: PyTree = False
    pack: PyTree = None

    def plan(self, types: PyTree, policy: Policy) -> tuple[PyTree, PyTree]:
        """The plans of the parameters and of the optimizer's state, before any gradient is seen."""
        mesh = self.mesh
        if self.pack is None:
            is_tpu = mesh.devices.flat[0].platform == "tpu"
            pack = jax.tree.map(lambda like: is_tpu and like.size >= LARGE_TABLE, types)
        else:
            pack = picked("pack", self.pack, types)

        def plan(
            name: str, like: jax.ShapeDtypeStruct, shards: bool, packs: bool
        ) -> Shards | jax.ShapeDtypeStruct:
            if not (like.ndim and like.size and is_trainable(like)):
                return whole(like, mesh)
            is_split = shards and mesh.size > 1
            return Shards.planned(like, name, mesh, is_split, packs and _gains_by_packing(like))

        params = map_with_name(plan, types, picked("shard", self.shard, types), pack)
        return params, _plan_state(policy, params, mesh)

    def are_open(self, params: PyTree) -> bool:
        """Whether the layout of some parameter would change if its gradient proved to be dense."""
        chosen = [leaf for leaf in jax.tree.leaves(params, is_shards) if is_shards(leaf)]
        return any(self._forms(leaf) != (leaf.is_split, bool(leaf.packing)) for leaf in chosen)

    def corrected(self, tree: PyTree, dense: Collection[str]) -> PyTree:
        """The plan for `tree`, once the parameters named have shown a dense gradient."""

        def correct(shards: Shards) -> Any:
            is_split, is_packed = self._forms(shards)
            if shards.table not in dense or (is_split and isinstance(shards, ListLengths)):
                return shards
            if isinstance(shards, ListLengths):
                return whole(shards, self.mesh)
            if shards.is_split and not is_split:
                _warn_if_large(shards)
            return Shards.planned(shards, shards.table, self.mesh, is_split, is_packed)

        return map_shards(correct, tree)

    def _forms(self, shards: Shards) -> tuple[bool, bool]:
        """Whether an array stays split, and packed, if its gradient is dense."""
        is_asked = self.pack is not None and self.pack is not True
        return shards.is_split and self.shard is not True, bool(shards.packing) and is_asked


def whole(like: Shaped, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """An abstract array of which every device has a copy."""
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=replicated(mesh))


def kept_alike(mesh: Mesh, old: Any, like: jax.ShapeDtypeStruct) -> Shards | jax.ShapeDtypeStruct:
    """The plan of an array of another type, which is split and packed if `old` is."""
    if not is_shards(old):
        return whole(like, mesh)
    is_packed = bool(old.packing) and _gains_by_packing(like)
    return Shards.planned(like, old.table, mesh, old.is_split, is_packed)


def _warn_if_large(shards: Shards) -> None:
    """Warns that a parameter will be replicated, if it is large and looks like a table."""
    if math.prod(shards.shape) >= _LARGE_LAYER and is_table_like(shards.shape):
        warn(
            f"params{shards.table} has a dense gradient, so shard=True puts the whole of it, with "
            "its optimizer state, on every device. To keep it split, pick it by name, as in "
            "shard={'table': True, 'dense': False}."
        )


def _gains_by_packing(like: jax.ShapeDtypeStruct) -> bool:
    is_in_lines = like.ndim == 2 and like.shape[1] % LINE == 0
    return like.ndim > 1 and not is_in_lines and bool(jnp.issubdtype(like.dtype, jnp.floating))


def _plan_state(policy: Policy, params: PyTree, mesh: Mesh) -> PyTree:
    """The state of a table is split as the table is, and packed if it has the table's shape."""
    layouts, tables = layouts_of(params), by_name(params, is_shards)
    spec = policy.spec(table_types(params), layouts)
    if not spec.goes_by_row({name: layout.stored_rows for name, layout in layouts.items()}):
        raise ValueError(
            f"The optimizer's state for some of {list(layouts)} does not go row by row, so it "
            "cannot be split. Pick only the tables, as in shard={'table': True, 'dense': False}."
        )
    packed = {k: x for k, x in tables.items() if is_shards(x) and x.packing}
    types = jax.eval_shape(lambda x: meshes.fresh_copies(policy.init(x)), spec.types)
    plan: list[Any] = []
    for (name, like), owner, role in zip(
        by_name(types).items(), spec.owners, spec.roles, strict=True
    ):
        if role is Role.LENGTH:  # It follows its list.
            stored = jax.ShapeDtypeStruct((mesh.size,), like.dtype, sharding=split(mesh))
            plan.append(ListLengths(stored, plan[-1].layout, plan[-1].table))
            continue
        # A state that is only packed need not go by row, and so is known by its name.
        named = (k for k, x in packed.items() if k in name and x.shape == like.shape)
        table = max((k for k in named if k not in layouts), key=len, default=None)
        table = table if owner is None else owner
        if table is None:
            plan.append(whole(like, mesh))
            continue
        is_packed = table in packed and like.shape == packed[table].shape and is_trainable(like)
        plan.append(Shards.planned(like, table, mesh, owner is not None, is_packed))
    return jax.tree.unflatten(jax.tree.structure(types), plan)
