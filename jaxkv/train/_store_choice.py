"""Which store, workers and reducer a trainer's arguments call for."""

import numbers
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxkv.core import KVStoreError, PyTree, check_choice, warn
from jaxkv.distributed import Alone, SyncGroup, meshes
from jaxkv.distributed.reducers import CustomStoreReducer, MeshReducer, StepReducer
from jaxkv.store import KVStore, KVStoreBase, backend_for, create, settings_of, with_optimizer
from jaxkv.store.servers import AsyncGroup

from ._workers import Independent, Lockstep, Workers


def is_custom(store: KVStoreBase | None) -> bool:
    """Whether a store is known only by its interface."""
    return store is not None and type(store) is not KVStore


def choose_store(
    kvstore: Any,
    update_on_kvstore: bool | None,
    devices: Sequence[jax.Device] | None,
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
    if isinstance(kvstore, KVStore) and (
        kvstore.keys() or settings_of(kvstore).policy.takes_gradients
    ):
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
    if not isinstance(kvstore, KVStore):
        return kvstore.set_optimizer(optimizer) if update_on_kvstore else kvstore
    if kvstore.num_servers and update_on_kvstore is False:
        raise KVStoreError(
            'With "dist_async" only the servers see all pushes, so they must run the '
            "optimizer. Leave update_on_kvstore out."
        )
    if kvstore.num_servers and is_sharded:
        warn(
            '`shard` has no effect with "dist_async": every array is on the servers, split by rows '
            "over `num_servers` of them. Leave `shard` out, and give `jaxkv.create` that number."
        )
    return kvstore if update_on_kvstore is False else with_optimizer(kvstore, optimizer)


def checked_offload(
    offload: Any, kvstore: Any, update_on_kvstore: bool | None, is_sharded: bool, pack: PyTree
) -> bool | Path:
    """Returns `offload` as a flag or a path. Refuses other options that place the tables."""
    if not isinstance(offload, bool | str | os.PathLike) or offload == "":
        raise TypeError(f"offload must be True, False or a folder, but got {offload!r}.")
    needs_store = not (kvstore is None or kvstore in ("device", "local")) or update_on_kvstore
    if offload and (needs_store or is_sharded or any(jax.tree.leaves(pack))):
        raise KVStoreError(
            "`offload` keeps the tables on this host, so leave out kvstore, update_on_kvstore, "
            'shard and pack. To keep them on the hosts of a cluster, use kvstore="dist_async".'
        )
    return offload if isinstance(offload, bool) else Path(offload).expanduser().absolute()


def checked_cache(cache: Any, offload: bool | Path) -> float | None:
    """Returns `cache` as an `int` for a number of rows, or as a `float` for a share of them."""
    if cache is None:
        return None
    expected = "cache must be a share of the rows such as 0.1, or a whole number of 1 or more"
    if isinstance(cache, bool) or not isinstance(cache, numbers.Real):
        raise TypeError(f"{expected}, but got {cache!r}.")
    size = int(cache) if isinstance(cache, numbers.Integral) else float(cache)
    if not (size >= 1 if isinstance(size, int) else 0 < size <= 1):
        raise ValueError(f"{expected}, but got {cache!r}. For no cache, leave it out.")
    if not offload:
        raise KVStoreError(
            "`cache` keeps some rows of offloaded tables on the device, and without `offload` all "
            "rows are there. Pass offload=True or a folder, or leave `cache` out."
        )
    return size


def choose_workers(store: KVStoreBase | None, devices: Sequence[jax.Device] | None) -> Workers:
    """The job's workers, with the mesh of the devices that they have chosen for a step."""
    group = backend_for(settings_of(store)).group() if isinstance(store, KVStore) else Alone()
    listed = _listed(devices)
    if isinstance(group, SyncGroup):
        return Lockstep(meshes.mesh_over(_on_every_worker(group, listed)), group)
    if isinstance(group, AsyncGroup):
        # JAX may have started on all the host's GPUs before the store was made.
        own = [x for x in listed if x.platform == "gpu" and x.local_hardware_id in group.gpus]
        listed = (own if own and devices is None else listed)[:1]
    return Independent(meshes.mesh_over(listed), group)


def choose_reducer(store: KVStoreBase | None, updates_weights: bool, mesh: Mesh) -> StepReducer:
    """The reducer for a store. Of a built-in one only the compression matters."""
    if is_custom(store):
        return CustomStoreReducer(mesh=mesh, updates_weights=updates_weights)
    if isinstance(store, KVStore):
        return MeshReducer(store.compression, settings_of(store).uncompressed, mesh=mesh)
    return MeshReducer(mesh=mesh)


def _listed(devices: Sequence[jax.Device] | None) -> list[jax.Device]:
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


def _on_every_worker(group: SyncGroup, listed: list[jax.Device]) -> list[jax.Device]:
    """The devices that the workers chose, in the order of ranks."""
    everyones = jax.devices()
    local = jax.local_devices()
    if len({device.process_index for device in listed}) > 1:
        listed = [device for device in listed if device.process_index == jax.process_index()]
    # A device that was listed before the job started is known by its position.
    own = [device if device in everyones else local[device.id] for device in listed]
    if not own or not set(own) <= set(local):
        raise ValueError(f"devices must be this worker's own, from {local}, but got {listed}.")
    numbers = " ".join(str(everyones.index(device)) for device in own)
    notes = group.rendezvous("Trainer", {"the number of devices": str(len(own))}, numbers.encode())
    return [everyones[int(number)] for note in notes.values() for number in note.split()]
