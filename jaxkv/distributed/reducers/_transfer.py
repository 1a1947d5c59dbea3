"""Moving concrete values between devices.

`jax.device_put` spends more time in Python than a whole push, above all on a RowSparse's ids. CPU
devices share the host's memory, so between them a value goes as a NumPy view into a compiled call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jaxkv.core.tracing import is_traced
from jaxkv.sparse import Gradient, RowSparse, is_row_sparse

from ._host_rows import HostRows


def sharding_of(value: Any) -> Sharding | None:
    """Where an array, a RowSparse or a template lies; None if it is traced or on the host."""
    array = value.values if isinstance(value, RowSparse) else value
    return None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)


def place_of(value: Any) -> Any:
    """The sharding of a whole copy on each device that holds any of `value`."""
    sharding = sharding_of(value)
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding


def send(value: Any, place: Sharding) -> Any:
    """Makes `value` a fit argument for a compiled call at `place`, which must `receive` it."""
    source = place_of(value)
    if source is None or source == place:
        return value
    if not (_is_one_cpu(source) and _is_one_cpu(place)):
        return jax.device_put(value, place)
    return HostRows.of(value) if isinstance(value, RowSparse) else np.asarray(value)


def receive(sent: Any) -> Gradient:
    """The value that `send` was given."""
    return sent.as_row_sparse() if isinstance(sent, HostRows) else sent


def outgoing(values: Sequence[Any], residual: Any) -> list[Any]:
    """Concrete values from any devices, ready to be made into a message for another process."""
    is_summed = residual is not None or sum(not is_row_sparse(x) for x in values) > 1
    place = place_of(residual) or make_single_device_sharding(jax.local_devices()[0])
    return [
        HostRows.of(x) if is_row_sparse(x) else send(x, place) if is_summed else x for x in values
    ]


def moved(value: Any, target: Sharding) -> Any:
    """A concrete value, laid out as `target`."""
    if sharding_of(value) == target:
        return value
    if _is_one_cpu(sharding_of(value)) and _is_one_cpu(target):
        return _receiver(target)(send(value, target))
    return jax.device_put(value, target)


def rows_at(ids: np.ndarray, values: Any, shape: tuple[int, ...], place: Any) -> Any:
    """Builds a RowSparse at `place`, which costs less than moving one there."""
    if is_traced(values):
        return RowSparse(ids, values, shape)
    return _builder(place)(ids, send(values, place), shape)


def _is_one_cpu(sharding: Sharding | None) -> bool:
    """Whether `sharding` is that of a single CPU device."""
    if sharding is None or isinstance(sharding, NamedSharding) or sharding.num_devices > 1:
        return False
    device: Any = next(iter(sharding.device_set))
    return device.platform == "cpu"


@functools.cache
def _builder(place: Sharding) -> Callable[..., RowSparse]:
    return jax.jit(RowSparse, static_argnums=2, out_shardings=place)


@functools.cache
def _receiver(target: Sharding) -> Callable[[Any], Any]:
    return jax.jit(receive, out_shardings=target)
