"""The key-value store of one process."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from jaxkv.sparse._ids import is_traced
from jaxkv.store import _arguments as arguments
from jaxkv.store._base import Key, KVStoreBase, KVStoreError
from jaxkv.store._compression import Compression
from jaxkv.store._eager import push_eagerly
from jaxkv.store._pull import holds_id_arrays, pull_rows, pull_whole
from jaxkv.store._update import Policy, Push, Record, Updater, apply_pushes, as_stored

_TYPES = ("local", "device")


class _Settings(NamedTuple):
    """The static part of a store, apart from its keys."""

    type: str
    donate: bool
    policy: Policy = Policy()
    num_residuals: int = 0
    uncompressed: frozenset[Key] = frozenset()


def create(
    name: str = "local",
    *,
    optimizer: optax.GradientTransformation | None = None,
    donate: bool = False,
) -> KVStore:
    """Makes an empty `KVStore`.

    Args:
        name: `"local"` copies pushed values to the device that holds their key and sums them
            there. `"device"` sums them with a collective across the devices that hold them.
        optimizer: As for `KVStore.set_optimizer`.
        donate: Whether an eager push may reuse the old store's memory, so that a sparse push costs
            only its rows. The old store cannot be used afterwards. Arrays given to the store or
            pulled from it always stay valid.

    Examples:
        >>> kv = create("device").init("w", jnp.zeros(2))
        >>> kv.push("w", [jnp.ones(2)] * 4).pull("w").tolist()
        [4.0, 4.0]
    """
    store = KVStore(name, donate=donate)
    return store if optimizer is None else store.set_optimizer(optimizer)


@jax.tree_util.register_pytree_with_keys_class
class KVStore(KVStoreBase):
    """Named arrays that are updated by pushing values and read by pulling them.

    A store is an immutable pytree: a call that changes something returns the new store. It passes
    through `jit`, `scan`, `pmap` and `shard_map`. Make one with `create`.

    Keys are all ints or all strings. Every call takes one key, or a list of keys with a list of
    arguments to match. Misuse raises `KVStoreError`, at the call or while tracing.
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
        return 0

    @property
    def num_workers(self) -> int:
        """The number of processes that share the store."""
        return 1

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
        keys = arguments.as_keys(key, records)
        for one, given in zip(keys, arguments.one_per_key(key, value, "value"), strict=True):
            if one in records:
                raise KVStoreError(
                    f"The key {one!r} is already in the store. Change it with `push`."
                )
            first, *others = arguments.as_values(one, given)
            if others:
                raise KVStoreError(
                    f"A key starts from one array, but {one!r} got a list of {len(others) + 1}. "
                    "Pass one device's copy, or make an array of the list with `jnp.asarray`."
                )
            stored = as_stored(first, first.dtype)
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
        policy, values = self._settings.policy, self._pushed_values(key, value)
        records = {one: self._record(one) for one in values}
        if axis_name is None and not is_traced((records, values)):
            updated = push_eagerly(
                policy, records, values, self.type == "device", self._settings.donate
            )
        else:
            _check_axis(axis_name)
            pushes = tuple(map(Push, values))
            results = apply_pushes(
                policy, pushes, list(records.values()), list(values.values()), axis_name
            )
            updated = dict(zip(values, results, strict=True))
        return _assemble(self._settings, self._records | updated)

    def pull(self, key: Any, out: Any = None, *, ignore_sparse: bool = True) -> Any:
        """Returns the value of a key, or a list for a list of keys.

        Args:
            key: One key or a list.
            out: For each key a template, or a list of them. The result is what they would hold,
                with their dtypes and devices.
            ignore_sparse: Whether a `RowSparse` template comes back unchanged. If not, the result
                lists every row.
        """
        keys = arguments.known_keys(key, self._records)
        outs = [None] * len(keys) if out is None else arguments.one_per_key(key, out, "out")
        # A donating push will overwrite the stored array, so the caller gets a copy.
        pulled = [
            pull_whole(one, self._record(one).value, like, ignore_sparse, self._settings.donate)
            for one, like in zip(keys, outs, strict=True)
        ]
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
        keys = arguments.known_keys(key, self._records)
        outs = [None] * len(keys) if out is None else arguments.one_per_key(key, out, "out")
        ids = [row_ids] * len(keys)
        if arguments.is_list(key) and holds_id_arrays(row_ids, nested_lists_count=True):
            ids = arguments.one_per_key(key, row_ids, "row_ids")
        pulled = [
            pull_rows(one, self._record(one).value, own_ids, like)
            for one, own_ids, like in zip(keys, ids, outs, strict=True)
        ]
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
        if not isinstance(optimizer, optax.GradientTransformation):
            raise KVStoreError(
                f"Expected an optimizer such as `jaxkv.sgd(0.1)`, but got {optimizer!r}. For a "
                "plain function, use `set_updater`."
            )
        return self._with_policy(Policy(optimizer, None, self.compression))

    def set_updater(self, updater: Updater) -> KVStore:
        """Sends each pushed sum through a function, in place of any earlier optimizer or updater.

        Args:
            updater: `updater(key, merged, stored)` returns the key's new value. `merged` is in
                float32 or wider for a float key, and is a coalesced `RowSparse` if all pushed
                values were sparse. With `donate=True` it is compiled, so it must be pure.
        """
        if not callable(updater) or not isinstance(updater, Hashable):
            raise KVStoreError(
                "An updater must be a hashable function `(key, merged, stored) -> new_stored`, "
                f"but got {updater!r}. For an optimizer, use `set_optimizer`."
            )
        return self._with_policy(Policy(None, updater, self.compression))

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
        num_devices = jax.local_device_count() if num_devices is None else num_devices
        if not isinstance(num_devices, int) or num_devices < 1:
            raise KVStoreError(f"num_devices must be a positive int, but got {num_devices!r}.")
        policy = self._settings.policy
        settings = self._settings._replace(
            policy=Policy(policy.optimizer, policy.updater, Compression(kind, threshold)),
            num_residuals=num_devices,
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
        """Waits until every push so far has been applied, and returns the store."""
        if not is_traced(self):
            jax.block_until_ready([self._record(key) for key in self._records])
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

    def _is_blank(self) -> bool:
        policy = self._settings.policy
        return not self._records and policy.optimizer is None and policy.updater is None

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

    def _pushed_values(self, key: Any, value: Any) -> dict[Key, list[Any]]:
        """Each key's checked values: int keys in ascending order, strings in that of `init`."""
        policy = self._settings.policy
        is_gradient = policy.optimizer is not None or policy.updater is not None
        values: dict[Key, list[Any]] = {}
        keys = arguments.known_keys(key, self._records)
        for one, given in zip(keys, arguments.one_per_key(key, value, "value"), strict=True):
            stored = self._records[one].value
            if policy.optimizer is not None and not arguments.is_float(stored):
                raise KVStoreError(
                    f"The key {one!r} holds {stored.dtype}, which an optimizer cannot train. Keep "
                    "it in a store without one."
                )
            for part in arguments.as_values(one, given):
                arguments.check_shape(one, part, stored, "value")
                arguments.check_dtype(one, part, stored, is_gradient)
                values.setdefault(one, []).append(part)
        if len(values) < 2:
            return values
        order = sorted(values) if isinstance(keys[0], int) else self._records
        return {one: values[one] for one in order if one in values}

    def _with_policy(self, policy: Policy) -> KVStore:
        settings = self._settings._replace(policy=policy)
        records = {
            key: record._replace(
                optimizer_state=_fresh_state(settings, key, self._record(key).value)
            )
            for key, record in self._records.items()
        }
        return _assemble(settings, records)


def _assemble(settings: _Settings, records: dict[Key, Record]) -> KVStore:
    store = object.__new__(KVStore)
    store._settings, store._records = settings, records
    return store


def _fresh_state(settings: _Settings, key: Key, stored: jax.Array) -> Any:
    optimizer = settings.policy.optimizer
    if optimizer is None or not arguments.is_float(stored):
        return None
    state = optimizer.init({key: stored})
    # State may start as the weight itself, or as one array twice; a buffer is donated only once.
    seen = {id(stored)}

    def distinct(leaf: Any) -> Any:
        is_repeat = id(leaf) in seen
        seen.add(id(leaf))
        return jnp.copy(leaf) if is_repeat else leaf

    return jax.tree.map(distinct, state)


def _fresh_residual(settings: _Settings, key: Key, stored: jax.Array) -> jax.Array | None:
    is_compressed = settings.policy.compression is not None and key not in settings.uncompressed
    if not is_compressed or not arguments.is_float(stored):
        return None
    return jnp.zeros((settings.num_residuals, *stored.shape), jnp.float32)


def _check_axis(axis_name: Hashable | None) -> None:
    if axis_name is None:
        return
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        raise KVStoreError(
            f"No mapped axis is named {axis_name!r}. Use `axis_name` only inside a `pmap` or "
            "`shard_map` with that axis; outside, push a list with one value per device."
        ) from None


def _describe(value: Any) -> str:
    if not jax.tree_util.all_leaves([value]):  # A trainer's parameters.
        return f"{len(jax.tree.leaves(value))} arrays"
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):  # `tree.map` put it here.
        return repr(value)
    return f"{value.dtype}{list(value.shape)}"
