"""The key-value store whose values are arrays of this process."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jaxkv.optim._catch_up import lags
from jaxkv.optim._rates import with_learning_rate
from jaxkv.sparse._ids import is_traced
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.store import _arguments as arguments
from jaxkv.store._base import Key, KVStoreBase, KVStoreError
from jaxkv.store._compression import Compression
from jaxkv.store._eager import push_eagerly
from jaxkv.store._pull import caught_up, pull_rows, pull_whole, read_rows
from jaxkv.store._transfer import receive
from jaxkv.store._update import Policy, Push, Record, Updater, apply_pushes, as_dense, unaliased
from jaxkv.store.sync._init import agreed
from jaxkv.store.sync._job import Job, join
from jaxkv.store.sync._push import sum_over_workers

_TYPES = ("local", "device", "dist_sync")


class _Settings(NamedTuple):
    """The static part of a store, apart from its keys."""

    type: str
    donate: bool
    policy: Policy = Policy()
    num_residuals: int = 0
    uncompressed: frozenset[Key] = frozenset()


@jax.tree_util.register_pytree_with_keys_class
class KVStore(KVStoreBase):
    """Named arrays that are updated by pushing values and read by pulling them.

    A store is an immutable pytree: a call that changes something returns the new store. It passes
    through `jit`, `scan`, `pmap` and `shard_map`. Make one with `create`.

    Keys are all ints or all strings. Every call takes one key, or a list of keys with a list of
    arguments to match. Misuse raises `KVStoreError`, at the call or while tracing.

    With `"dist_sync"` each worker holds a copy, and all make the same changes in the same order:
    `init` takes rank 0's value, and `push` sums over the workers. Pulls need no other worker.
    """

    supports_sparse = True
    supports_optimizer = True

    def __init__(self, name: str = "local", *, donate: bool = False) -> None:
        if name not in _TYPES:
            raise KVStoreError(f"Unknown store type {name!r}. Choose from {list(_TYPES)}.")
        self._settings = _Settings(name, bool(donate))
        self._records: dict[Key, Record] = {}

    @property
    def type(self) -> str:
        """The name that the store was created with."""
        return self._settings.type

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return job.rank if (job := self._job) else 0

    @property
    def num_workers(self) -> int:
        """The number of processes that share the store."""
        return job.size if (job := self._job) else 1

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

    def init(self, key: Any, value: Any) -> KVStore:
        """Adds new keys, each with a dense copy of its value. It may be called at any time."""
        records = dict(self._records)
        values = {
            one: as_dense(first, first.dtype) if is_row_sparse(first) else first
            for one, first in arguments.initial_values(key, value, records).items()
        }
        if job := self._job:
            values = dict(zip(values, _from_rank_0(job, values), strict=True))
        for one, first in values.items():
            stored = as_dense(first, first.dtype)
            stored = jnp.copy(stored) if isinstance(first, jax.Array) else stored
            records[one] = Record(
                stored,
                _fresh_state(self._settings, one, stored),
                _fresh_residual(self._settings, one, stored),
            )
        return _assemble(self._settings, records)

    def push(self, key: Any, value: Any, *, axis_name: Hashable | None = None) -> KVStore:
        """Sums values into keys.

        The sum goes to the optimizer or the updater, once for each key. With neither it replaces
        the stored value, so rows absent from a `RowSparse` sum become zero.

        Args:
            key: One key or a list. The values of a repeated key are summed too.
            value: For each key an array or a `RowSparse`, or a list of them, one per device. They
                have the key's shape and dtype; an optimizer or updater takes any float type.
            axis_name: Inside `pmap` or `shard_map`, an axis to sum over as well.
        """
        policy, job = self._settings.policy, self._job
        values = arguments.pushed_values(key, value, self._records, policy)
        records = {one: self._record(one) for one in values}
        _check_axis(axis_name, job)
        if job is None or axis_name is not None:
            return self._applied(records, values, axis_name)
        sums, residuals = sum_over_workers(job, policy, records, values)
        bare = {one: record._replace(residual=None) for one, record in records.items()}
        store = self._applied(bare, sums, None)
        for one, residual in residuals.items():
            store._records[one] = store._records[one]._replace(residual=residual)
        return store

    def pull(self, key: Any, out: Any = None, *, ignore_sparse: bool = True) -> Any:
        """Returns the value of a key, or a list for a list of keys.

        Args:
            key: One key or a list.
            out: For each key a template, or a list of them. The result is what they would hold,
                with their dtypes and devices.
            ignore_sparse: Whether a `RowSparse` template comes back unchanged. If not, the result
                lists every row.
        """
        pulled = []
        for one, like in arguments.pull_requests(key, out, self._records):
            value, state = self._readable(one)
            value = value if state is None else caught_up(one, value, state)
            # A donating push will overwrite the stored array, so the caller gets a copy.
            pulled.append(pull_whole(one, value, like, ignore_sparse, self._settings.donate))
        return pulled if arguments.is_list(key) else pulled[0]

    def row_sparse_pull(self, key: Any, row_ids: Any, out: Any = None) -> Any:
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
            value, state = self._readable(one)
            read = functools.partial(read_rows, one, value, state)
            pulled.append(pull_rows(one, value, ids, like, read))
        return pulled if arguments.is_list(key) else pulled[0]

    def pushpull(
        self, key: Any, value: Any, out: Any = None, *, axis_name: Hashable | None = None
    ) -> tuple[KVStore, Any]:
        """Does `push` and then `pull`, and returns the new store and what was pulled."""
        if out is not None and self._settings.donate:  # A bad `out` must not cost the old store.
            jax.eval_shape(lambda store: store.pull(key, out), self)
        store = self.push(key, value, axis_name=axis_name)
        return store, store.pull(key, out)

    def broadcast(self, key: Any, value: Any, out: Any = None) -> tuple[KVStore, Any]:
        """Does `init` and then `pull`, and returns the new store and what was pulled."""
        store = self.init(key, value)
        return store, store.pull(key, out)

    def set_optimizer(self, optimizer: optax.GradientTransformation) -> KVStore:
        """Treats each pushed sum as a gradient, in place of any earlier optimizer or updater.

        Each key has its own state and step count, which start afresh. The optimizer sees the
        parameters `{key: value}`.
        """
        return self._with_policy(self._settings.policy.with_optimizer(optimizer))

    def set_learning_rate(self, learning_rate: float) -> KVStore:
        """Changes the rate for the keys now in the store, and keeps their optimizer state.

        The rate must be part of the state: make the optimizer with `optax.inject_hyperparams`.
        """
        if self.optimizer is None:
            raise KVStoreError("This store has no optimizer, and so no rate. Use `set_optimizer`.")
        if job := self._job:
            job.meet("set_learning_rate", {"the rate": repr(learning_rate)})
        records = {key: self._record(key) for key in self._records}
        for key, record in records.items():
            if record.optimizer_state is not None:
                state = with_learning_rate(record.optimizer_state, learning_rate)
                records[key] = record._replace(optimizer_state=state)
        return _assemble(self._settings, records)

    def set_updater(self, updater: Updater) -> KVStore:
        """Sends each pushed sum through a function, in place of any earlier optimizer or updater.

        Args:
            updater: `updater(key, merged, stored)` returns the key's new value. `merged` is in
                float32 or wider for a float key, and is a coalesced `RowSparse` if all pushed
                values were sparse. With `donate=True` it is compiled, so it must be pure.
        """
        return self._with_policy(self._settings.policy.with_updater(updater))

    def set_gradient_compression(
        self,
        kind: str,
        threshold: float = 0.5,
        *,
        num_devices: int | None = None,
        exclude: Any = (),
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
        records = {
            key: record._replace(residual=_fresh_residual(settings, key, self._record(key).value))
            for key, record in self._records.items()
        }
        return _assemble(settings, records)

    def partition_specs(self, axis_name: Hashable) -> KVStore:
        """The store's `in_specs` and `out_specs` for `shard_map`.

        All is replicated but the residuals of compression, of which each device holds its own.
        """
        specs = jax.tree.map(lambda _: PartitionSpec(), self._records)
        for key, record in specs.items():
            if record.residual is not None:
                specs[key] = record._replace(residual=PartitionSpec(axis_name))
        return _assemble(self._settings, {key: specs[key] for key in self._records})

    def barrier(self) -> KVStore:
        """Waits until every push so far has been applied and all workers are here."""
        if not is_traced(self):
            jax.block_until_ready([self._record(key) for key in self._records])
            if job := self._job:
                job.meet("a barrier")
        return self

    def __repr__(self) -> str:
        policy = self._settings.policy
        keys = ", ".join(f"{key!r}: {_describe(r.value)}" for key, r in self._records.items())
        options = {
            "optimizer": policy.optimizer,
            "updater": policy.updater,
            "compression": policy.compression,
            "donate": self._settings.donate or None,
        }
        shown = "".join(f", {name}={x!r}" for name, x in options.items() if x is not None)
        return f"KVStore({self.type!r}, {{{keys}}}{shown})"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Record]], Hashable]:
        children = [(jax.tree_util.DictKey(k), self._records[k]) for k in sorted(self._records)]
        return children, (self._settings, tuple(self._records))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[Record]) -> KVStore:
        settings, keys = static
        records = dict(zip(sorted(keys), children, strict=True))
        return _assemble(settings, {key: records[key] for key in keys})

    @property
    def _job(self) -> Job | None:
        return join() if self._settings.type == "dist_sync" else None

    def _is_blank(self) -> bool:
        return not self._records and not self._settings.policy.takes_gradients

    def _holding(self, key: Key, params: Any, optimizer_state: Any) -> KVStore:
        """A trainer keeps its whole tree under one key, so that the optimizer sees it whole."""
        return _assemble(self._settings, {key: Record(params, optimizer_state, None)})

    def _held(self, key: Key) -> tuple[Any, Any]:
        return self._records[key].value, self._records[key].optimizer_state

    def _record(self, key: Key) -> Record:
        record = self._records[key]
        value = record.value
        is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
        if is_concrete and value.is_deleted():
            raise KVStoreError(
                f"This store's memory for the key {key!r} was donated to a later store. Use the "
                "one that the last call returned: `kv = kv.push(...)`."
            )
        # `jax.device_get` and some checkpoint readers leave NumPy arrays here.
        return record if isinstance(value, jax.Array) else jax.tree.map(jnp.array, record)

    def _readable(self, key: Key) -> tuple[jax.Array, Any]:
        """A key's stored value, and its optimizer state if reads must go through that."""
        value, state, _ = self._record(key)
        return value, state if state is not None and lags(state) else None

    def _applied(
        self, records: dict[Key, Record], values: dict[Key, list[Any]], axis_name: Hashable | None
    ) -> KVStore:
        policy, donate = self._settings.policy, self._settings.donate
        if axis_name is None and not is_traced((records, values)):
            updated = push_eagerly(policy, records, values, self.type == "device", donate)
        else:
            received = [list(map(receive, parts)) for parts in values.values()]
            pushes = tuple(map(Push, values))
            results = apply_pushes(policy, pushes, list(records.values()), received, axis_name)
            updated = dict(zip(values, results, strict=True))
        return _assemble(self._settings, self._records | updated)

    def _with_policy(self, policy: Policy) -> KVStore:
        settings, records = self._settings._replace(policy=policy), {}
        for key, record in self._records.items():
            value, state = self._readable(key)
            value = value if state is None else caught_up(key, value, state)
            records[key] = Record(value, _fresh_state(settings, key, value), record.residual)
        return _assemble(settings, records)


def _assemble(settings: _Settings, records: dict[Key, Record]) -> KVStore:
    store = object.__new__(KVStore)
    store._settings, store._records = settings, records
    return store


def _fresh_state(settings: _Settings, key: Key, stored: jax.Array) -> Any:
    optimizer = settings.policy.optimizer
    if optimizer is None or not arguments.is_float(stored):
        return None
    return unaliased(optimizer.init({key: stored}), stored)


def _from_rank_0(job: Job, values: dict[Key, Any]) -> list[Any]:
    shared = agreed(job, "init", "the key ", values)
    return [shared[key] for key in values]


def _fresh_residual(settings: _Settings, key: Key, stored: jax.Array) -> jax.Array | None:
    is_compressed = settings.policy.compression is not None and key not in settings.uncompressed
    if not is_compressed or not arguments.is_float(stored):
        return None
    return jnp.zeros((settings.num_residuals, *stored.shape), jnp.float32)


def _check_axis(axis_name: Hashable | None, job: Job | None) -> None:
    if axis_name is None:
        return
    try:
        size = jax.lax.axis_size(axis_name)
    except NameError:
        raise KVStoreError(
            f"No mapped axis is named {axis_name!r}. Use `axis_name` only inside a `pmap` or "
            "`shard_map` with that axis; outside, push a list with one value per device."
        ) from None
    if job is not None and size != jax.device_count():
        raise KVStoreError(
            f'A "dist_sync" push sums over all {jax.device_count()} devices of the job, but the '
            f"axis {axis_name!r} has {size}. Map over `jax.devices()`, or push outside the map."
        )


def _describe(value: Any) -> str:
    if not jax.tree_util.all_leaves([value]):  # A trainer's parameters.
        return f"{len(jax.tree.leaves(value))} arrays"
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):  # `tree.map` put it here.
        return repr(value)
    return f"{value.dtype}{list(value.shape)}"
