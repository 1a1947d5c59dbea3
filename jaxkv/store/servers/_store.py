"""The store whose values live on servers."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import io_callback

from jaxkv.optim._settings import NON_NEGATIVE, check_number
from jaxkv.sparse._ids import is_traced
from jaxkv.sparse._row_sparse import RowSparse, is_row_sparse
from jaxkv.store import _arguments as arguments
from jaxkv.store._base import Key, KVStoreBase, KVStoreError
from jaxkv.store._compression import Compression
from jaxkv.store._eager import is_tracing
from jaxkv.store._host_rows import HostRows
from jaxkv.store._membership import DEFAULT_TIMEOUT, type_facts
from jaxkv.store._pull import pull_rows, pull_whole
from jaxkv.store._transfer import rows_at
from jaxkv.store._update import Policy, Record, Updater, as_dense
from jaxkv.store.servers import _exchange
from jaxkv.store.servers._blocks import Dealer, Parcel
from jaxkv.store.servers._holding import WHOLE
from jaxkv.store.servers._link import Link
from jaxkv.store.servers._remote_tree import RemoteTree
from jaxkv.store.servers._team import team

_pack = jax.jit(Dealer.pack, static_argnums=(0, 2))


@jax.tree_util.register_static
class ServerStore(KVStoreBase):
    """The `"dist_async"` store, with the calls of `KVStore`. Make one with `create`.

    It is a handle: a call takes effect on the servers, and returns the same store. Each worker's
    push is applied by itself when it arrives, and a worker's pulls hold its own earlier pushes.
    All workers call `init`, `barrier` and the `set_` methods, in the same order.
    """

    supports_sparse = True
    supports_optimizer = True
    type = "dist_async"

    def __init__(self, num_servers: int, timeout: float | None, max_staleness: int | None) -> None:
        self._link = Link(team(), Dealer(num_servers), timeout or DEFAULT_TIMEOUT, max_staleness)
        self._link.team.start_servers(num_servers, self._link.timeout)
        self._policy, self._num_residuals = Policy(), 0
        self._uncompressed: frozenset[Key] = frozenset()
        self._trees: dict[Key, RemoteTree] = {}
        self._records: dict[Key, Any] = {}  # Only each value's type, and this worker's residual.
        self._held: RemoteTree | None = None

    @property
    def rank(self) -> int:
        return self._link.team.rank

    @property
    def num_workers(self) -> int:
        return self._link.team.size

    @property
    def num_servers(self) -> int:
        return self._link.dealer.num_servers

    @property
    def optimizer(self) -> optax.GradientTransformation | None:
        return self._policy.optimizer

    @property
    def compression(self) -> Compression | None:
        return self._policy.compression

    def keys(self) -> list[Key]:
        return list(self._records)

    def init(self, key: Any, value: Any) -> Self:
        """Adds new keys, with the values of rank 0."""
        _refuse_in_jit("init", value)
        given = arguments.initial_values(key, value, self._records)
        values = {k: as_dense(x, x.dtype) if is_row_sparse(x) else x for k, x in given.items()}
        types = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in values.items()}
        trees = {k: self._new_tree({k: types[k]}, sorted(types).index(k)) for k in types}

        def send() -> None:
            for one, tree in trees.items():
                tree.send({one: values[one]}, is_function=False)

        self._link.once("init", type_facts("the key ", types) | self._policy.facts, send)
        self._trees |= trees
        self._records |= {one: self._fresh_record(one, like) for one, like in types.items()}
        return self

    def push(self, key: Any, value: Any, *, axis_name: Hashable | None = None) -> Self:
        """Sends the sum of this worker's values, and does not wait for it to be applied."""
        if axis_name is not None:
            raise KVStoreError(
                'A "dist_async" store cannot be pushed to inside `pmap` or `shard_map`. Sum there '
                "with `jaxkv.allreduce`, and push the result outside."
            )
        values = arguments.pushed_values(key, value, self._records, self._policy)
        trees = [self._trees[one] for one in values]

        def send(parcels: list[Parcel]) -> None:
            _exchange.push({t: [p] for t, p in zip(trees, _exchange.on_host(parcels), strict=True)})

        if not values:
            return self
        if is_traced(values) or is_tracing():
            parcels = [self._traced_parcel(one, parts) for one, parts in values.items()]
            io_callback(send, None, parcels, ordered=True)
            return self
        jax.effects_barrier()
        packed = {one: self._parcel(one, parts) for one, parts in values.items()}
        send([parcel for parcel, _ in packed.values()])
        for one, (_, residual) in packed.items():
            self._records[one] = self._records[one]._replace(residual=residual)
        return self

    def pull(self, key: Any, out: Any = None, *, ignore_sparse: bool = True) -> Any:
        """As `KVStore.pull`."""
        requests = arguments.pull_requests(key, out, self._records)
        types = {one: self._records[one].value for one, _ in requests}

        def fetch() -> list[np.ndarray]:
            arrays = _exchange.start_pull({self._trees[one]: [WHOLE] for one in types})()
            return [array for (array,) in arrays]

        fetched = _from_servers(fetch, list(types.values())) if types else []
        values = dict(zip(types, map(jnp.array, fetched), strict=True))
        pulled = [pull_whole(k, values[k], like, ignore_sparse, False) for k, like in requests]
        return pulled if arguments.is_list(key) else pulled[0]

    def row_sparse_pull(self, key: Any, row_ids: Any, out: Any = None) -> Any:
        """As `KVStore.row_sparse_pull`. Only the distinct rows travel."""
        pulled = []
        requests = arguments.pull_requests(key, out, self._records)
        for (one, like), ids in zip(requests, arguments.ids_per_key(key, row_ids), strict=True):
            read = functools.partial(_read_rows, self._trees[one])
            pulled.append(pull_rows(one, self._records[one].value, ids, like, read))
        return pulled if arguments.is_list(key) else pulled[0]

    def pushpull(
        self, key: Any, value: Any, out: Any = None, *, axis_name: Hashable | None = None
    ) -> tuple[Self, Any]:
        """Does `push` and then `pull`."""
        if out is not None:  # A bad `out` must not leave a push behind.
            for one, like in arguments.pull_requests(key, out, self._records):
                fill = functools.partial(pull_whole, one, out=like, ignore_sparse=True, copy=False)
                jax.eval_shape(fill, self._records[one].value)
        return self, self.push(key, value, axis_name=axis_name).pull(key, out)

    def broadcast(self, key: Any, value: Any, out: Any = None) -> tuple[Self, Any]:
        """Does `init` and then `pull`. No worker goes on to push before all have pulled."""
        pulled = self.init(key, value).pull(key, out)
        return self.barrier(), pulled

    def set_optimizer(self, optimizer: optax.GradientTransformation) -> Self:
        """As `KVStore.set_optimizer`. With several servers it must go row by row."""
        return self._set_policy("set_optimizer", self._policy.with_optimizer(optimizer))

    def set_updater(self, updater: Updater) -> Self:
        """As `KVStore.set_updater`. Each server compiles it, and hands it only its own rows."""
        return self._set_policy("set_updater", self._policy.with_updater(updater))

    def set_learning_rate(self, learning_rate: float) -> Self:
        """As `KVStore.set_learning_rate`. It takes effect at once, for all workers' pushes."""
        _refuse_in_jit("set_learning_rate", learning_rate)
        check_number("learning_rate", learning_rate, NON_NEGATIVE)
        if self.optimizer is None:
            raise KVStoreError("This store has no optimizer, and so no rate. Use `set_optimizer`.")
        jax.effects_barrier()
        for tree in self._trees.values():
            tree.set_learning_rate(learning_rate)
        return self

    def set_gradient_compression(
        self,
        kind: str,
        threshold: float = 0.5,
        *,
        num_devices: int | None = None,
        exclude: Any = (),
    ) -> Self:
        """As `KVStore.set_gradient_compression`. Each worker keeps its own residuals."""
        compression, count = Compression(kind, threshold), arguments.residual_count(num_devices)
        self._uncompressed = frozenset(arguments.as_keys(exclude, self._records))
        self._policy = dataclasses.replace(self._policy, compression=compression)
        self._num_residuals = count
        self._records = {k: self._fresh_record(k, r.value) for k, r in self._records.items()}
        return self

    def barrier(self) -> Self:
        """Waits for the workers that are still there, and until all their pushes are applied."""
        _refuse_in_jit("barrier")
        self._link.team.meet("a barrier", self._link.timeout)
        return self

    def __repr__(self) -> str:
        keys = {key: f"{x.dtype}{list(x.shape)}" for key, (x, _, _) in self._records.items()}
        return f"<'dist_async' store of {keys} on {self.num_servers} servers>"

    def _is_blank(self) -> bool:
        return not self._records and not self._policy.takes_gradients

    def _for_trainer(self, optimizer: optax.GradientTransformation) -> "ServerStore":
        """A store on the same servers, so that this one stays blank."""
        store = self._holding(None)
        store._policy = self._policy.with_optimizer(optimizer)
        return store

    def _holding(self, tree: RemoteTree | None) -> "ServerStore":
        """The store of a trainer's state, which keeps all the parameters as one tree."""
        store = copy.copy(self)
        store._trees, store._records, store._held = {}, {}, tree
        return store

    def _new_tree(self, types: Any, position: int = 0) -> RemoteTree:
        """All workers create it at their next meeting, and so give it the same number."""
        number = (self._link.team.meetings + 1) << 32 | position
        return RemoteTree(self._link, number, types, self._policy)

    def _fresh_record(self, key: Key, like: Any) -> Record:
        is_compressed = self.compression is not None and key not in self._uncompressed
        if not (is_compressed and arguments.is_float(like)):
            return Record(like)
        return Record(like, None, jnp.zeros((self._num_residuals, *like.shape), jnp.float32))

    def _set_policy(self, call: str, policy: Policy) -> Self:
        _refuse_in_jit(call)
        plans = {tree: tree.plan_state(policy) for tree in self._trees.values()}

        def send() -> None:
            for tree in plans:
                tree.call(call, "set_policy", policy)

        self._link.once(call, policy.facts, send)
        for tree, plan in plans.items():
            tree.adopt(policy, plan)
        self._policy = policy
        return self

    def _parcel(self, key: Key, parts: list[Any]) -> tuple[Parcel, Any]:
        residual = self._records[key].residual
        if all(map(is_row_sparse, parts)):
            return Parcel(rows=HostRows.joined([HostRows.of(part) for part in parts])), residual
        if len(parts) == 1 and residual is None:
            return Parcel(parts[0]), None
        parts = jax.device_put(parts, jax.local_devices()[0])
        return _pack(self._link.dealer, parts, self.compression, residual)

    def _traced_parcel(self, key: Key, parts: list[Any]) -> Parcel:
        if self._records[key].residual is not None and not all(map(is_row_sparse, parts)):
            raise KVStoreError(
                'A "dist_async" store keeps its residuals outside `jit`. Push compressed keys '
                "outside it, or use `Trainer`."
            )
        return self._link.dealer.pack(parts, None, None)[0]


def _from_servers(fetch: Callable[..., Any], types: Any, *inputs: Any) -> Any:
    """Calls `fetch` now, or inside `jit` each time that the program runs."""
    if is_traced(inputs) or is_tracing():
        return io_callback(fetch, types, *inputs, ordered=True)
    jax.effects_barrier()
    return fetch(*inputs)


def _read_rows(tree: RemoteTree, id_arrays: list[Any], _: Any) -> list[RowSparse]:
    (like,) = tree.leaf_types

    def fetch(padded: Any) -> np.ndarray:
        padded = np.asarray(padded)
        ids = padded[: np.searchsorted(padded, like.shape[0])]
        ((rows,),) = _exchange.start_pull({tree: [ids]})()
        padding = np.zeros((len(padded) - len(ids), *like.shape[1:]), like.dtype)
        return np.concatenate([rows, padding])

    def read(ids: Any) -> RowSparse:
        rows = _from_servers(
            fetch, jax.ShapeDtypeStruct((len(ids), *like.shape[1:]), like.dtype), ids
        )
        if is_traced(rows):
            return RowSparse(ids, rows, like.shape)
        return rows_at(ids, rows, like.shape, None)

    return [read(ids) for ids in id_arrays]


def _refuse_in_jit(call: str, argument: Any = None) -> None:
    if is_traced(argument) or is_tracing():
        raise KVStoreError(f'Call `{call}` of a "dist_async" store outside `jit`.')
