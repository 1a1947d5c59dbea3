"""Copying an array from the host to the devices that hold another array."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from jaxkv.core import Shaped


def placed_like(host: np.ndarray, like: Shaped) -> jax.Array:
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
def placing_like(like: Shaped) -> Iterator[Sharding | None]:
    """Gives the sharding for an array like this one. With None, it goes to the default device."""
    sharding = getattr(like, "sharding", None)
    if isinstance(like, jax.Array) and not like.committed and len(like.sharding.device_set) == 1:
        # Committed to one device, it could no longer meet arrays on a mesh under jit.
        with jax.default_device(*like.sharding.device_set):
            yield None
    else:
        yield sharding


def copy_to(host: np.ndarray, sharding: Sharding | None) -> jax.Array:
    """Returns a device array that shares no memory with `host`."""
    # A CPU device may adopt NumPy's memory. Donation cannot reuse such a buffer, and replicas
    # would share it, so the device copies it. Waiting keeps one such spare alive at a time.
    adopted = jax.device_put(host, sharding)
    return jax.device_put(adopted, may_alias=False).block_until_ready()
