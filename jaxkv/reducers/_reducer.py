"""The Reducer interface, and the reducers of a list and of a mapped axis."""

import abc
import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxkv.common import KVStoreError, is_float
from jaxkv.sparse import is_row_sparse

from ._compression import Compression
from ._message import Message
from ._sums import gather_over_axis, replicated_axes, sum_over_axis

Messages = dict[Any, Message]
Residuals = dict[Any, Any]
"""By key, what compression has yet to send. The first axis runs over those who send."""


@dataclasses.dataclass(frozen=True)
class Reducer(abc.ABC):
    """Sums the values that several parties have for each key, and owns compression's residuals.

    Attributes:
        compression: How dense values are compressed, if they are.
        uncompressed: The keys that travel exactly all the same.
    """

    compression: Compression | None = None
    uncompressed: Collection[Any] = frozenset()

    def new_residual(self, key: Any, like: Any, count: int, sharding: Any = None) -> Any:
        """Zeros for `count` senders of values like `like`, or None if the key travels exactly."""
        if self.compression is None or key in self.uncompressed or not is_float(like):
            return None
        return jnp.zeros((count, *like.shape), jnp.float32, device=sharding)

    @abc.abstractmethod
    def reduce(self, values: Mapping[Any, Any], state: Any) -> tuple[Messages, Any]:
        """Returns a message with each key's sum, and the next state.

        Args:
            values: For each key, a list of this party's values.
            state: What this reducer carries from call to call: `Residuals`, or a custom store.
        """

    def _own_messages(self, values: Mapping[Any, Any], state: Any) -> tuple[Messages, Residuals]:
        messages, residuals = {}, dict(state)
        for key, own in values.items():
            messages[key], residual = Message.of(own, self.compression, state.get(key))
            residuals |= {} if residual is None else {key: residual}
        return messages, residuals


class LocalReducer(Reducer):
    """There is no other party, so only each list is summed."""

    def reduce(self, values: Mapping[Any, Any], state: Any) -> tuple[Messages, Any]:
        return self._own_messages(values, state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AxisReducer(Reducer):
    """Sums over an axis of `pmap` or `shard_map`. Rows and words travel as they are."""

    axis_name: Hashable

    def reduce(self, values: Mapping[Any, Any], state: Any) -> tuple[Messages, Any]:
        for key, own in values.items():
            is_used = state.get(key) is not None and not all(map(is_row_sparse, own))
            if is_used and replicated_axes(state[key], self.axis_name):
                raise KVStoreError(
                    "With compression each device keeps a residual of its own, but `shard_map` "
                    "was told that the whole store is replicated. Use `kv.partition_specs("
                    f"{self.axis_name!r})` for the store in `in_specs` and `out_specs`."
                )
        messages, residuals = self._own_messages(values, state)
        return {key: self._over_axis(own) for key, own in messages.items()}, residuals

    def _over_axis(self, message: Message) -> Message:
        own = {"dense": message.dense, "rows": message.rows}
        sums = {kind: sum_over_axis(x, self.axis_name) for kind, x in own.items() if x is not None}
        if message.words is not None:
            sums["words"] = gather_over_axis(message.words, self.axis_name)
        return message.replace(**sums)
