"""What a trainer needs of a built-in store: its settings, and to keep a whole model in it."""

from typing import Any

import optax

from jaxkv.distributed import ProcessGroup

from ._backend import Record, Settings
from ._kvstore import KVStore, assembled
from ._on_servers import OnServers

_KEY = "params"  # One key holds the whole tree, so that the optimizer sees it whole.


def group_of(store: KVStore) -> ProcessGroup:
    """The workers that share a store."""
    return store._backend.group


def settings_of(store: KVStore) -> Settings:
    return store._settings


def with_optimizer(store: KVStore, optimizer: optax.GradientTransformation) -> KVStore:
    """A store like one without keys. That one stays as it is, even if it is a handle."""
    settings = store._settings
    servers = settings.servers and OnServers(settings.servers.group)
    policy = settings.policy.with_optimizer(optimizer)
    return assembled(settings._replace(policy=policy, servers=servers), {})


def holding(store: KVStore, params: Any, opt_state: Any) -> KVStore:
    """A store like `store` that holds a model's arrays, or its `RemoteTable` as `params`."""
    settings = store._settings
    if settings.servers is None:
        return assembled(settings, {_KEY: Record(params, opt_state)})
    if settings.servers.tables.get(_KEY) is params:
        return store
    return assembled(
        settings._replace(servers=OnServers(settings.servers.group, {_KEY: params})), {}
    )


def held_by(store: KVStore) -> tuple[Any, Any]:
    """What `holding` was given."""
    servers = store._settings.servers
    return (servers.tables[_KEY], None) if servers else store._records[_KEY][:2]
