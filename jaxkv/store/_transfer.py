"""Moving concrete values between devices.

`jax.device_put` spends more time in Python than a whole push, above all on a RowSparse's ids. CPU
devices share the host's memory, so between them a value goes as a NumPy view into a compiled call.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxkv.sparse._row_sparse import RowSparse
from jaxkv.store._host_rows import HostRows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _RowLeaves:
    """The leaves of a RowSparse as NumPy arrays."""

    id_words: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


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
    if not isinstance(value, RowSparse):
        return np.asarray(value)
    sealed_ids, values = jax.tree.leaves(value)
    words = _id_words(sealed_ids)
    if isinstance(words, jax.core.Tracer):  # A constant that an enclosing `jit` closes over.
        return value
    return _RowLeaves(np.asarray(words), np.asarray(values), value.shape)


def receive(sent: Any) -> Any:
    """The value that `send` was given."""
    if isinstance(sent, HostRows):
        return sent.as_row_sparse()
    if not isinstance(sent, _RowLeaves):
        return sent
    sealed_ids = jax.random.wrap_key_data(jnp.asarray(sent.id_words), impl="threefry2x32")
    return RowSparse.tree_unflatten(sent.shape, (sealed_ids, jnp.asarray(sent.values)))


def moved(value: Any, target: Sharding) -> Any:
    """A concrete value, laid out as `target`."""
    if sharding_of(value) == target:
        return value
    if _is_one_cpu(sharding_of(value)) and _is_one_cpu(target):
        return _receiver(target)(send(value, target))
    return jax.device_put(value, target)


def rows_at(ids: np.ndarray, values: Any, shape: tuple[int, ...], place: Any) -> Any:
    """Builds a RowSparse at `place`, which costs less than moving one there."""
    return _builder(place)(ids, send(values, place), shape)


def _is_one_cpu(sharding: Sharding | None) -> bool:
    """Whether `sharding` is that of a single CPU device."""
    if sharding is None or isinstance(sharding, NamedSharding) or sharding.num_devices > 1:
        return False
    device: Any = next(iter(sharding.device_set))
    return device.platform == "cpu"


_id_words = jax.jit(jax.random.key_data)


@functools.cache
def _builder(place: Sharding) -> Callable[..., RowSparse]:
    return jax.jit(RowSparse, static_argnums=2, out_shardings=place)


@functools.cache
def _receiver(target: Sharding) -> Callable[[Any], Any]:
    return jax.jit(receive, out_shardings=target)
