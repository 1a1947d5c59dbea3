"""Pushes made outside any transformation, where values lie on devices of their own."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jaxkv.core.tracing import ProgramCache, fresh_jit, is_tracing
from jaxkv.distributed import meshes, split
from jaxkv.distributed.reducers import (
    Compression,
    LocalReducer,
    MeshReducer,
    Stacked,
    place_of,
    receive,
    send,
)
from jaxkv.tables import Policy

from ._backend import KeyRecord, Records, StoreSettings, pushed
from ._base import Key

_SMALL_BYTES = 2**18


def push_eagerly(
    settings: StoreSettings, records: Records, values: dict[Key, list[Any]]
) -> Records:
    """Brings the values to their keys, and updates the keys of each place in one call."""
    policy, donate = settings.policy, settings.donate
    calls, residuals = _calls(settings, records, values)
    programs = [_program(settings, *call) for call in calls]
    if donate:  # Any error must come before the first buffer is given up.
        for program, call in zip(programs[1:], calls[1:], strict=True):
            program.trace(policy, *call)
    updated = {
        key: _split_as(records[key].value, record)
        for run, call in zip(programs, calls, strict=True)
        for key, record in zip(call[0], run(policy, *call), strict=True)
    }
    return updated | {key: updated[key]._replace(residual=x) for key, x in residuals.items()}


def is_compiled(settings: StoreSettings) -> bool:
    """Whether an eager push is one program. An updater may count, or read variables that change."""
    return settings.policy.updater is None or settings.donate


def lower_push(settings: StoreSettings, records: Records, values: dict[Key, list[Any]]) -> None:
    """Builds the kernels of a push that `is_compiled`, and changes nothing."""
    for call in _calls(settings, records, values)[0]:
        _program(settings, *call).lower(settings.policy, *call)


def _calls(
    settings: StoreSettings, records: Records, values: dict[Key, list[Any]]
) -> tuple[list[tuple[Any, ...]], dict[Key, Any]]:
    """The keys, records and values of each place, and the residuals that stay on other devices."""
    policy = settings.policy
    by_place: dict[Sharding, list[tuple[Key, KeyRecord, list[Any]]]] = {}
    residuals = {}
    for key, parts in values.items():
        record = records[key]
        may_cross = record.residual is None or len(record.residual) == len(parts)
        devices = settings.type == "device" and may_cross and _one_device_each(parts)
        if devices and not is_tracing() and not _is_quicker_on_host(devices, parts[0], record):
            total, residual = _sum_across(devices, parts, policy, record)
            parts = [total]
            if residual is not None:  # It stays with the devices, so the rest goes to them all.
                record, residuals[key] = record._replace(residual=None), residual
                is_there = place_of(record.value) == place_of(total)
                record = record if is_there else jax.device_put(record, place_of(total))
        place = place_of(record.value)
        by_place.setdefault(place, []).append((key, record, [send(x, place) for x in parts]))
    return [tuple(zip(*group, strict=True)) for group in by_place.values()], residuals


@functools.cache
def collective_sum(devices: tuple[jax.Device, ...], compression: Compression | None) -> Any:
    """The program that sums values joined along their first axis, and gives any new residuals."""
    reducer = MeshReducer(compression, mesh=_mesh_over(devices))

    def sum_blocks(joined: jax.Array, residual: Any = None) -> tuple[Any, Any]:
        shape = (len(devices), -1, *joined.shape[1:]) if residual is None else residual.shape
        sums, residuals = reducer.reduce({0: Stacked(joined.reshape(shape))}, {0: residual})
        return sums[0].total(), residuals[0]

    return jax.jit(sum_blocks)


def _apply(policy: Policy, keys: tuple[Key, ...], records: Any, sent: Any) -> list[KeyRecord]:
    records, values = (dict(zip(keys, each, strict=True)) for each in (records, sent))
    return list(pushed(policy, LocalReducer(policy.compression), records, values).values())


def _apply_in_python(policy: Policy, keys: tuple[Key, ...], records: Any, sent: Any) -> Any:
    place = place_of(records[0].value)
    values = [[jax.device_put(receive(part), place) for part in parts] for parts in sent]
    return _apply(policy, keys, records, values)


def _program(
    settings: StoreSettings, keys: tuple[Key, ...], records: Sequence[KeyRecord], sent: Any
) -> Any:
    """What applies a push. Each number of sparse entries has a program of its own."""
    if not is_compiled(settings):
        return _apply_in_python
    policy, donate = settings.policy, settings.donate
    entries = tuple([x.values.shape for parts in sent for x in parts if hasattr(x, "values")])
    kind = tuple([record.value.shape for record in records]), len(entries)
    # An old value that the sum replaces is unused, yet decides the device and may give its memory.
    options = {"static_argnums": (0, 1), "keep_unused": True, "donate_argnums": (2,) * donate}
    return _programs_of(policy, donate, keys).get(
        kind, entries, lambda: fresh_jit(_apply, **options), "The rows of sparse pushes"
    )


@functools.lru_cache(maxsize=4096)
def _programs_of(policy: Policy, donate: bool, keys: tuple[Key, ...]) -> ProgramCache:
    """The cache of programs for these keys.

    A single cache for all keys would overflow if each key were pushed by itself.
    """
    return ProgramCache()


def _split_as(old: jax.Array, record: KeyRecord) -> KeyRecord:
    """Keeps a sharded value sharded, also when a whole sum has replaced it."""
    if old.sharding.is_fully_replicated:
        return record
    return record._replace(value=jax.device_put(record.value, old.sharding))


def _one_device_each(parts: Sequence[Any]) -> tuple[jax.Device, ...] | None:
    """The devices of two or more like dense arrays, if each has one to itself.

    Rows need no collective: they are only joined, and only the store's device needs them.
    """
    if len(parts) < 2 or not all(
        isinstance(part, jax.Array) and part.dtype == parts[0].dtype for part in parts
    ):
        return None
    devices = tuple(device for part in parts for device in part.sharding.device_set)
    is_one_each = len(devices) == len(set(devices)) == len(parts)
    is_one_platform = len({device.platform for device in devices}) == 1
    return devices if is_one_each and is_one_platform and parts[0].size else None


def _is_quicker_on_host(
    devices: tuple[jax.Device, ...], part: jax.Array, record: KeyRecord
) -> bool:
    """Whether to sum on the host, which beats a collective for small values on CPU devices."""
    is_small = record.residual is None and part.nbytes <= _SMALL_BYTES
    return is_small and devices[0].platform == "cpu"


_mesh_over = functools.cache(meshes.mesh_over)


def _sum_across(
    devices: tuple[jax.Device, ...], parts: list[jax.Array], policy: Policy, record: KeyRecord
) -> Any:
    """The sum of one value from each device, and the new residuals if there are any."""
    mesh = _mesh_over(devices)
    joined = meshes.joined_blocks(parts if parts[0].ndim else [x[None] for x in parts], mesh)
    if record.residual is not None:
        residual = jax.device_put(record.residual, split(mesh))
        return collective_sum(devices, policy.compression)(joined, residual)
    (total, _), place = collective_sum(devices, None)(joined), place_of(record.value)
    if total.sharding != place:
        nearest = next((i for i, device in enumerate(devices) if device in place.device_set), 0)
        total = total.addressable_data(nearest)
    return total if parts[0].ndim else total[0], None
