"""What a trainer needs of a built-in store: its settings, and a view of its table as one."""

import optax

from jaxkv.tables import Table

from ._backend import KeyRecord, StoreSettings
from ._kvstore import KVStore, assembled

_KEY = "params"  # One key holds the whole tree, so that the optimizer sees it whole.


def settings_of(store: KVStore) -> StoreSettings:
    return store._settings


def with_optimizer(store: KVStore, optimizer: optax.GradientTransformation) -> KVStore:
    """A copy of an empty store with an optimizer. Unlike `set_optimizer`, it changes no handle."""
    policy = store._settings.policy.with_optimizer(optimizer)
    return assembled(store._settings._replace(policy=policy), {})


def store_around(settings: StoreSettings, table: Table) -> KVStore:
    """A store whose one key shows a trainer's table. It shares the table's arrays."""
    record = KeyRecord(table.types, table) if settings.servers else KeyRecord(*table.arrays())
    return assembled(settings, {_KEY: record})
