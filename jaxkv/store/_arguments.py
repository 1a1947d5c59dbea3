"""Reading and checking the keys and values given to a store."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import AnyArray, KVStoreError, PyTree, Shaped, is_float
from jaxkv.sparse import RowSparse, as_flat, entries, refuse_masked, refuse_wide_integers
from jaxkv.tables import Policy

from ._base import Key, Values


def is_list(value: object) -> bool:
    """Whether an argument holds several keys, values or templates."""
    return isinstance(value, list | tuple)


def as_keys(key: Any, known: Collection[Key]) -> list[Key]:
    """Returns one key or several as a list, all of the same type as the `known` ones."""
    keys = [_as_key(one) for one in (key if is_list(key) else [key])]
    for one in keys:
        first = next(iter(known or keys))
        if type(one) is not type(first):
            raise KVStoreError(
                f"The key {one!r} cannot share a store with the key {first!r}: a store's keys "
                "are all ints or all strings. Use one kind."
            )
    return keys


def known_keys(key: Any, known: Collection[Key]) -> list[Key]:
    """As `as_keys`, for keys that must be among the `known` ones."""
    keys = as_keys(key, known)
    for one in keys:
        if one not in known:
            raise KVStoreError(
                f"The store has no key {one!r}; its keys are {list(known)}. Add it first, and keep "
                f"the store that is returned: `kv = kv.init({one!r}, value)`."
            )
    return keys


def one_per_key(key: Any, argument: Any, name: str) -> list[Any]:
    """Splits an argument that follows `key`, which is one key or a list of them."""
    if not is_list(key):
        return [argument]
    if not is_list(argument) or len(argument) != len(key):
        found = f"a list of {len(argument)}" if is_list(argument) else type(argument).__name__
        raise KVStoreError(
            f"With a list of {len(key)} keys, `{name}` must be a list with one entry for each, "
            f"but got {found}."
        )
    return list(argument)


def as_values(key: Key, value: Any) -> list[AnyArray | RowSparse]:
    """Returns one value, or one for each device, as a list of arrays and RowSparse."""
    values = [_as_value(key, one) for one in (value if is_list(value) else [value])]
    if not values:
        raise KVStoreError(f"Got an empty list for the key {key!r}. Give at least one value.")
    return values


def initial_values(key: Any, value: Values, known: Collection[Key]) -> dict[Key, Any]:
    """The checked arguments of `init`: one value for each new key."""
    values: dict[Key, Any] = {}
    for one, given in zip(as_keys(key, known), one_per_key(key, value, "value"), strict=True):
        if one in known or one in values:
            raise KVStoreError(f"The key {one!r} is already in the store. Change it with `push`.")
        values[one], *others = as_values(one, given)
        if others:
            raise KVStoreError(
                f"A key starts from one array, but {one!r} got a list of {len(others) + 1}. "
                "Pass one device's copy, or make an array of the list with `jnp.asarray`."
            )
    return values


def pushed_values(
    key: Any, value: Values, stored: Mapping[Key, Any], policy: Policy
) -> dict[Key, list[AnyArray | RowSparse]]:
    """The checked arguments of `push`: int keys in ascending order, strings in that of `init`."""
    values: dict[Key, list[Any]] = {}
    keys = known_keys(key, stored)
    for one, given in zip(keys, one_per_key(key, value, "value"), strict=True):
        like = stored[one].value
        if policy.optimizer is not None and not is_float(like):
            raise KVStoreError(
                f"The key {one!r} holds {like.dtype}, which an optimizer cannot train. Keep it in "
                "a store without one."
            )
        for part in as_values(one, given):
            check_shape(one, part, like, "value")
            check_dtype(one, part, like, policy.takes_gradients)
            values.setdefault(one, []).append(part)
    if len(values) < 2:
        return values
    order = sorted(values) if isinstance(keys[0], int) else stored
    return {one: values[one] for one in order if one in values}


def pull_requests(key: Any, out: PyTree, known: Collection[Key]) -> list[tuple[Key, PyTree]]:
    """The checked arguments of `pull`: each key with its templates."""
    keys = known_keys(key, known)
    outs = [None] * len(keys) if out is None else one_per_key(key, out, "out")
    return list(zip(keys, outs, strict=True))


def ids_per_key(key: Any, row_ids: Any) -> list[Any]:
    """The `row_ids` of `row_sparse_pull`, for each key."""
    if is_list(key) and holds_id_arrays(row_ids, nested_lists_count=True):
        return one_per_key(key, row_ids, "row_ids")
    return [row_ids] * (len(key) if is_list(key) else 1)


def holds_id_arrays(row_ids: Any, nested_lists_count: bool) -> bool:
    """Whether `row_ids` is a list of several arrays of ids, and not itself the ids."""
    return (
        is_list(row_ids)
        and len(row_ids) > 0
        and all(nested_lists_count if is_list(ids) else np.ndim(ids) > 0 for ids in row_ids)
    )


def residual_count(num_devices: int | None) -> int:
    """The checked `num_devices` of `set_gradient_compression`."""
    num_devices = jax.local_device_count() if num_devices is None else num_devices
    if not isinstance(num_devices, int) or num_devices < 1:
        raise KVStoreError(f"num_devices must be a positive int, but got {num_devices!r}.")
    return num_devices


def check_shape(key: Key, value: Any, stored: Shaped, name: str) -> None:
    """Refuses a value or template whose shape is not the key's."""
    if value.shape != stored.shape:
        raise KVStoreError(
            f"The key {key!r} has shape {stored.shape}, but `{name}` has shape {value.shape}. "
            "They must be equal. Values from several devices go in a list, not in one stacked "
            "array, and a store that `pmap` stacked is used inside `pmap`."
        )


def check_dtype(key: Key, value: Any, stored: Shaped, is_gradient: bool) -> None:
    """Refuses a pushed value of another type than the key's. A gradient may be any float."""
    if value.dtype == stored.dtype or (is_gradient and is_float(value) and is_float(stored)):
        return
    raise KVStoreError(
        f"The key {key!r} holds {stored.dtype}, but the pushed value is {value.dtype}. Cast it "
        f"with `.astype('{stored.dtype}')`."
    )


def _as_key(key: object) -> Key:
    if isinstance(key, str):
        return str.__str__(key)  # Plain, also for NumPy's strings and for enums.
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    raise KVStoreError(f"A key must be a Python int or str, but got {key!r}.")


def _as_value(key: Key, value: Any) -> AnyArray | RowSparse:
    if isinstance(value, RowSparse):
        if value.values.ndim != len(value.shape):
            try:
                entries(as_flat(value))
            except ValueError as error:
                raise KVStoreError(str(error)) from None
    elif not isinstance(value, jax.Array):
        value = _from_host(key, value)
    if value.dtype == bool:
        raise KVStoreError(f"The value for the key {key!r} is boolean. Cast it to a number type.")
    return value


def _from_host(key: Key, value: Any) -> np.ndarray:
    array = None if is_list(value) else np.asarray(value)
    if array is None or not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
        raise KVStoreError(
            f"A value for the key {key!r} must be an array of numbers or a RowSparse, but got "
            f"{type(value).__name__}. Give each array of a pytree its own key."
        )
    try:
        refuse_masked(value, f"The value for the key {key!r}")
        if array.dtype.kind in "iu":
            refuse_wide_integers(array, f"The value for the key {key!r}")
    except ValueError as error:
        raise KVStoreError(str(error)) from None
    # A copy, since JAX may read a NumPy array's own memory after the call has returned.
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
