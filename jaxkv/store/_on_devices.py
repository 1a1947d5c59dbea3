"""The back ends whose keys are arrays of this process: `"local"`, `"device"` and `"dist_sync"`."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import KVStoreError, PyTree, is_float
from jaxkv.core.tracing import is_traced
from jaxkv.distributed import (
    Alone,
    ProcessGroup,
    Signature,
    SyncGroup,
    fingerprint,
    from_rank_0,
    kernel_path,
    sync_group,
)
from jaxkv.distributed.reducers import (
    AxisReducer,
    LocalReducer,
    WorkerReducer,
    place_of,
    replicated_axes,
    rows_at,
)
from jaxkv.kernels import xla_only
from jaxkv.optim.analysis import first_step
from jaxkv.optim.catch_up import current, lags
from jaxkv.sparse import RowSparse, as_array, is_row_sparse, per_row, rows_of
from jaxkv.tables import LocalTable, Policy, Table

from ._backend import KeyRecord, Records, StoreBackend, pushed, residuals_of, with_residuals
from ._base import Key
from ._eager import is_compiled, lower_push, push_eagerly

_copy = jax.jit(jnp.copy)


class OnDevices(StoreBackend):
    """Each key is a `LocalTable`. With `"dist_sync"`, all workers apply the same sums to theirs."""

    def group(self) -> ProcessGroup:
        return self._workers() or Alone()

    def table(self, key: Key, record: KeyRecord) -> Table:
        return LocalTable({key: record.value}, record.optimizer_state, self.settings.policy)

    def record(self, old: KeyRecord, table: Table) -> KeyRecord:
        params, state = table.arrays()
        return KeyRecord(next(iter(params.values())), state, old.residual)

    def before(self, call: str, records: Records, argument: object = None) -> None:
        _usable(records)
        self.group().rendezvous(call, {"its argument": repr(argument)})

    def init(self, values: dict[Key, Any]) -> Records:
        workers = self._workers()
        shared = from_rank_0(workers, "init", "the key ", values) if workers else values
        return {key: self._fresh(key, jnp.array(shared[key], shared[key].dtype)) for key in values}

    def push(
        self, records: Records, values: dict[Key, list[Any]], axis_name: Hashable | None
    ) -> Records:
        records, policy, workers = _usable(records), self.settings.policy, self._workers()
        if axis_name is not None:
            _check_axis(axis_name, workers)
            if policy.takes_gradients:
                _refuse_summed(values, axis_name)
            over_axis = AxisReducer(policy.compression, axis_name=axis_name)
            with kernel_path(workers is None or workers.uses_kernels):
                return pushed(policy, over_axis, records, values)
        if workers is None:
            return self._push_here(records, values)
        signature = _signature(policy, records)
        reducer = WorkerReducer(policy.compression, group=workers, signature=signature)
        sums, residuals = reducer.reduce(values, residuals_of(records))
        bare = with_residuals(records, dict.fromkeys(records))
        values = {key: message.terms() for key, message in sums.items()}
        with kernel_path(self._agree_on_kernels(workers, signature, bare, values)):
            return with_residuals(self._push_here(bare, values), residuals)

    def pull(self, records: Records) -> dict[Key, jax.Array]:
        values = {key: _current(key, record) for key, record in _usable(records).items()}
        # A donating push will overwrite the stored array, so the caller gets a copy.
        return {key: _copy(x) for key, x in values.items()} if self.settings.donate else values

    def read_rows(
        self, key: Key, record: KeyRecord, id_arrays: Any, templates: Any
    ) -> list[RowSparse]:
        """Reads for all the outputs in one call, and then sends off those that belong elsewhere."""
        stored, state, _ = _usable({key: record})[key]
        places = [place_of(template) for template in templates]
        stays = tuple(place is None or place == place_of(stored) for place in places)
        # Without its key, a program serves all the keys of one shape.
        key, state = (key, state) if state is not None and lags(state) else (0, None)
        found = _read(key, stored, state, id_arrays, stays)
        return [
            rows if stay else rows_at(ids, rows, stored.shape, place)
            for ids, rows, place, stay in zip(id_arrays, found, places, stays, strict=True)
        ]

    def restart(self, call: str, records: Records) -> Records:
        with kernel_path(self._workers() is None):  # The workers do not compare these programs.
            fresh = {key: self._fresh(key, _current(key, x)) for key, x in _usable(records).items()}
        return with_residuals(fresh, residuals_of(records))

    def barrier(self, records: Records) -> None:
        if not is_traced(list(records.values())):
            jax.block_until_ready(list(_usable(records).values()))
            self.group().rendezvous("a barrier")

    def _workers(self) -> SyncGroup | None:
        return sync_group(self.settings.timeout) if self.settings.type == "dist_sync" else None

    def _fresh(self, key: Key, value: jax.Array) -> KeyRecord:
        return KeyRecord(value, self.settings.policy_for(value).init({key: value}))

    def _agree_on_kernels(
        self, workers: SyncGroup, signature: Signature, records: Records, sums: dict[Key, Any]
    ) -> bool:
        """Whether all workers apply these sums with kernels. They meet only for a new program."""
        if not workers.uses_kernels or is_traced((records, sums)):
            return workers.uses_kernels
        if not is_compiled(self.settings):
            return False
        # Made only of what all workers have just agreed on, so that it is new to all or to none.
        types = [(x.shape, x.dtype) for x in jax.tree.leaves(list(sums.values()))]
        shapes = [(key, record.value.shape) for key, record in records.items()]
        kind = hash((*signature.items(), *shapes, *types))
        if kind not in workers.connection.pushes_seen:
            lower_push(self.settings, records, sums)
            workers.compare_kernels()
            workers.connection.pushes_seen.add(kind)
        return workers.uses_kernels

    def _push_here(self, records: Records, values: dict[Key, Any]) -> Records:
        policy = self.settings.policy
        if is_traced((records, values)):
            return pushed(policy, LocalReducer(policy.compression), records, values)
        return push_eagerly(self.settings, records, values)


def _usable(records: Records) -> Records:
    """Refuses donated arrays, and converts NumPy ones, such as `jax.device_get` leaves."""
    for key, (value, _, _) in records.items():
        if not isinstance(value, jax.Array):
            records = records | {key: jax.tree.map(jnp.array, records[key])}
        elif not isinstance(value, jax.core.Tracer) and value.is_deleted():
            raise KVStoreError(
                f"This store's memory for the key {key!r} was donated to a later store. Use the "
                "one that the last call returned: `kv = kv.push(...)`."
            )
    return records


def _current(key: Key, record: KeyRecord) -> jax.Array:
    value, state, _ = record
    return _read_whole(key, value, state) if state is not None and lags(state) else value


@functools.partial(jax.jit, static_argnums=0)
def _read_whole(key: Key, stored: jax.Array, state: PyTree) -> jax.Array:
    return as_array(current({key: stored}, state)[key])


@functools.partial(jax.jit, static_argnums=(0, 4))
def _read(
    key: Key, stored: Any, state: PyTree, id_arrays: list[Any], stays: tuple[bool, ...]
) -> Any:
    """A RowSparse for each output that stays here, and only the values for the others."""
    table, found = current({key: stored}, state)[key], []
    for ids, stay in zip(id_arrays, stays, strict=True):
        rows = rows_of(table, ids)
        rows = jnp.where(per_row(ids < len(stored), rows), rows, jnp.zeros((), rows.dtype))
        found.append(RowSparse(ids, rows, stored.shape) if stay else rows)
    return found


def _signature(policy: Policy, records: Records) -> dict[str, str]:
    if policy.optimizer is None:
        return policy.signature
    name = "the digest of the optimizer's rates and arithmetic for {!r}".format
    digests = {name(k): _digest(policy, k, x.shape, x.dtype) for k, (x, _, _) in records.items()}
    return policy.signature | digests


@functools.lru_cache(maxsize=4096)
def _digest(policy: Policy, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> str:
    """A digest of a key's first step. It covers schedules and closures, which `repr` hides."""
    step = jax.jit(lambda params: first_step(policy.optimizer, params))
    with xla_only():  # Workers with and without a compiler must agree.
        traced = step.trace({key: jax.ShapeDtypeStruct(shape, dtype)})
    return fingerprint(traced, traced.lower())


def _check_axis(axis_name: Hashable, workers: SyncGroup | None) -> None:
    try:
        size = jax.lax.axis_size(axis_name)
    except NameError:
        raise KVStoreError(
            f"No mapped axis is named {axis_name!r}. Use `axis_name` only inside a `pmap` or "
            "`shard_map` with that axis; outside, push a list with one value per device."
        ) from None
    if workers is not None and size != jax.device_count():
        raise KVStoreError(
            f'A "dist_sync" push sums over all {jax.device_count()} devices of the job, but the '
            f"axis {axis_name!r} has {size}. Map over `jax.devices()`, or push outside the map."
        )


def _refuse_summed(values: dict[Key, list[Any]], axis_name: Hashable) -> None:
    """Refuses a gradient whose type in `shard_map` says that it has been summed already."""
    for key, own in values.items():
        dense = (x for x in own if not is_row_sparse(x) and is_float(x))
        axes = tuple({axis for x in dense for axis in replicated_axes(x, axis_name)})
        if axes and (size := jax.lax.axis_size(axes)) > 1:
            raise KVStoreError(
                f"The gradient for the key {key!r} is the same on all devices, as one that "
                f"`jax.grad` has already summed is, so this push would apply it {size} times. "
                "Use `jaxkv.grad`, or push without `axis_name`. If each device does mean to add "
                f"it, pass `jax.lax.pcast(value, {axis_name!r}, to='varying')`."
            )
