"""Pushes made outside any transformation, where values lie on devices of their own."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxkv.store._base import Key
from jaxkv.store._compression import Compression
from jaxkv.store._program_cache import ProgramCache, fresh_jit
from jaxkv.store._reduce import sum_over_axis
from jaxkv.store._transfer import place_of, receive, send
from jaxkv.store._update import Policy, Push, Record, apply_pushes

_AXIS = "devices"
_constant = jax.jit(lambda: 0)


def push_eagerly(
    policy: Policy,
    records: dict[Key, Record],
    values: dict[Key, list[Any]],
    use_collectives: bool,
    donate: bool,
) -> dict[Key, Record]:
    """Brings the values to their keys, and updates the keys of each place in one call."""
    by_place: dict[Sharding, list[tuple[Push, Record, list[Any]]]] = {}
    for key, parts in values.items():
        push, record = Push(key), records[key]
        if use_collectives and (devices := _one_device_each(parts)) and not is_tracing():
            if policy.compression is None or record.residual is None:
                parts = [_sum_across(devices, parts, place_of(record.value))]
            elif len(record.residual) == len(parts):
                total, record = _compressed_sum_across(devices, parts, policy.compression, record)
                push, parts = Push(key, is_decoded=True), [total]
        place = place_of(record.value)
        by_place.setdefault(place, []).append((push, record, [send(x, place) for x in parts]))

    calls = [tuple(zip(*group, strict=True)) for group in by_place.values()]
    programs = [_program(policy, donate, *call) for call in calls]
    if donate:  # Any error must come before the first buffer is given up.
        for program, call in zip(programs[1:], calls[1:], strict=True):
            program.trace(policy, *call)
    return {
        push.key: _split_as(records[push.key].value, record)
        for run, call in zip(programs, calls, strict=True)
        for push, record in zip(call[0], run(policy, *call), strict=True)
    }


@functools.cache
def collective_sum(devices: tuple[Any, ...], compression: Compression | None) -> Any:
    """The program that sums one block from each device, of values joined along their first axis.

    With compression it also takes and returns the residuals.
    """
    split, whole = PartitionSpec(_AXIS), PartitionSpec()
    over_devices = functools.partial(jax.shard_map, mesh=_split_over(devices).mesh, in_specs=split)
    if compression is None:
        return jax.jit(over_devices(lambda block: sum_over_axis(block, _AXIS), out_specs=whole))

    def compressed(block: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        total, left_over = compression.allreduce(
            block.reshape(residual.shape[1:]), residual[0], _AXIS
        )
        return total, left_over[None]

    return jax.jit(over_devices(compressed, out_specs=(whole, split)))


def _apply_sent(
    policy: Policy, pushes: tuple[Push, ...], records: Sequence[Record], sent: Sequence[list[Any]]
) -> list[Record]:
    return apply_pushes(policy, pushes, records, [list(map(receive, parts)) for parts in sent])


def _apply_in_python(
    policy: Policy, pushes: tuple[Push, ...], records: Sequence[Record], sent: Sequence[list[Any]]
) -> list[Record]:
    """For an updater, which may keep count or read variables that change."""
    place = place_of(records[0].value)
    values = [[jax.device_put(receive(part), place) for part in parts] for parts in sent]
    return apply_pushes(policy, pushes, records, values)


def _program(
    policy: Policy,
    donate: bool,
    pushes: tuple[Push, ...],
    records: Sequence[Record],
    sent: Sequence[list[Any]],
) -> Any:
    """What applies a push. Each number of sparse entries has a program of its own."""
    if policy.updater is not None and not donate:
        return _apply_in_python
    entries = tuple([x.values.shape for parts in sent for x in parts if hasattr(x, "values")])
    kind = tuple([record.value.shape for record in records]), len(entries)
    # An old value that the sum replaces is unused, yet decides the device and may give its memory.
    options = {"static_argnums": (0, 1), "keep_unused": True, "donate_argnums": (2,) * donate}
    return _programs_of(policy, donate, pushes).get(
        kind, entries, lambda: fresh_jit(_apply_sent, **options), "The rows of sparse pushes"
    )


@functools.lru_cache(maxsize=4096)
def _programs_of(policy: Policy, donate: bool, pushes: tuple[Push, ...]) -> ProgramCache:
    """One cache for all keys would be too small for a model that pushes each by itself."""
    return ProgramCache()


def _split_as(old: jax.Array, record: Record) -> Record:
    """Keeps a sharded value sharded, also when a whole sum has replaced it."""
    if old.sharding.is_fully_replicated:
        return record
    return record._replace(value=jax.device_put(record.value, old.sharding))


def is_tracing() -> bool:
    """Whether this is inside `jit` after all, with nothing but constants to work on."""
    return isinstance(_constant(), jax.core.Tracer)


def _one_device_each(parts: Sequence[Any]) -> tuple[Any, ...] | None:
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


@functools.cache
def _split_over(devices: tuple[Any, ...]) -> NamedSharding:
    return NamedSharding(Mesh(devices, (_AXIS,), (AxisType.Auto,)), PartitionSpec(_AXIS))


def _joined(devices: tuple[Any, ...], parts: list[jax.Array]) -> jax.Array:
    """The parts as blocks of one array, without copying them."""
    blocks = parts if parts[0].ndim else [part[None] for part in parts]
    rows, *rest = blocks[0].shape
    shape = (len(blocks) * rows, *rest)
    return jax.make_array_from_single_device_arrays(shape, _split_over(devices), blocks)


def _sum_across(devices: tuple[Any, ...], parts: list[jax.Array], place: Sharding) -> jax.Array:
    total = collective_sum(devices, None)(_joined(devices, parts))
    if total.sharding != place:
        nearest = next((i for i, device in enumerate(devices) if device in place.device_set), 0)
        total = total.addressable_data(nearest)
    return total if parts[0].ndim else total[0]


def _compressed_sum_across(
    devices: tuple[Any, ...], parts: list[jax.Array], compression: Compression, record: Record
) -> tuple[jax.Array, Record]:
    """Each residual stays with its device, so the rest of the record spreads to them all."""
    residual = jax.device_put(record.residual, _split_over(devices))
    total, residual = collective_sum(devices, compression)(_joined(devices, parts), residual)
    record = record._replace(residual=None)
    if place_of(record.value) != place_of(total):
        record = jax.device_put(record, place_of(total))
    return total, record._replace(residual=residual)
