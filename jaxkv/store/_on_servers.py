"""The back end whose keys are on servers: `"dist_async"`."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jaxkv.core import KVStoreError, PyTree, types_of
from jaxkv.core.tracing import is_tracing
from jaxkv.distributed import type_signature
from jaxkv.distributed.reducers import LocalReducer, Message, outgoing, rows_at
from jaxkv.sparse import RowSparse
from jaxkv.store.servers import AsyncGroup, RemoteTable, pull_from_servers, push_to_servers
from jaxkv.tables import WHOLE, Table

from ._backend import KeyRecord, Records, StoreBackend, residuals_of, with_residuals
from ._base import Key


class OnServers(StoreBackend):
    """Each key is a `RemoteTable`. Inside `jit`, pushes and pulls are callbacks, in their order."""

    def group(self) -> AsyncGroup:
        assert self.settings.servers is not None
        return self.settings.servers

    def table(self, key: Key, record: KeyRecord) -> RemoteTable:
        return record.optimizer_state

    def record(self, old: KeyRecord, table: Table) -> KeyRecord:
        return old

    def before(self, call: str, records: Records, argument: object = None) -> None:
        if is_tracing(argument):
            raise KVStoreError(f'Call `{call}` of a "dist_async" store outside `jit`.')
        jax.effects_barrier()

    def init(self, values: dict[Key, Any]) -> Records:
        self.before("init", {}, values)
        types = types_of(values)  # In the order of the keys, which is the same on all workers.
        tables = {
            key: RemoteTable(self.group(), {key: like}, self.settings.policy_for(like), position)
            for position, (key, like) in enumerate(types.items())
        }

        def create() -> None:
            for key, table in tables.items():
                table.create({key: values[key]}, is_function=False)

        signature = type_signature("the key ", types) | self.settings.policy.signature
        self.group().once("init", signature, create)
        return {key: KeyRecord(types[key], tables[key]) for key in values}

    def push(
        self, records: Records, values: dict[Key, list[Any]], axis_name: Hashable | None
    ) -> Records:
        if axis_name is not None:
            raise KVStoreError(
                'A "dist_async" store cannot be pushed to inside `pmap` or `shard_map`. Sum there '
                "with `jaxkv.allreduce`, and push the result outside."
            )
        residuals, is_compiled = residuals_of(records), is_tracing(values)
        if not is_compiled:
            values = {key: outgoing(own, residuals[key]) for key, own in values.items()}
        sums, residuals = LocalReducer(self.settings.policy.compression).reduce(values, residuals)
        if is_compiled and any(message.words is not None for message in sums.values()):
            raise KVStoreError(
                'A "dist_async" store keeps its residuals outside `jit`. Push compressed keys '
                "outside it, or use `Trainer`."
            )

        def send(messages: list[Message]) -> None:
            pairs = zip(_tables(records), jax.tree.map(np.asarray, messages), strict=True)
            push_to_servers({table: dict.fromkeys(table.leaf_types, x) for table, x in pairs})

        _call(send, None, [sums[key].leaving() for key in records], is_compiled=is_compiled)
        return with_residuals(records, residuals)

    def pull(self, records: Records) -> dict[Key, jax.Array]:
        types = [record.value for record in records.values()]

        def fetch() -> list[Any]:
            wanted = {table: dict.fromkeys(table.leaf_types, WHOLE) for table in _tables(records)}
            arrays = [array for own in pull_from_servers(wanted)() for array in own.values()]
            return jax.tree.unflatten(jax.tree.structure(types), arrays)

        values = jax.tree.map(jnp.array, _call(fetch, types, is_compiled=is_tracing()))
        return dict(zip(records, values, strict=True))

    def read_rows(
        self, key: Key, record: KeyRecord, id_arrays: Any, templates: Any
    ) -> list[RowSparse]:
        table, shape, dtype = self.table(key, record), record.value.shape, record.value.dtype

        def fetch(padded: Any) -> np.ndarray:
            ids, (name,) = np.asarray(padded), table.leaf_types
            rows = table.pull(name, ids[: np.searchsorted(ids, shape[0])])
            return np.concatenate([rows, np.zeros((len(ids) - len(rows), *shape[1:]), dtype)])

        def read(ids: Any) -> RowSparse:
            like = jax.ShapeDtypeStruct((len(ids), *shape[1:]), dtype)
            return rows_at(ids, _call(fetch, like, ids, is_compiled=is_tracing(ids)), shape, None)

        return [read(ids) for ids in id_arrays]

    def restart(self, call: str, records: Records) -> Records:
        self.before(call, records)
        policies = {table: self.settings.policy_for(like) for like, table, _ in records.values()}
        specs = {table: table.check(policy) for table, policy in policies.items()}

        def send() -> None:
            for table, policy in policies.items():
                table.call(call, "set_policy", policy)

        self.group().once(call, self.settings.policy.signature, send)
        for table, policy in policies.items():
            table.adopt(policy, specs[table])
        return records

    def barrier(self, records: Records) -> None:
        self.before("barrier", records)
        self.group().rendezvous("a barrier")


def _tables(records: Records) -> list[RemoteTable]:
    return [record.optimizer_state for record in records.values()]


def _call(
    function: Callable[..., Any], types: PyTree, *inputs: PyTree, is_compiled: bool
) -> PyTree:
    """Calls `function` now, or inside `jit` each time that the program runs."""
    if is_compiled:
        return io_callback(function, types, *inputs, ordered=True)
    jax.effects_barrier()
    return function(*inputs)
