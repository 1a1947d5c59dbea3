"""Putting parameters and optimizer state on the devices, whole or split by rows."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxkv.optim._pending import Pending
from jaxkv.optim._trees import is_function, is_trainable
from jaxkv.store._layout import RowLayout, replicated, split
from jaxkv.train._checkpoint_placement import parts_of
from jaxkv.train._shards import Shards, as_stored, is_shards, map_shards
from jaxkv.train._state import Skeleton, shapes_by_name


def copy_to_all(tree: Any, mesh: Mesh) -> Any:
    """A copy on every device, which can be donated without harm to the original."""
    everywhere = replicated(mesh)

    def from_local(leaf: Any) -> jax.Array:  # `device_put` would first compare all hosts' values.
        if getattr(leaf, "sharding", None) == everywhere:
            return leaf
        copies = [jax.device_put(leaf, device) for device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(copies[0].shape, everywhere, copies)

    is_local = not mesh.is_multi_process
    placed = jax.device_put(tree, everywhere) if is_local else jax.tree.map(from_local, tree)
    return jax.jit(_fresh, out_shardings=everywhere)(placed)


def shardings_of(tree: Any, mesh: Mesh) -> Any:
    """The sharding that each array of a tree should have."""

    def sharding(node: Any) -> Any:
        return jax.tree.map(lambda _: split(mesh) if is_shards(node) else replicated(mesh), node)

    return jax.tree.map(sharding, tree, is_leaf=is_shards)


def place_or_make(
    params: Any, shard: Any, mesh: Mesh, run: Callable[[Any], Any]
) -> tuple[Skeleton, Any]:
    """Stores parameters, or those that a function makes, with the tables in `shard` split."""
    skeleton, types, source = describe_params(params)
    plan = _plan_params(types, shard, mesh)
    if is_function(params):
        return skeleton, _make_params(source, plan, mesh, run)
    return skeleton, place_like(source, plan, mesh)


def describe_params(params: Any) -> tuple[Skeleton, Any, Any]:
    """The skeleton, the arrays' types, and the arrays or a compiled function that makes them."""
    if not is_function(params):
        skeleton, given = Skeleton.strip(params)
        return skeleton, jax.tree.map(_type_of, given), given
    skeletons = []

    @jax.jit  # Traced once, for its shapes and for its values.
    def make() -> Any:
        skeleton, stripped = Skeleton.strip(params())
        skeletons.append(skeleton)
        return stripped

    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), jax.eval_shape(make))
    return skeletons[0], types, make


def check_shapes(params: Any, like: Any) -> None:
    if (found := shapes_by_name(params)) != (expected := shapes_by_name(like)):
        raise ValueError(f"Expected parameters of the shapes {expected}, but got {found}.")


def whole_copies(stored: Any, mesh: Mesh) -> Any:
    """Copies of the parameters: on the host for sharded tables, and otherwise where they are."""
    copy = lambda x: x.to_host() if is_shards(x) else copy_to_all(x, mesh)  # noqa: E731
    return jax.tree.map(copy, stored, is_leaf=is_shards)


def _plan_params(types: Any, shard: Any, mesh: Mesh) -> Any:
    """Wraps the shapes of the tables that `shard` picks in `Shards`."""
    if not all(isinstance(flag, bool) for flag in jax.tree.leaves(shard)) or shard is None:
        raise ValueError(f"shard must be True, False or a pytree prefix of them, not {shard!r}.")
    try:
        picked = jax.tree.broadcast(shard, types)
    except ValueError as error:
        raise ValueError(
            f"shard={shard!r} is not a prefix of the parameters, {jax.tree.structure(types)}. "
            "Give it the same keys and nesting."
        ) from error

    def plan(path: Any, like: Any, is_picked: bool) -> Any:
        if not (is_picked and mesh.size > 1 and like.ndim and like.size and is_trainable(like)):
            return like
        layout = RowLayout(like.shape[0], mesh.size)
        shape = (layout.stored_rows, *like.shape[1:])
        stored = jax.ShapeDtypeStruct(shape, like.dtype, sharding=split(mesh))
        return Shards(stored, layout, jax.tree_util.keystr(path))

    return jax.tree.map_with_path(plan, types, picked)


def place_like(params: Any, plan: Any, mesh: Mesh) -> Any:
    """Copies parameters to the devices. Tables go through the host, and arrive shard by shard."""
    check_shapes(params, plan)

    def place(like: Any, leaf: Any) -> Any:
        dtype = as_stored(like).dtype
        if is_shards(like):
            return like.from_host(np.asarray(leaf, dtype))
        return copy_to_all(
            leaf.astype(dtype) if hasattr(leaf, "astype") and leaf.dtype != dtype else leaf, mesh
        )

    return jax.tree.map(place, plan, params, is_leaf=is_shards)


def _make_params(make: Callable[[], Any], plan: Any, mesh: Mesh, run: Callable[[Any], Any]) -> Any:
    """Runs `make` with each table split into blocks, and then deals the blocks' rows out."""

    def make_padded() -> Any:
        def pad(like: Any, leaf: Any) -> Any:
            return like.layout.pad(leaf) if is_shards(like) else leaf

        return _fresh(jax.tree.map(pad, plan, make(), is_leaf=is_shards))

    def deal(like: Any, blocks: jax.Array) -> Any:
        return like.from_chunks(_emptying(blocks)) if is_shards(like) else blocks

    made = run(jax.jit(make_padded, out_shardings=as_stored(shardings_of(plan, mesh))))
    return jax.tree.map(deal, plan, made, is_leaf=is_shards)


def _emptying(blocks: jax.Array) -> Iterator[np.ndarray]:
    yield from (chunk for _, chunk in parts_of(blocks))
    blocks.delete()  # So that a device never holds its part twice.


def make_opt_state(
    optimizer: optax.GradientTransformation, params: Any, mesh: Mesh, run: Callable[..., Any]
) -> Any:
    """Initialises an optimizer so that the state of each table is split as the table is."""
    plan = _plan_opt_state(optimizer, params)

    def init(params: Any) -> Any:
        leaves = jax.tree.leaves(_fresh(optimizer.init(as_stored(params))))
        return jax.tree.unflatten(jax.tree.structure(plan), leaves)

    return run(jax.jit(init, out_shardings=shardings_of(plan, mesh)), params)


def unshard(tree: Any, tables: Collection[str], mesh: Mesh) -> Any:
    """Replicates whatever in `tree` belongs to the parameters named in `tables`."""

    def replicate(shards: Shards) -> Any:
        return copy_to_all(shards.to_host(), mesh) if shards.table in tables else shards

    return map_shards(replicate, tree)


def _plan_opt_state(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """Finds whose rows each leaf of the state holds, by how it grows when the tables do."""
    tables = list(filter(is_shards, jax.tree.leaves(params, is_shards)))
    growth = {table.table: rows for rows, table in enumerate(tables, start=1)}

    def grown(table: Shards) -> Any:
        rows, *row_shape = table.stored.shape
        return jax.ShapeDtypeStruct((rows + growth[table.table], *row_shape), table.stored.dtype)

    def plan_leaf(like: Any, larger: Any) -> Any:
        if like.shape[:1] == larger.shape[:1]:
            return like
        table = tables[larger.shape[0] - like.shape[0] - 1]
        return Shards(like, table.layout, table.table)

    # If this called itself, the cycle would keep `tables` on the devices after their last use.
    def plan(like: Any, larger: Any) -> Any:
        planned = jax.tree.map(plan_leaf, like, larger)
        if isinstance(like, Pending) and is_shards(touched := planned.touched):
            touched = Shards(touched.stored, touched.layout, touched.table, lists_rows=True)
            return planned._replace(touched=touched)
        return planned

    state = jax.eval_shape(optimizer.init, as_stored(params))
    larger = jax.eval_shape(optimizer.init, map_shards(grown, params)) if tables else state
    planned = jax.tree.map(plan, state, larger, is_leaf=lambda node: isinstance(node, Pending))
    whole = map_shards(lambda table: jax.ShapeDtypeStruct(table.shape, table.stored.dtype), params)
    if tables and shapes_by_name(planned) != shapes_by_name(jax.eval_shape(optimizer.init, whole)):
        raise ValueError(
            f"The optimizer's state for some of {list(growth)} does not go row by row, so it "
            "cannot be split. Pick only the tables, as in shard={'table': True, 'dense': False}."
        )
    return planned


def _type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype)


def _fresh(tree: Any) -> Any:
    """New buffers of a definite type: a weak one would change in the first step and recompile."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, jax.typeof(leaf).dtype), tree)
