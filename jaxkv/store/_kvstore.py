"""The key-value store's one front end. A `StoreBackend` keeps the keys."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import optax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxkv.core import NON_NEGATIVE, KVStoreError, PyTree, check_number
from jaxkv.distributed import Alone, ProcessGroup, SyncGroup
from jaxkv.distributed.reducers import Compression, SavedResidual
from jaxkv.distributed.streams import Portable
from jaxkv.sparse import as_dense, is_row_sparse
from jaxkv.tables import Policy, Updater

from . import _arguments as arguments
from ._backend import KeyRecord, Records, StoreBackend, StoreSettings, with_residuals
from ._base import Key, KVStoreBase, OneOrMoreKeys, Values
from ._on_devices import OnDevices
from ._on_servers import OnServers
from ._templates import check_templates, filled_in, pull_rows

_TYPES = ("local", "device", "dist_sync")


@jax.tree_util.register_pytree_with_keys_class
class KVStore(KVStoreBase, Portable):
    """Named arrays that are updated by pushing values and read by pulling them.

    A store is an immutable pytree: a call that changes something returns the new store. It passes
    through `jit`, `scan`, `pmap` and `shard_map`. Make one with `create`.

    Keys are all ints or all strings. Every call takes one key, or a list of keys with a list of
    arguments to match. Misuse raises `KVStoreError`, at the call or while tracing.

    With `"dist_sync"` each worker holds a copy, and all make the same changes in the same order:
    `init` takes rank 0's value, and `push` sums over the workers. Pulls need no other worker.

    With `"dist_async"` the store is a handle: a call takes effect on the servers, and returns the
    same store. Each worker's push is applied by itself when it arrives, and a worker's pulls hold
    its own earlier pushes. All workers call `init`, `barrier`, `set_optimizer` and `set_updater`,
    in the same order.
    """

    supports_sparse = True
    supports_optimizer = True

    def __init__(self, name: str = "local", *, donate: bool = False) -> None:
        if name not in _TYPES:
            raise KVStoreError(f"Unknown store type {name!r}. Choose from {list(_TYPES)}.")
        self._settings = StoreSettings(name, bool(donate))
        self._records: Records = {}

    @property
    def type(self) -> str:
        """The name that the store was created with."""
        return self._settings.type

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self._backend.group().rank

    @property
    def num_workers(self) -> int:
        """The number of processes that share the store."""
        return self._backend.group().size

    @property
    def num_servers(self) -> int:
        """The number of servers that the keys are split over, or 0."""
        servers = self._settings.servers
        return 0 if servers is None else servers.partitioner.num_servers

    @property
    def optimizer(self) -> optax.GradientTransformation | None:
        """The optimizer that pushes go through, if any."""
        return self._settings.policy.optimizer

    @property
    def compression(self) -> Compression | None:
        """The `kind` and `threshold` of gradient compression, if it is set."""
        return self._settings.policy.compression

    def keys(self) -> list[Key]:
        """The keys, in the order of `init`."""
        return list(self._records)

    def init(self, key: OneOrMoreKeys, value: Values) -> KVStore:
        """Adds new keys, each with a dense copy of its value. It may be called at any time."""
        given = arguments.initial_values(key, value, self._records)
        values = {k: as_dense(x, x.dtype) if is_row_sparse(x) else x for k, x in given.items()}
        return self._with_new_residuals(self._settings, self._backend.init(values))

    def push(
        self, key: OneOrMoreKeys, value: Values, *, axis_name: Hashable | None = None
    ) -> KVStore:
        """Sums values into keys.

        The sum goes to the optimizer or the updater, once for each key. With neither it replaces
        the stored value, so rows absent from a `RowSparse` sum become zero.

        Args:
            key: One key or a list. The values of a repeated key are summed too.
            value: For each key an array or a `RowSparse`, or a list of them, one per device. They
                have the key's shape and dtype; an optimizer or updater takes any float type.
            axis_name: Inside `pmap` or `shard_map`, an axis to sum over as well.
        """
        settings = self._settings
        values = arguments.pushed_values(key, value, self._records, settings.policy)
        if not values:
            return self
        records = {one: self._records[one] for one in values}
        return self._with(settings, self._backend.push(records, values, axis_name))

    def pull(self, key: OneOrMoreKeys, out: PyTree = None, *, ignore_sparse: bool = True) -> PyTree:
        """Returns the value of a key, or a list for a list of keys.

        Args:
            key: One key or a list.
            out: For each key a template, or a list of them. The result is what they would hold,
                with their dtypes and devices.
            ignore_sparse: Whether a `RowSparse` template comes back unchanged. If not, the result
                lists every row.
        """
        requests = self._checked_requests(key, out, ignore_sparse)
        records = {one: self._records[one] for one, _ in requests}
        values = self._backend.pull(records) if records else {}
        pulled = [filled_in(like, values[one], ignore_sparse) for one, like in requests]
        return pulled if arguments.is_list(key) else pulled[0]

    def row_sparse_pull(
        self, key: OneOrMoreKeys, row_ids: ArrayLike | Sequence[Any], out: PyTree = None
    ) -> PyTree:
        """Returns some rows of a key as a `RowSparse`, or a list for a list of keys.

        The result has one entry for each id: the distinct ids in order, and then padding.

        Args:
            key: One key or a list.
            row_ids: Integer ids of any shape, or a list of arrays of them, one for each key or
                output. Negative ids are padding, and so is the number of rows, as in
                `RowSparse.indices`. A larger id is refused; traced, it is padding too.
            out: `RowSparse` templates, as for `pull`.
        """
        pulled = []
        requests = arguments.pull_requests(key, out, self._records)
        for (one, like), ids in zip(requests, arguments.ids_per_key(key, row_ids), strict=True):
            read = functools.partial(self._backend.read_rows, one, self._records[one])
            pulled.append(pull_rows(one, self._records[one].value, ids, like, read))
        return pulled if arguments.is_list(key) else pulled[0]

    def pushpull(
        self,
        key: OneOrMoreKeys,
        value: Values,
        out: PyTree = None,
        *,
        axis_name: Hashable | None = None,
    ) -> tuple[KVStore, PyTree]:
        """Does `push` and then `pull`, and returns the new store and what was pulled."""
        if out is not None:  # A bad `out` must not leave a push behind.
            self._checked_requests(key, out, ignore_sparse=True)
        store = self.push(key, value, axis_name=axis_name)
        return store, store.pull(key, out)

    def broadcast(
        self, key: OneOrMoreKeys, value: Values, out: PyTree = None
    ) -> tuple[KVStore, PyTree]:
        """Does `init` and then `pull`, and returns the new store and what was pulled."""
        store = self.init(key, value)
        pulled = store.pull(key, out)
        # On servers, no worker may go on to push before all have pulled.
        return store.barrier() if self._settings.servers else store, pulled

    def set_optimizer(self, optimizer: optax.GradientTransformation) -> KVStore:
        """Treats each pushed sum as a gradient, in place of any earlier optimizer or updater.

        Each key has its own state and step count, which start afresh. The optimizer sees the
        parameters `{key: value}`.
        """
        return self._with_policy("set_optimizer", self._settings.policy.with_optimizer(optimizer))

    def set_learning_rate(self, learning_rate: float) -> KVStore:
        """Changes the rate for the keys now in the store, and keeps their optimizer state.

        The rate must be part of the state: make the optimizer with `optax.inject_hyperparams`.
        """
        if self.optimizer is None:
            raise KVStoreError("This store has no optimizer, and so no rate. Use `set_optimizer`.")
        check_number("learning_rate", learning_rate, NON_NEGATIVE)
        backend = self._backend
        backend.before("set_learning_rate", self._records, learning_rate)
        records = {
            key: backend.record(old, backend.table(key, old).with_learning_rate(learning_rate))
            for key, old in self._records.items()
            if old.optimizer_state is not None
        }
        return self._with(self._settings, records)

    def set_updater(self, updater: Updater) -> KVStore:
        """Sends each pushed sum through a function, in place of any earlier optimizer or updater.

        Args:
            updater: `updater(key, merged, stored)` returns the key's new value. `merged` is in
                float32 or wider for a float key, and is a coalesced `RowSparse` if all pushed
                values were sparse. With `donate=True` it is compiled, so it must be pure. So it is
                on servers, each of which hands it only its own rows.
        """
        return self._with_policy("set_updater", self._settings.policy.with_updater(updater))

    def set_gradient_compression(
        self,
        kind: str,
        threshold: float = 0.5,
        *,
        num_devices: int | None = None,
        exclude: OneOrMoreKeys = (),
    ) -> KVStore:
        """Quantizes every dense float value that is pushed, and keeps the error for the next push.

        With `e = residual + value`, `"2bit"` sends `threshold` if `e >= threshold`, its negative if
        `e <= -threshold`, and otherwise 0. `"1bit"` sends 1 if `e > threshold`, and otherwise -1.
        `RowSparse` values travel as they are.

        Args:
            kind: `"2bit"` or `"1bit"`.
            threshold: See above. Positive for `"2bit"`.
            num_devices: How many values a push brings for a key; by default, the number of local
                devices. Each has a float32 residual of the key's shape, which starts at zero now.
                A longer list adds residuals, which `scan` cannot carry.
            exclude: Keys, present or future, to leave uncompressed and without residuals. Name
                the tables that get only sparse pushes, to save that memory.
        """
        if self.type == "local":
            raise KVStoreError(
                'A "local" store has no exchange to compress. Use `jaxkv.create("device")`.'
            )
        policy = self._settings.policy
        settings = self._settings._replace(
            policy=Policy(policy.optimizer, policy.updater, Compression(kind, threshold)),
            num_residuals=arguments.residual_count(num_devices),
            uncompressed=frozenset(arguments.as_keys(exclude, self._records)),
        )
        return self._with_new_residuals(settings, self._records)

    def partition_specs(self, axis_name: Hashable) -> KVStore:
        """The store's `in_specs` and `out_specs` for `shard_map`.

        All is replicated but the residuals of compression, of which each device holds its own.
        """
        specs = jax.tree.map(lambda _: PartitionSpec(), self._records)
        for key, record in specs.items():
            if record.residual is not None:
                specs[key] = record._replace(residual=PartitionSpec(axis_name))
        return self if self._settings.servers else self._with(self._settings, specs)

    def barrier(self) -> KVStore:
        """Waits until every push so far has been applied and all workers are here."""
        self._backend.barrier(self._records)
        return self

    def __repr__(self) -> str:
        policy = self._settings.policy
        keys = ", ".join(f"{key!r}: {_describe(r.value)}" for key, r in self._records.items())
        options = {
            "optimizer": policy.optimizer,
            "updater": policy.updater,
            "compression": policy.compression,
            "donate": self._settings.donate or None,
            "num_servers": self.num_servers or None,
        }
        shown = "".join(f", {name}={x!r}" for name, x in options.items() if x is not None)
        return f"KVStore({self.type!r}, {{{keys}}}{shown})"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, KeyRecord]], Hashable]:
        if self._settings.servers:
            return (), self
        children = [(jax.tree_util.DictKey(k), self._records[k]) for k in sorted(self._records)]
        return children, (self._settings, tuple(self._records))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[KeyRecord]) -> KVStore:
        if isinstance(static, KVStore):
            return static
        settings, keys = static
        records = dict(zip(sorted(keys), children, strict=True))
        return assembled(settings, {key: records[key] for key in keys})

    def to_portable(self) -> PyTree:
        backend, saved = self._backend, {}
        workers = group if isinstance(group := backend.group(), SyncGroup) else None
        for key, record in self._records.items():
            (params, state), own = backend.table(key, record).arrays(), record.residual
            residual: Any = SavedResidual(own, own, workers) if hasattr(own, "shape") else own
            value = jax.tree.unflatten(jax.tree.structure(record.value), jax.tree.leaves(params))
            saved[key] = KeyRecord(value, state, residual)
        return saved

    def from_portable(self, tree: PyTree) -> KVStore:
        backend, restored = self._backend, {}
        for key, (value, state, residual) in tree.items():
            old = self._records[key]._replace(residual=residual)
            table = backend.table(key, old).with_arrays({key: value}, state)
            restored[key] = backend.record(old, table)
        return self._with(self._settings, restored)

    def saving_group(self, restores: bool) -> ProcessGroup | None:
        group = self._backend.group()
        if servers := self._settings.servers:  # Any one worker can save what they hold.
            return servers.patient() if restores else Alone(group.timeout)
        return group if group.size > 1 else None

    @property
    def _backend(self) -> StoreBackend:
        return backend_for(self._settings)

    def _checked_requests(
        self, key: OneOrMoreKeys, out: PyTree, ignore_sparse: bool
    ) -> list[tuple[Key, PyTree]]:
        requests = arguments.pull_requests(key, out, self._records)
        for one, like in requests:
            check_templates(one, self._records[one].value, like, ignore_sparse)
        return requests

    def _with(self, settings: StoreSettings, changed: Records) -> KVStore:
        """The store to use next: a new one, or on servers this one."""
        if settings.servers is None:
            return assembled(settings, self._records | changed)
        self._settings, self._records = settings, self._records | changed
        return self

    def _with_policy(self, call: str, policy: Policy) -> KVStore:
        settings = self._settings._replace(policy=policy)
        return self._with(settings, backend_for(settings).restart(call, self._records))

    def _with_new_residuals(self, settings: StoreSettings, records: Records) -> KVStore:
        residuals = {key: settings.new_residual(key, x.value) for key, x in records.items()}
        return self._with(settings, with_residuals(records, residuals))


def backend_for(settings: StoreSettings) -> StoreBackend:
    return OnDevices(settings) if settings.servers is None else OnServers(settings)


def assembled(settings: StoreSettings, records: Records) -> KVStore:
    """A store of any type, from its parts."""
    store = object.__new__(KVStore)
    store._settings, store._records = settings, records
    return store


def _describe(value: Any) -> str:
    if not jax.tree_util.all_leaves([value]):  # A trainer's parameters.
        return f"{len(jax.tree.leaves(value))} arrays"
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):  # `tree.map` put it here.
        return repr(value)
    return f"{value.dtype}{list(value.shape)}"
