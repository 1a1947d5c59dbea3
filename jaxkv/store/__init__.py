"""The key-value store: one front end over devices, synchronous workers and servers."""

from jaxkv.core import KVStoreError, WorkerError
from jaxkv.distributed.reducers import allreduce

from ._backend import StoreSettings
from ._base import KVStoreBase
from ._create import create
from ._for_trainers import settings_of, store_around, with_optimizer
from ._kvstore import KVStore, backend_for

__all__ = ["KVStore", "KVStoreBase", "KVStoreError", "WorkerError", "allreduce", "create"]
