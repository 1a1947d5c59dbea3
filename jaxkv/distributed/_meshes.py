"""Meshes of one axis, and the two ways in which an array lies on one."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxkv.core import PyTree
from jaxkv.core.tracing import is_tracing
from jaxkv.sparse import OWNERS

AXIS = OWNERS


def mesh_over(devices: Sequence[jax.Device]) -> Mesh:
    """The devices along one axis, over which XLA splits the work."""
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


@functools.cache
def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


@functools.cache
def split(mesh: Mesh) -> NamedSharding:
    """One block of the first axis on each device."""
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


@contextlib.contextmanager
def outside_explicit_mesh() -> Iterator[None]:
    """Leaves a caller's mesh with `Explicit` axes, under which XLA could not lay arrays out."""
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes and not is_tracing()
    with jax.set_mesh(None) if is_explicit else contextlib.nullcontext():
        yield


def copy_to_all(tree: PyTree, mesh: Mesh) -> PyTree:
    """A copy on every device, which can be donated without harm to the original."""
    everywhere = replicated(mesh)

    def from_local(leaf: Any) -> jax.Array:  # `device_put` would first compare all hosts' values.
        if getattr(leaf, "sharding", None) == everywhere:
            return leaf
        copies = [jax.device_put(leaf, device) for device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(copies[0].shape, everywhere, copies)

    is_local = not mesh.is_multi_process
    placed = jax.device_put(tree, everywhere) if is_local else jax.tree.map(from_local, tree)
    return jax.jit(fresh_copies, out_shardings=everywhere)(placed)


def fresh_copies(tree: PyTree) -> PyTree:
    """Copies arrays and drops weak types, which would change in the first step and recompile it."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, jax.typeof(leaf).dtype), tree)


def constrained(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Inside `jit`, tells XLA how to lay arrays out, if there are several devices."""
    return tree if sharding.mesh.size == 1 else jax.lax.with_sharding_constraint(tree, sharding)


def on_each_device(
    function: Callable[..., Any], mesh: Mesh, inputs: PyTree, outputs: PyTree, checks: bool = False
) -> Callable[..., Any]:
    """`jax.shard_map`, compiled, since it would otherwise run each operation by itself."""
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=checks
    )

    def on_own_mesh(*arguments: PyTree) -> PyTree:  # The caller may have set another.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return mapped(*arguments)

    return jax.jit(on_own_mesh)


def joined_blocks(blocks: Sequence[jax.Array], mesh: Mesh) -> jax.Array:
    """The split array of which these are the local devices' blocks. They are not copied."""
    shape = (mesh.size * len(blocks[0]), *blocks[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, split(mesh), list(blocks))
