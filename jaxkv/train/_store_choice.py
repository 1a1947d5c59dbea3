"""Which store and devices a trainer uses."""

from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh

from jaxkv.optim._settings import check_choice
from jaxkv.store._base import KVStoreBase, KVStoreError
from jaxkv.store._compression import Compression
from jaxkv.store._create import create
from jaxkv.store._kvstore import KVStore
from jaxkv.store.servers._store import ServerStore
from jaxkv.store.sync._job import Job


def is_custom(store: KVStoreBase | None) -> bool:
    """Whether a store is known only by its interface."""
    return store is not None and type(store) not in (KVStore, ServerStore)


def job_of(store: KVStoreBase | None) -> Job | None:
    """The job of a `"dist_sync"` store that has other workers."""
    return store._job if isinstance(store, KVStore) else None


def compression_of(store: KVStoreBase | None) -> tuple[Compression | None, Collection[Any]]:
    """A built-in store's compression, and the names of the parameters that it leaves out."""
    if isinstance(store, ServerStore):
        return store.compression, store._uncompressed
    if not isinstance(store, KVStore):
        return None, ()
    return store.compression, store._settings.uncompressed


def check_excluded(excluded: Collection[Any], names: Collection[str]) -> None:
    """Refuses to leave out of compression what is not a parameter."""
    if unknown := [name for name in excluded if name not in names]:
        raise KVStoreError(
            f"Compression excludes {unknown}, but the parameters are named {list(names)}."
        )


def choose_store(
    kvstore: Any,
    update_on_kvstore: bool | None,
    devices: Any,
    optimizer: optax.GradientTransformation,
    is_sharded: bool,
) -> KVStoreBase | None:
    """Returns the store for a trainer's arguments, with the optimizer set if it may update."""
    if update_on_kvstore is not None:
        check_choice("update_on_kvstore", update_on_kvstore, (None, True, False))
    if kvstore is None:
        return None
    if isinstance(kvstore, str):
        kvstore = create(kvstore)  # A misspelt name is refused on one device too.
        if kvstore.type in ("local", "device") and len(_listed(devices)) == 1:
            return None
    if not isinstance(kvstore, KVStoreBase):
        raise TypeError(f"kvstore must be a name, a KVStoreBase or None, but got {kvstore!r}.")
    if isinstance(kvstore, KVStore) and is_custom(kvstore):
        raise KVStoreError(
            f"{type(kvstore).__name__} subclasses KVStore, whose calls return plain stores and "
            "would drop it. Subclass KVStoreBase, and keep a KVStore inside."
        )
    if isinstance(kvstore, KVStore | ServerStore) and not kvstore._is_blank():
        raise KVStoreError(
            f"A trainer needs a store with no keys, optimizer or updater, but got {kvstore!r}. "
            "Pass a new one from `jaxkv.create`, and give the optimizer to the trainer."
        )
    if is_custom(kvstore) and is_sharded:
        raise KVStoreError("A custom store is handed whole tables, so it needs shard=False.")
    if update_on_kvstore and not kvstore.supports_optimizer:
        raise KVStoreError(
            f"update_on_kvstore=True needs a store that runs optimizers, and "
            f"{type(kvstore).__name__} does not. Pass update_on_kvstore=False."
        )
    if isinstance(kvstore, ServerStore):
        if update_on_kvstore is False:
            raise KVStoreError(
                'With "dist_async" only the servers see all pushes, so they must run the '
                "optimizer. Leave update_on_kvstore out."
            )
        return kvstore._for_trainer(optimizer)
    may_update = update_on_kvstore or (update_on_kvstore is None and not is_custom(kvstore))
    return kvstore.set_optimizer(optimizer) if may_update else kvstore  # type: ignore[attr-defined]


def mesh_for(store: KVStoreBase | None, devices: Any) -> Mesh:
    """The devices that a step runs on. With several workers, each uses the like of `devices`."""
    listed = _listed(devices)
    if isinstance(store, ServerStore):
        listed = listed[:1]
    elif job := job_of(store):
        listed = _on_every_worker(job, listed)
    return Mesh(np.array(listed), ("jaxkv",), axis_types=(AxisType.Auto,))


def _listed(devices: Any) -> list[Any]:
    given = jax.local_devices() if devices is None else devices
    listed = list(given) if isinstance(given, Iterable) else []
    if (
        not listed
        or not all(isinstance(d, jax.Device) for d in listed)
        or len(set(listed)) < len(listed)
    ):
        raise ValueError(
            f"devices must list one or more distinct devices, such as `jax.devices()[:2]`, but "
            f"got {devices!r}."
        )
    return listed


def _on_every_worker(job: Job, listed: list[Any]) -> list[Any]:
    """The devices that the workers chose, in the order of ranks."""
    everyones = jax.devices()
    local = jax.local_devices()
    if len({device.process_index for device in listed}) > 1:
        listed = [device for device in listed if device.process_index == job.rank]
    # A device that was listed before the job started is known by its position.
    own = [device if device in everyones else local[device.id] for device in listed]
    if not own or not set(own) <= set(local):
        raise ValueError(f"devices must be this worker's own, from {local}, but got {listed}.")
    numbers = " ".join(str(everyones.index(device)) for device in own)
    notes = job.meet("Trainer", {"the number of devices": str(len(own))}, numbers.encode())
    return [everyones[int(number)] for note in notes for number in note.split()]
