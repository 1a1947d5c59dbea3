"""What the store's front end needs of the place where its keys are."""

import abc
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax

from jaxkv.core import PyTree, Shaped, is_float
from jaxkv.distributed import ProcessGroup
from jaxkv.distributed.reducers import LocalReducer, Reducer, receive
from jaxkv.sparse import RowSparse
from jaxkv.store.servers import AsyncGroup
from jaxkv.tables import LocalTable, Policy, Table

from ._base import Key


class KeyRecord(NamedTuple):
    """All that a store holds for one key. The fields' names appear in checkpoints.

    Attributes:
        value: The stored array. On servers, only its type.
        optimizer_state: The optimizer's state for `{key: value}`, or None. On servers, the table.
        residual: What compression left out, with one leading row for each position in the pushed
            list; None if the key is not compressed.
    """

    value: jax.Array
    optimizer_state: PyTree = None
    residual: jax.Array | None = None


class StoreSettings(NamedTuple):
    """The static part of a store, apart from its keys."""

    type: str
    donate: bool
    policy: Policy = Policy()
    num_residuals: int = 0
    uncompressed: frozenset[Key] = frozenset()
    timeout: float | None = None
    servers: AsyncGroup | None = None

    def policy_for(self, like: Shaped) -> Policy:
        """The policy for a key of this type. An optimizer leaves out keys that are not floats."""
        return self.policy if self.policy.optimizer is None or is_float(like) else Policy()

    def new_residual(self, key: Key, like: Shaped) -> jax.Array | None:
        reducer = LocalReducer(self.policy.compression, self.uncompressed)
        return reducer.new_residual(key, like, self.num_residuals)


Records = dict[Key, KeyRecord]


@dataclasses.dataclass
class StoreBackend(abc.ABC):
    """Where a store's keys are kept. It gets checked arguments, and returns changed records."""

    settings: StoreSettings

    @abc.abstractmethod
    def group(self) -> ProcessGroup:
        """The workers that share the store."""

    @abc.abstractmethod
    def table(self, key: Key, record: KeyRecord) -> Table:
        """The table of the tree `{key: value}`, so that masks and noise can go by the key."""

    @abc.abstractmethod
    def record(self, old: KeyRecord, table: Table) -> KeyRecord:
        """The inverse of `table`."""

    @abc.abstractmethod
    def before(self, call: str, records: Records, argument: object = None) -> None:
        """Called before any call but a push or a pull, to order it after the earlier ones."""

    @abc.abstractmethod
    def init(self, values: dict[Key, Any]) -> Records:
        """Adds keys, as yet without residuals."""

    @abc.abstractmethod
    def push(
        self, records: Records, values: dict[Key, list[Any]], axis_name: Hashable | None
    ) -> Records: ...

    @abc.abstractmethod
    def pull(self, records: Records) -> dict[Key, jax.Array]:
        """The keys' values, as arrays that stay valid after later pushes."""

    @abc.abstractmethod
    def read_rows(
        self, key: Key, record: KeyRecord, id_arrays: Any, templates: Any
    ) -> list[RowSparse]:
        """A `RowSparse` for each array of distinct ids, which are in order and then padded."""

    @abc.abstractmethod
    def restart(self, call: str, records: Records) -> Records:
        """Starts the optimizer states afresh, under the policy of the settings."""

    @abc.abstractmethod
    def barrier(self, records: Records) -> None: ...


def residuals_of(records: Records) -> dict[Key, jax.Array | None]:
    return {key: record.residual for key, record in records.items()}


def with_residuals(records: Records, residuals: Mapping[Key, jax.Array | None]) -> Records:
    return {key: record._replace(residual=residuals[key]) for key, record in records.items()}


def pushed(policy: Policy, reducer: Reducer, records: Records, values: dict[Key, Any]) -> Records:
    """Sums each key's values and applies them, as a pure function."""
    received = {key: list(map(receive, own)) for key, own in values.items()}
    sums, residuals = reducer.reduce(received, residuals_of(records))
    updated = {}
    for key, message in sums.items():
        value, state, _ = records[key]
        table = LocalTable({key: value}, state, policy).push({f"[{key!r}]": message})
        updated[key] = KeyRecord(table.params[key], table.opt_state, residuals[key])
    return updated
