"""Which store a trainer uses, if any."""

from collections.abc import Collection
from typing import Any

import optax

from jaxkv.optim._settings import check_choice
from jaxkv.store._base import KVStoreBase, KVStoreError
from jaxkv.store._compression import Compression
from jaxkv.store._create import create
from jaxkv.store._kvstore import KVStore


def is_custom(store: KVStoreBase | None) -> bool:
    """Whether a store is known only by its interface."""
    return store is not None and type(store) is not KVStore


def compression_of(store: KVStoreBase | None) -> tuple[Compression | None, Collection[Any]]:
    """A built-in store's compression, and the names of the parameters that it leaves out."""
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
    num_devices: int,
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
        if num_devices == 1:
            return None
    if not isinstance(kvstore, KVStoreBase):
        raise TypeError(f"kvstore must be a name, a KVStoreBase or None, but got {kvstore!r}.")
    if isinstance(kvstore, KVStore) and is_custom(kvstore):
        raise KVStoreError(
            f"{type(kvstore).__name__} subclasses KVStore, whose calls return plain stores and "
            "would drop it. Subclass KVStoreBase, and keep a KVStore inside."
        )
    if isinstance(kvstore, KVStore) and not kvstore._is_blank():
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
    may_update = update_on_kvstore or (update_on_kvstore is None and not is_custom(kvstore))
    return kvstore.set_optimizer(optimizer) if may_update else kvstore  # type: ignore[attr-defined]
