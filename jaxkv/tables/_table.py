"""The Table interface."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.common import by_name, map_with_name
from jaxkv.optim.catch_up import settle
from jaxkv.optim.state import Unapplied, unapplied, with_learning_rate
from jaxkv.sparse import as_array, rows_of

from ._policy import Policy

Result = TypeVar("Result")


class Reads(NamedTuple):
    """Lets a table find out beforehand which rows a program will read.

    Attributes:
        batch: The program's batch.
        step: The number of steps taken so far, for errors.
        listen: Takes a table, a batch and a number of steps ahead, and only reads the table.
    """

    batch: Any
    step: Any
    listen: Callable[[Any, Any, int], Any] | None = None


class Table(abc.ABC):
    """Parameters with their optimizer state, kept somewhere.

    It holds a whole tree, since an optimizer may need all gradients at once: a trainer's model, or
    a store's `{key: value}`. Arrays go by their names in that tree. A method that changes something
    returns the table to use next.

    Subclass `DeviceTable` for rows that a compiled program can hold, or else `ExternalTable`.

    Attributes:
        policy: What a push does.
    """

    policy: Policy

    @property
    @abc.abstractmethod
    def types(self) -> Any:
        """The parameters' shapes and dtypes."""

    @abc.abstractmethod
    def pull(self, name: str, ids: Any = None) -> Any:
        """The up-to-date rows of a vector of ids in range, or with None the whole array."""

    @abc.abstractmethod
    def push(self, grads: Mapping[str, Any], finite: Any = True) -> Self:
        """Takes one step on arrays, `RowSparse` values or messages, if `finite`."""

    @abc.abstractmethod
    def reset(self, name: str, ids: Any, rows: Any) -> Self:
        """Gives distinct ids new weights, and the optimizer state of rows never stepped."""

    @abc.abstractmethod
    def arrays(self) -> tuple[Any, Any]:
        """The trees of weights and optimizer state. A `ChunkedLeaf` streams what is too large."""

    @abc.abstractmethod
    def with_arrays(self, params: Any, opt_state: Any) -> Self:
        """Takes trees like those of `arrays`, with what each `from_chunks` returned."""

    @abc.abstractmethod
    def run(
        self, program: Callable[[Any], tuple[Any, Result]], reads: Reads
    ) -> tuple[Self, Result]:
        """Calls a compiled program, which takes a pytree with `views` and `push` and returns it."""

    @abc.abstractmethod
    def traced(self) -> Any:
        """A pytree like the one that `run` hands over, for a function that is only traced."""

    def weights(self) -> Any:
        """A copy of the up-to-date parameters."""
        return map_with_name(lambda name, _: np.array(self.pull(name)), self.types)

    def with_weights(self, weights: Any) -> Self:
        """Takes a copy of other parameters, which owe none of the old ones' steps."""
        cast = jax.tree.map(lambda x, like: jnp.array(x, like.dtype), weights, self.types)
        return self.with_arrays(cast, settle(*self.arrays())[1])

    def with_learning_rate(self, learning_rate: float) -> Self:
        """Changes the rate that the optimizer's state holds."""
        params, opt_state = self.arrays()
        return self.with_arrays(params, with_learning_rate(opt_state, learning_rate))

    def unapplied(self) -> Unapplied:
        """What the optimizer has dropped or only gathered. This waits for the last step."""
        return unapplied(self.arrays()[1])


class DeviceTable(Table):
    """A pytree that goes through compiled programs, in which its pulls and pushes are traced."""

    @abc.abstractmethod
    def views(self) -> Any:
        """A tree like the parameters, of arrays and `TableView`s, for a loss to read."""

    def pull(self, name: str, ids: Any = None) -> Any:
        view = by_name(self.views())[name]
        return as_array(view) if ids is None else rows_of(view, ids)

    def run(
        self, program: Callable[[Any], tuple[Any, Result]], reads: Reads
    ) -> tuple[Self, Result]:
        return program(self)

    def traced(self) -> Any:
        return self
