"""The key-value store: one front end over devices, synchronous workers and servers."""

from ._backend import KeyRecord, StoreSettings
from ._base import KVStoreBase
from ._create import create
from ._for_trainers import settings_of, store_around, with_optimizer
from ._kvstore import KVStore, assembled, backend_for
