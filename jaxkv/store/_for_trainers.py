"""What a trainer needs of a built-in store: its settings, and to keep a whole model in it."""

from typing import Any

import optax

from ._backend import Record, Settings
from ._kvstore import KVStore, assembled

_KEY = "params"  # One key holds the whole tree, so that the optimizer sees it whole.


def settings_of(store: KVStore) -> Settings:
    return store._settings


def with_optimizer(store: KVStore, optimizer: optax.GradientTransformation) -> KVStore:
    """A store like one without keys. That one stays as it is, even if it is a handle."""
    policy = store._settings.policy.with_optimizer(optimizer)
    return assembled(store._settings._replace(policy=policy), {})


def with_weights(store: KVStore, params: Any, opt_state: Any) -> KVStore:
    """A store like `store` that holds a model's arrays, or its `RemoteTable` as `params`."""
    if not store.num_servers:
        return assembled(store._settings, {_KEY: Record(params, opt_state)})
    # A handle is part of a state's structure, which a step must not change.
    is_held = _KEY in store._records and weights_of(store)[0] is params
    return store if is_held else assembled(store._settings, {_KEY: Record(params.types, params)})


def weights_of(store: KVStore) -> tuple[Any, Any]:
    """What `with_weights` was given."""
    value, state, _ = store._records[_KEY]
    return (state, None) if store.num_servers else (value, state)
