"""The key-value store, reductions over devices and hosts, servers, and gradient compression."""

from jaxkv.store._base import KVStoreBase, KVStoreError, WorkerError
from jaxkv.store._create import create
from jaxkv.store._kvstore import KVStore
from jaxkv.store._reduce import allreduce

__all__ = ["KVStore", "KVStoreBase", "KVStoreError", "WorkerError", "allreduce", "create"]
