"""Moving arrays between the host and devices, one shard at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from ._collectives import chunks_from
from ._sync_group import joined


def to_host(array: Any) -> np.ndarray:
    """Returns an array's values on the host. If it is split over workers, all must call this."""
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    if array.is_fully_replicated:
        return np.asarray(array.addressable_data(0))
    # np.asarray would keep its copy alive for as long as the array lives.
    host = np.empty(array.shape, array.dtype)
    for index, part in _parts_of(array):
        host[index] = part
    return host


def _parts_of(array: jax.Array) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """Yields every part of a split array once, in order, with its place in the whole."""
    own = {shard.device: shard.data for shard in array.addressable_shards}
    holders: dict[tuple[int, ...], Any] = {
        tuple(axis.start or 0 for axis in index): (index, device)
        for device, index in array.sharding.devices_indices_map(array.shape).items()
    }
    like = jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)
    for corner in sorted(holders):
        (index, device), start = holders[corner], corner[0]
        if array.is_fully_addressable:
            yield index, np.asarray(own[device])
            continue
        rank = joined().connection.processes.index(device.process_index)
        for chunk in chunks_from(joined(), rank, own.get(device), like):
            yield (slice(start, start + len(chunk)), *index[1:]), chunk
            start += len(chunk)


def placed_like(host: np.ndarray, like: Any) -> jax.Array:
    """Returns `host` with the sharding of `like`. It may have more axes, which stay whole."""
    with placing_like(like) as sharding:
        if sharding is None:
            return copy_to(host, None)
    kind = sharding.memory_kind
    shards = [
        copy_to(host[index], make_single_device_sharding(device, memory_kind=kind))
        for device, index in sharding.addressable_devices_indices_map(host.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(host.shape, sharding, shards)


@contextlib.contextmanager
def placing_like(like: Any) -> Iterator[Sharding | None]:
    """Gives the sharding for an array like this one. With None, it goes to the default device."""
    sharding = getattr(like, "sharding", None)
    if isinstance(like, jax.Array) and not like.committed and len(like.sharding.device_set) == 1:
        # Committed to one device, it could no longer meet arrays on a mesh under jit.
        with jax.default_device(*like.sharding.device_set):
            yield None
    else:
        yield sharding


def copy_to(host: np.ndarray, sharding: Sharding | None) -> jax.Array:
    # A CPU device may adopt NumPy's memory. Donation cannot reuse such a buffer, and replicas
    # would share it, so the device copies it. Waiting keeps one such spare alive at a time.
    adopted = jax.device_put(host, sharding)
    return jax.device_put(adopted, may_alias=False).block_until_ready()
