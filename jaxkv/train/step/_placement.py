"""Getting a batch that has been read to the devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.core import PyTree, as_typed_array, by_name, is_key, plain_data
from jaxkv.core.tracing import is_traced
from jaxkv.distributed import constrained, replicated, split, type_signature


def place_batch(batch: PyTree, mesh: Mesh) -> PyTree:
    """Sends each device its part."""
    here, leaves = set(mesh.devices.flat), jax.tree.leaves(batch)
    if mesh.size == 1 and all(
        not isinstance(x, jax.Array) or x.sharding.device_set == here for x in leaves
    ):
        return batch
    if not is_traced(leaves) and all(
        isinstance(x, jax.Array) and x.sharding == _sharding(x.shape, mesh) for x in leaves
    ):
        return batch
    if mesh.size == 1:

        def fetch(leaf: Any) -> Any:  # `jit` moves host arrays faster than `device_put` does.
            is_elsewhere = isinstance(leaf, jax.Array) and leaf.sharding.device_set != here
            return jax.device_put(leaf, *here) if is_elsewhere else leaf

        return jax.tree.map(fetch, batch)
    batch = jax.tree.map(_quickest_source, batch)
    return jax.device_put(batch, jax.tree.map(lambda x: _sharding(x.shape, mesh), batch))


def _quickest_source(leaf: Any) -> Any:
    """Turns an array on one CPU device into a NumPy view, which JAX splits faster."""
    if not isinstance(leaf, jax.Array) or is_traced(leaf) or is_key(leaf) or leaf.weak_type:
        return leaf
    devices: set[Any] = leaf.sharding.device_set
    return np.asarray(leaf) if [device.platform for device in devices] == ["cpu"] else leaf


def abstract_batch(part: PyTree, mesh: Mesh, num_workers: int = 1) -> PyTree:
    """The types and shardings of the whole batch, of which each worker has such a `part`."""

    def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        is_joined = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        shape = (
            leaf.shape
            if is_joined or not leaf.shape
            else (num_workers * leaf.shape[0], *leaf.shape[1:])
        )
        return jax.ShapeDtypeStruct(shape, dtype, sharding=_sharding(shape, mesh, num_workers))

    return jax.tree.map(abstract, part)


def _sharding(shape: tuple[int, ...], mesh: Mesh, num_workers: int = 1) -> NamedSharding:
    """Splits the first axis over the devices if they divide it, and else over the workers."""
    if shape and shape[0] % mesh.size == 0:
        return split(mesh)
    if not shape or num_workers == 1:
        return replicated(mesh)
    by_worker = Mesh(mesh.devices.reshape(num_workers, -1), ("workers", "own"), mesh.axis_types * 2)
    return NamedSharding(by_worker, PartitionSpec("workers"))


def batch_signature(part: PyTree) -> dict[str, str]:
    """What the workers' parts must have in common: types, and the values of scalars."""
    signature = type_signature("batch", jax.tree.map(as_typed_array, part))
    for name, leaf in by_name(part).items():
        if leaf.ndim == 0:
            signature[f"the scalar batch{name}"] = str(plain_data(leaf).tolist())
    return signature


def join_parts(part: PyTree, mesh: Mesh) -> PyTree:
    """The batch that is all workers' parts, one after another along the first axis."""
    num_workers = mesh.size // len(mesh.local_devices)

    def join(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:  # Joined by the caller.
            return leaf
        if is_key(leaf):
            data = np.asarray(jax.random.key_data(leaf))
            joined = join(data) if leaf.ndim else from_local(replicated(mesh), data, data.shape)
            return jax.random.wrap_key_data(joined, impl=jax.random.key_impl(leaf))
        leaf = np.asarray(as_typed_array(leaf))
        shape = (num_workers * len(leaf), *leaf.shape[1:]) if leaf.ndim else ()
        return from_local(_sharding(shape, mesh, num_workers), leaf, shape)

    from_local = jax.make_array_from_process_local_data
    return jax.tree.map(join, part)


def spread(batch: PyTree, mesh: Mesh) -> PyTree:
    """Inside `jit`, splits the work on a batch over the devices even if it does not divide."""
    return jax.tree.map(lambda x: constrained(x, split(mesh)) if x.ndim else x, batch)


def cut_into_parts(batch: PyTree, mesh: Mesh) -> tuple[PyTree, PyTree]:
    """Gives each array a first axis over the devices. Returns the batch and its `vmap` axes."""
    sizes = {len(leaf) for leaf in jax.tree.leaves(batch) if leaf.ndim}
    if mesh.size > 1 and (len(sizes) > 1 or any(size % mesh.size for size in sizes)):
        raise ValueError(
            f"With compression or a custom store each of the {mesh.size} devices takes an equal "
            f"part of the batch, but its arrays have the lengths {sorted(sizes)}. Give them one "
            f"length that is a multiple of {mesh.size}."
        )

    def cut(leaf: jax.Array) -> jax.Array:
        shape = (mesh.size, len(leaf) // mesh.size, *leaf.shape[1:]) if leaf.ndim else ()
        return leaf.reshape(shape)

    axes = jax.tree.map(lambda x: 0 if x.ndim else None, batch)
    return spread(jax.tree.map(cut, batch), mesh), axes
