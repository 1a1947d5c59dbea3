"""The back end whose keys are on servers: `"dist_async"`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jaxkv.common import NON_NEGATIVE, KVStoreError, check_number, types_of
from jaxkv.distributed import type_signature
from jaxkv.reducers import LocalReducer, Message, outgoing, rows_at
from jaxkv.servers import AsyncGroup, RemoteTable, pull_from_servers, push_to_servers
from jaxkv.sparse import RowSparse
from jaxkv.tables import WHOLE
from jaxkv.tracing import is_tracing

from ._backend import Backend, Record, Records, Settings, name_of, residuals_of, with_residuals
from ._base import Key


@dataclasses.dataclass(frozen=True, eq=False)
class OnServers(Backend):
    """Each key is a `RemoteTable`. Inside `jit`, pushes and pulls are callbacks, in their order."""

    servers: AsyncGroup
    tables: dict[Key, RemoteTable] = dataclasses.field(default_factory=dict)

    @property
    def group(self) -> AsyncGroup:
        return self.servers

    def init(self, settings: Settings, values: dict[Key, Any]) -> Records:
        _refuse_in_jit("init", values)
        types = types_of(values)  # In the order of the keys, which is the same on all workers.
        tables = {
            key: RemoteTable(self.group, {key: like}, settings.policy_for(like), position)
            for position, (key, like) in enumerate(types.items())
        }

        def create() -> None:
            for key, table in tables.items():
                table.create({key: values[key]}, is_function=False)

        self.group.once(
            "init", type_signature("the key ", types) | settings.policy.signature, create
        )
        self.tables.update(tables)
        return {key: Record(types[key]) for key in values}

    def push(
        self, settings: Settings, records: Records, values: dict[Key, list[Any]], axis_name: Any
    ) -> Records:
        if axis_name is not None:
            raise KVStoreError(
                'A "dist_async" store cannot be pushed to inside `pmap` or `shard_map`. Sum there '
                "with `jaxkv.allreduce`, and push the result outside."
            )
        residuals, is_compiled = residuals_of(records), is_tracing(values)
        if not is_compiled:
            values = {key: outgoing(own, residuals[key]) for key, own in values.items()}
        sums, residuals = LocalReducer(settings.policy.compression).reduce(values, residuals)
        if is_compiled and any(message.words is not None for message in sums.values()):
            raise KVStoreError(
                'A "dist_async" store keeps its residuals outside `jit`. Push compressed keys '
                "outside it, or use `Trainer`."
            )

        def send(messages: list[Message]) -> None:
            pairs = zip(records, jax.tree.map(np.asarray, messages), strict=True)
            push_to_servers({self.tables[key]: {name_of(key): message} for key, message in pairs})

        _call(send, None, [sums[key].leaving() for key in records], is_compiled=is_compiled)
        return with_residuals(records, residuals)

    def pull(self, settings: Settings, records: Records) -> dict[Key, jax.Array]:
        def fetch() -> list[np.ndarray]:
            pulled = pull_from_servers({self.tables[key]: {name_of(key): WHOLE} for key in records})
            return [array for table in pulled() for array in table.values()]

        arrays = _call(
            fetch, [record.value for record in records.values()], is_compiled=is_tracing()
        )
        return dict(zip(records, map(jnp.array, arrays), strict=True))

    def read_rows(
        self, key: Key, record: Record, id_arrays: list[Any], templates: Any
    ) -> list[RowSparse]:
        shape, dtype = record.value.shape, record.value.dtype

        def fetch(padded: Any) -> np.ndarray:
            ids = np.asarray(padded)
            rows = self.tables[key].pull(name_of(key), ids[: np.searchsorted(ids, shape[0])])
            return np.concatenate([rows, np.zeros((len(ids) - len(rows), *shape[1:]), dtype)])

        def read(ids: Any) -> RowSparse:
            like = jax.ShapeDtypeStruct((len(ids), *shape[1:]), dtype)
            return rows_at(ids, _call(fetch, like, ids, is_compiled=is_tracing(ids)), shape, None)

        return [read(ids) for ids in id_arrays]

    def set_policy(self, call: str, settings: Settings, records: Records) -> Records:
        _refuse_in_jit(call)
        policies = {self.tables[key]: settings.policy_for(x.value) for key, x in records.items()}
        specs = {table: table.check(policy) for table, policy in policies.items()}

        def send() -> None:
            for table, policy in policies.items():
                table.call(call, "set_policy", policy)

        self.group.once(call, settings.policy.signature, send)
        for table, policy in policies.items():
            table.adopt(policy, specs[table])
        return {}

    def set_learning_rate(self, records: Records, learning_rate: float) -> Records:
        _refuse_in_jit("set_learning_rate", learning_rate)
        check_number("learning_rate", learning_rate, NON_NEGATIVE)
        jax.effects_barrier()
        for key in records:
            self.tables[key].with_learning_rate(learning_rate)
        return {}

    def barrier(self, records: Records) -> None:
        _refuse_in_jit("barrier")
        self.group.rendezvous("a barrier")

    def arrays(self, key: Key, record: Record) -> Record:
        params, state = self.tables[key].arrays()
        return Record(params[key], state, record.residual)

    def with_arrays(self, key: Key, record: Record, restored: Record) -> Record:
        self.tables[key].with_arrays({key: restored.value}, restored.optimizer_state)
        return record._replace(residual=restored.residual)


def _call(function: Callable[..., Any], types: Any, *inputs: Any, is_compiled: bool) -> Any:
    """Calls `function` now, or inside `jit` each time that the program runs."""
    if is_compiled:
        return io_callback(function, types, *inputs, ordered=True)
    jax.effects_barrier()
    return function(*inputs)


def _refuse_in_jit(call: str, argument: Any = None) -> None:
    if is_tracing(argument):
        raise KVStoreError(f'Call `{call}` of a "dist_async" store outside `jit`.')
