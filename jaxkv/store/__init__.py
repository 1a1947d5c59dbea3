"""The key-value store, reductions over devices, and gradient compression."""

from jaxkv.store._base import KVStoreBase, KVStoreError
from jaxkv.store._kvstore import KVStore, create
from jaxkv.store._reduce import allreduce

__all__ = ["KVStore", "KVStoreBase", "KVStoreError", "allreduce", "create"]
