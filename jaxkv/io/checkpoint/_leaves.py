"""How each kind of leaf travels to and from the host, and which saved arrays fit it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import is_key, plain_data
from jaxkv.distributed import placed_like
from jaxkv.distributed.streams import (
    ArrayStream,
    DeviceStream,
    HostLeaf,
    HostStream,
    SavedLeaf,
    to_host,
)
from jaxkv.io.storage import ArrayEntry

_NUMBER_KINDS: dict[type, Any] = {
    bool: jnp.bool_,
    int: jnp.integer,
    float: jnp.floating,
    complex: jnp.complexfloating,
}


class _NumpyLeaf(HostLeaf):
    """A NumPy array or scalar, or a Python number."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._array = np.asarray(value)
        self.shape, self.dtype = self._array.shape, self._array.dtype.newbyteorder("=")

    def to_host(self) -> np.ndarray:
        return self._array

    def from_host(self, saved: np.ndarray) -> Any:
        if type(self.value) in _NUMBER_KINDS:
            return saved.item()
        return saved[()] if isinstance(self.value, np.generic) else saved


class _StreamLeaf(SavedLeaf):
    """An array that a table keeps in its own way, such as in shards, in a file or on servers."""

    def __init__(self, stream: ArrayStream) -> None:
        self._stream, self.shape, self.dtype = stream, stream.shape, stream.dtype

    def stream(self) -> ArrayStream:
        return self._stream

    def restored(self, saved: ArrayStream) -> Any:
        return self._stream.filled(saved)


class _DeviceLeaf(HostLeaf):
    """A JAX array or a ShapeDtypeStruct. PRNG keys travel as their key data."""

    def __init__(self, value: jax.Array | jax.ShapeDtypeStruct, name: str) -> None:
        self.value, self._name = value, name
        self.is_abstract = isinstance(value, jax.ShapeDtypeStruct)
        data = jax.ShapeDtypeStruct(value.shape, value.dtype)
        data = jax.eval_shape(self._note_key_impl, data) if is_key(value) else data
        self.shape, self.dtype = data.shape, data.dtype

    def _note_key_impl(self, key: jax.Array) -> jax.Array:
        self._key_impl = jax.random.key_impl(key)  # It takes a tracer but no ShapeDtypeStruct.
        return jax.random.key_data(key)

    def to_host(self) -> np.ndarray:
        return to_host(plain_data(self._checked()))

    def stream(self) -> ArrayStream:
        return DeviceStream(self._checked()) if self._has_rows() else super().stream()

    def restored(self, saved: ArrayStream) -> jax.Array:
        if not self._has_rows():
            return super().restored(saved)
        is_grown = saved.shape != self.shape
        return DeviceStream(self._checked() if is_grown else self.value).filled(saved)

    def _has_rows(self) -> bool:
        return bool(self.shape) and not is_key(self.value)

    def _checked(self) -> jax.Array:
        value = self.value
        if not isinstance(value, jax.Array):
            raise TypeError(f"{self._name} is a ShapeDtypeStruct, which has no values to save.")
        if value.is_deleted():
            raise ValueError(
                f"{self._name} was deleted, probably by donating it to a step. Use the value "
                "that the step returned. For a trainer, `trainer.recover(state)` gives that."
            )
        return value

    def from_host(self, saved: np.ndarray) -> jax.Array:
        array = placed_like(saved, self.value)
        return jax.random.wrap_key_data(array, impl=self._key_impl) if is_key(self.value) else array


def as_saved_leaf(value: Any, name: str) -> SavedLeaf | None:
    """Returns how a leaf is saved, or None if it holds no data and comes from the template."""
    name = name or "The tree"
    if isinstance(value, SavedLeaf):
        return value
    if isinstance(value, ArrayStream):
        return _StreamLeaf(value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced. Call save and restore outside jit, grad and vmap.")
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return _DeviceLeaf(value, name)
    if isinstance(value, np.ndarray | np.generic) or type(value) in _NUMBER_KINDS:
        leaf = _NumpyLeaf(value)
        if np.asarray(value).dtype.hasobject or leaf.dtype.names or np.ma.isMaskedArray(value):
            raise TypeError(
                f"{name} holds Python objects, records, a mask or an integer beyond 64 bits, which "
                "a checkpoint cannot store. Convert it to plain arrays."
            )
        return leaf
    return None


def entry_of(leaf: SavedLeaf, shape: tuple[int, ...], piece: tuple[int, ...]) -> ArrayEntry:
    """What the index says of a leaf, as yet without checksums."""
    weak = is_number(leaf) or (isinstance(leaf, _DeviceLeaf) and _is_weak(leaf.value))
    return ArrayEntry(shape, _dtype_name(leaf), weak, leaf.optional, piece, [])


def dtype_difference(entry: ArrayEntry, leaf: SavedLeaf) -> str | None:
    """Says why a saved array's dtype does not fit a leaf of the template, if it does not."""
    if entry.dtype != _dtype_name(leaf) and not _converts(entry, leaf):
        return f"saved as {entry.dtype}, but the template has {_dtype_name(leaf)}"
    if isinstance(leaf, _DeviceLeaf) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        return f"{leaf.dtype} needs jax_enable_x64, or a NumPy array in the template"
    return None


def restored(leaf: SavedLeaf, entry: ArrayEntry, saved: ArrayStream) -> Any:
    """Returns what replaces a leaf of the template, given a saved array that fits it."""
    if saved.dtype != leaf.dtype and not is_number(leaf):
        # Unlike astype, this refuses to wrap around.
        value = leaf.restored(HostStream(np.array(saved.to_host().item(), leaf.dtype)))
    else:
        value = leaf.restored(saved)
    return _weakly_typed(value) if entry.weak and isinstance(leaf, _DeviceLeaf) else value


def _converts(entry: ArrayEntry, leaf: SavedLeaf) -> bool:
    """Whether a Python number meets a scalar of its kind, as when jit made a counter an array."""
    if entry.shape or not (entry.weak or is_number(leaf)):
        return False
    return any(
        jnp.issubdtype(np.dtype(entry.dtype), kind) and jnp.issubdtype(leaf.dtype, kind)
        for kind in _NUMBER_KINDS.values()
    )


def is_number(leaf: SavedLeaf) -> bool:
    """Whether a leaf is a Python number."""
    return isinstance(leaf, _NumpyLeaf) and type(leaf.value) in _NUMBER_KINDS


def _is_weak(value: Any) -> bool:
    return bool(getattr(value, "weak_type", False))  # Arrays of keys lack the attribute.


def _dtype_name(leaf: SavedLeaf) -> str:
    if isinstance(leaf, _DeviceLeaf) and is_key(leaf.value):
        return str(leaf.value.dtype)
    return str(np.dtype(leaf.dtype))


def _weakly_typed(array: jax.Array) -> jax.Array:
    """Returns `array` typed like a Python number, if its dtype is the one such a number gets.

    A weak float32 times a bfloat16 is a bfloat16, so losing this would change a resumed run.
    """
    number = np.zeros((), array.dtype).item()
    return _like_numbers(number, array) if jnp.result_type(number) == array.dtype else array


@functools.partial(jax.jit, donate_argnums=1)
def _like_numbers(number: Any, array: jax.Array) -> jax.Array:
    return jnp.vectorize(lambda value: jax.lax.full_like(number, value))(array)
