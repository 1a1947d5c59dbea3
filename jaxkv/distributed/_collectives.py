"""Sums, gathers and exchanges over the workers, of values that each holds by itself."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkv.core import KVStoreError, PyTree, as_bytes, as_typed_array, is_key
from jaxkv.core.tracing import ProgramCache, is_traced

from ._chunks import aligned, capacity_for, chunk_bounds, chunk_bytes
from ._connection import Connection
from ._group import Signature, type_signature
from ._meshes import AXIS, joined_blocks, mesh_over, replicated, split
from ._sync_group import SyncGroup

SMALL_BYTES = 32 * 1024  # Up to this size, data rides along with the note of a rendezvous.

_programs: ProgramCache[jax.stages.Compiled] = ProgramCache()


def all_gather(
    group: SyncGroup,
    call: str,
    signature: Signature,
    arrays: Sequence[np.ndarray],
    avoids_devices: bool = False,
) -> list[list[np.ndarray]]:
    """Returns, after a rendezvous, each worker's `arrays`, whose first axes may differ in length.

    With `avoids_devices` all rides along with the note, so that a running program may call this.
    """
    lengths = np.array([len(array) for array in arrays], np.int64)
    pieces = [_padded_bytes(array) for array in arrays]
    size = sum(map(len, pieces))
    # Gloo would use TCP too, but only after a second exchange and with padding.
    has_no_better_way = group.connection.links is not None and jax.default_backend() == "cpu"
    is_inline = avoids_devices or size <= SMALL_BYTES or has_no_better_way
    notes = group.share(call, signature, [lengths, *pieces] if is_inline else [lengths])
    all_lengths = [np.frombuffer(note, np.int64, len(arrays)).tolist() for note in notes]
    bounds = [_bounds(arrays, own) for own in all_lengths]
    contents: Any = [np.frombuffer(note, np.uint8, offset=lengths.nbytes) for note in notes]
    if any(len(content) < own[-1] for content, own in zip(contents, bounds, strict=True)):
        # This program is quick to compile, and its padding travels.
        block = aligned((capacity_for(max(own[-1] for own in bounds), 0, 16),), np.uint8)
        np.concatenate(pieces, out=block[:size])
        block[size:] = 0
        contents = np.asarray(_run(group, "gather", block.view(np.uint32))).view(np.uint8)
    return [
        [
            np.ndarray((length, *like.shape[1:]), like.dtype, content, offset=start)
            for like, length, start in zip(arrays, own_lengths, starts, strict=False)
        ]
        for content, own_lengths, starts in zip(contents, all_lengths, bounds, strict=True)
    ]


def all_to_all(group: SyncGroup, call: str, sent: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Sends each worker its arrays. Returns the bytes of those for this one, by rank."""
    none = np.zeros(0, np.uint8)
    outgoing = [np.concatenate([none, *map(as_bytes, arrays)]) for arrays in sent]
    kept, outgoing[group.rank] = outgoing[group.rank], none
    own = np.array(list(map(len, outgoing)), np.int64)
    notes = group.share(call, {}, [own, *outgoing] if own.sum() <= SMALL_BYTES else [own])
    sizes = np.array([np.frombuffer(note, np.int64, group.size) for note in notes])
    if sizes.sum(axis=1).max() <= SMALL_BYTES:
        starts = own.nbytes + sizes[:, : group.rank].sum(axis=1)
        incoming = [[np.frombuffer(x, np.uint8)[at:]] for x, at in zip(notes, starts, strict=True)]
    else:
        # All blocks are padded to the longest, so turns keep the memory bounded.
        width = capacity_for(min(int(sizes.max()), 2 * chunk_bytes() // group.size), 0, 16)
        incoming = [[none] for _ in notes]
        for start in range(0, sizes.max(), width):
            block = aligned((group.size, width), np.uint8)
            for row, content in zip(block, outgoing, strict=True):
                part = content[start : start + width]
                row[: len(part)], row[len(part) :] = part, 0
            rows = np.asarray(_run(group, "swap", block.view(np.uint32))).view(np.uint8)
            for parts, row, size in zip(incoming, rows, sizes[:, group.rank], strict=True):
                parts += [row] * int(start < size)
    received = [
        (np.concatenate(parts[1:]) if len(parts) > 2 else parts[-1])[:size]
        for parts, size in zip(incoming, sizes[:, group.rank], strict=True)
    ]
    received[group.rank] = kept
    return np.concatenate(received)


def all_sum(group: SyncGroup, value: jax.Array | np.ndarray) -> jax.Array:
    """The sum of each worker's `value`, of rank 1 or more. All have agreed on its shape."""
    return _run(group, "sum", value)


def from_rank_0(group: SyncGroup, call: str, name: str, tree: PyTree) -> PyTree:
    """Rank 0's arrays, once all workers have shown the same names, shapes and dtypes."""
    if is_traced(tree):
        raise KVStoreError(f"{call} takes its values from rank 0. Call it outside `jit`.")
    tree = jax.tree.map(as_typed_array, tree)
    group.rendezvous(call, type_signature(name, tree))
    return jax.tree.map(lambda leaf: _from_first(group, leaf), tree)


@contextlib.contextmanager
def compiling_alike(mesh: Mesh) -> Iterator[None]:
    """Makes all workers compile identical programs, or their collectives would hang on CPUs.

    Programs would otherwise differ by the source lines that called them, and by whether they come
    from JAX's compilation cache, where only rank 0 finds them.
    """
    alike = {
        "jax_traceback_in_locations_limit": 0,
        "jax_persistent_cache_min_compile_time_secs": float("inf"),
    }
    usual = {name: getattr(jax.config, name) for name in alike}
    try:
        for name, value in alike.items() if mesh.devices.flat[0].platform == "cpu" else ():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in usual.items():
            jax.config.update(name, value)


def _from_first(group: SyncGroup, value: Any) -> Any:
    """Rank 0's `value`, on the host unless it is a random key. All have agreed on its type."""
    if is_key(value):
        data = _from_first(group, jax.random.key_data(value))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    if value.ndim == 0:
        return _from_first(group, np.asarray(value)[None]).reshape(())
    rows = np.zeros((0, *value.shape[1:]), value.dtype) if group.rank else np.asarray(value)
    chunks = (
        all_gather(group, group.connection.call, {}, [rows[start:stop]])[0][0]
        for start, stop in chunk_bounds(value)
    )
    return np.concatenate(list(chunks))


def _padded_bytes(array: np.ndarray) -> np.ndarray:
    content = as_bytes(array)
    missing = -len(content) % 8
    return np.append(content, np.zeros(missing, np.uint8)) if missing else content


def _bounds(arrays: Sequence[np.ndarray], lengths: Sequence[int]) -> list[int]:
    """Where each array starts in a worker's bytes, and where they end."""
    sizes = (
        length * like.itemsize * math.prod(like.shape[1:])
        for like, length in zip(arrays, lengths, strict=True)
    )
    return [0, *itertools.accumulate(size + -size % 8 for size in sizes)]


def _run(group: SyncGroup, operation: str, block: Any) -> jax.Array:
    mesh = _one_device_each(group.connection)
    blocks = joined_blocks([jax.device_put(block, mesh.local_devices[0])], mesh)
    make = functools.partial(_compiled, mesh, operation, blocks.shape, blocks.dtype)
    program = _programs.get((mesh, operation, blocks.dtype), blocks.shape, make, None)
    return group.wait(lambda: program(blocks).addressable_data(0).block_until_ready())


@functools.cache
def _one_device_each(connection: Connection) -> Mesh:
    by_process = {device.process_index: device for device in reversed(jax.devices())}
    return mesh_over([by_process[process] for process in connection.processes])


def _compiled(
    mesh: Mesh, operation: str, shape: tuple[int, ...], dtype: np.dtype
) -> jax.stages.Compiled:
    swap = functools.partial(jax.lax.all_to_all, split_axis=0, concat_axis=0, tiled=True)
    collective: Any = {"sum": jax.lax.psum, "gather": jax.lax.all_gather, "swap": swap}[operation]
    on_each = jax.shard_map(
        lambda block: collective(block, AXIS),
        mesh=mesh,
        in_specs=split(mesh).spec,
        out_specs=(split if operation == "swap" else replicated)(mesh).spec,
        check_vma=False,
    )
    blocks = jax.ShapeDtypeStruct(shape, dtype, sharding=split(mesh))
    with compiling_alike(mesh):
        return jax.jit(on_each).lower(blocks).compile()
