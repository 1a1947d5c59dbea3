"""The Reducer interface, what a training step adds to it, and the simplest reducers."""

import abc
import collections
import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, Sharding
from jax.typing import ArrayLike

from jaxkv.core import KVStoreError, PyTree, Shaped, by_name, is_float
from jaxkv.sparse import is_row_sparse

from ._compression import Compression
from ._message import Message
from ._sums import gather_over_axis, replicated_axes, sum_over_axis

Values = Mapping[Any, Any]
"""By key, one party's list of arrays or `RowSparse` values, or else a `Stacked`."""

Messages = dict[Any, Message]
Residuals = dict[Any, Any]
"""By key, what compression has yet to send. The first axis runs over those who send."""


@dataclasses.dataclass(frozen=True)
class Reducer(abc.ABC):
    """Sums the values that several parties have for each key, and owns compression's residuals."""

    compression: Compression | None = None
    uncompressed: Collection[int | str] = frozenset()  # Keys that are never compressed.

    def new_residual(
        self, key: Hashable, like: Shaped, count: int, sharding: Sharding | None = None
    ) -> jax.Array | None:
        """Zeros for `count` senders of values like `like`, or None if the key travels exactly."""
        if self.compression is None or key in self.uncompressed or not is_float(like):
            return None
        return jnp.zeros((count, *like.shape), jnp.float32, device=sharding)

    @abc.abstractmethod
    def reduce(self, values: Values, state: Any) -> tuple[Messages, Any]:
        """Returns a message with each key's sum, and the next state.

        Args:
            values: For each key, a list of this party's values.
            state: What this reducer carries from call to call: `Residuals`, or a custom store.
        """

    def _own_messages(self, values: Values, state: Any) -> tuple[Messages, Residuals]:
        messages, residuals = {}, dict(state)
        for key, own in values.items():
            messages[key], residual = Message.of(own, self.compression, state.get(key))
            residuals |= {} if residual is None else {key: residual}
        return messages, residuals


class LocalReducer(Reducer):
    """Sums each key's list, for a process that has no other party to sum with."""

    def reduce(self, values: Values, state: Any) -> tuple[Messages, Any]:
        return self._own_messages(values, state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AxisReducer(Reducer):
    """Sums over an axis of `pmap` or `shard_map`. Rows and words travel as they are."""

    axis_name: Hashable

    def reduce(self, values: Values, state: Any) -> tuple[Messages, Any]:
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


class Stacked(NamedTuple):
    """In place of a list, one value from each device of a mesh, along a new first axis."""

    value: Any


class Parts(NamedTuple):
    """The gradients that a step has yet to sum.

    Attributes:
        values: By each parameter's name, a list of gradients or a `Stacked`.
        divisor: What their sum is divided by, or None.
    """

    values: Mapping[str, Any]
    divisor: ArrayLike | None = None

    @classmethod
    def of(cls, trees: Sequence[PyTree], divisor: ArrayLike | None = None) -> "Parts":
        """From trees like the parameters, in which None is no gradient."""
        named = [by_name(tree, is_row_sparse) for tree in trees]
        values = ((name, [own[name] for own in named]) for name in named[0])
        return cls(collections.OrderedDict(values), divisor)  # `jit` would sort a plain dict.

    def firsts(self) -> dict[str, Any]:
        """One gradient of each parameter."""
        return {
            name: jax.tree.map(lambda x: x[0], own.value) if isinstance(own, Stacked) else own[0]
            for name, own in self.values.items()
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepReducer(Reducer):
    """A reducer that can serve a trainer on a mesh."""

    mesh: Mesh
    is_compiled: ClassVar[bool] = True  # If not, it runs between two of the step's programs.

    @abc.abstractmethod
    def takes_parts(self) -> bool:
        """Whether it needs each device's own gradient. Otherwise XLA sums them."""

    @abc.abstractmethod
    def of_devices(self, stacked: PyTree) -> Parts:
        """Inside `jit`, the parts for a tree of gradients whose first axis runs over devices."""

    @abc.abstractmethod
    def given(
        self, trees: Sequence[PyTree], divisor: ArrayLike | None, capacities: list[int]
    ) -> Parts:
        """The parts for a user's own gradients. `capacities` bounds each leaf's entries."""

    @abc.abstractmethod
    def mean(self, parts: Parts, state: Any, finite: jax.Array | bool) -> tuple[Any, Any, Any]:
        """Returns the gradients by name, the next state, and whether `finite` holds for them too.

        If it does not, the gradients may be None, and nothing of them stays in the state.
        """
