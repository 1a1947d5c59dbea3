"""The Table interface, and the table of plain arrays through which all others compute."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import by_name, map_with_name, types_of
from jaxkv.distributed.reducers import as_gradient
from jaxkv.optim.catch_up import current, settle
from jaxkv.optim.state import (
    Unapplied,
    reset_rows,
    stored_rows,
    unapplied,
    with_learning_rate,
    with_stored_rows,
)
from jaxkv.sparse import as_array, rows_of

from ._policy import Policy

Listen = Callable[[Any, Any, int], Any]
"""Takes a table, a batch and a number of steps ahead, and only reads what a program would."""


class Table(abc.ABC):
    """Parameters with their optimizer state, kept somewhere.

    It holds a whole tree, since an optimizer may need all gradients at once: a trainer's model, or
    a store's `{key: value}`. Arrays go by their names in that tree. A method that changes something
    returns the table to use next.

    Subclass `DeviceTable` for rows that a compiled program can hold, or else `ExternalTable`.

    Attributes:
        policy: What a push does.
        types: The parameters' shapes and dtypes.
    """

    policy: Policy
    types: Any

    @abc.abstractmethod
    def pull(self, name: str, ids: Any = None) -> Any:
        """The up-to-date rows of a vector of ids in range, or with None the whole array."""

    @abc.abstractmethod
    def push(self, grads: Mapping[str, Any], finite: Any = True) -> Self:
        """Takes one step on arrays, `RowSparse` values or messages, if `finite`."""

    @abc.abstractmethod
    def reset(self, name: str, ids: Any, rows: Any) -> Self:
        """Gives distinct ids new weights and a fresh optimizer state. Padding changes nothing."""

    @abc.abstractmethod
    def arrays(self) -> tuple[Any, Any]:
        """The trees of weights and optimizer state. What is too large is an `ArrayStream`."""

    @abc.abstractmethod
    def with_arrays(self, params: Any, opt_state: Any) -> Self:
        """Takes trees like those of `arrays`, with what each `filled` returned."""

    @abc.abstractmethod
    def run(self, program: Any, batch: Any, step: Any, listen: Listen | None = None) -> Any:
        """Calls a compiled `program`, and returns the next table and the program's other result.

        The program takes a pytree with `views` and `push`, and returns it first. `listen` can tell
        beforehand which rows it reads for its `batch`. `step` counts the steps so far, for errors.
        """

    def weights(self) -> Any:
        """A copy of the up-to-date parameters."""
        return map_with_name(lambda name, _: np.array(self.pull(name)), self.types)

    def with_weights(self, weights: Any) -> Self:
        """Takes a copy of other parameters. They have no missed steps to catch up on."""
        cast = jax.tree.map(lambda x, like: jnp.array(x, like.dtype), weights, self.types)
        return self.with_arrays(cast, settle(*self.arrays())[1])

    def with_opt_state(self, change: Callable[[Any], Any]) -> Self:
        """Changes numbers in the optimizer's state. Servers are sent the function."""
        params, opt_state = self.arrays()
        return self.with_arrays(params, change(opt_state))

    def with_learning_rate(self, learning_rate: float) -> Self:
        """Changes the rate that the optimizer's state holds."""
        rate = float(learning_rate)
        return self.with_opt_state(functools.partial(with_learning_rate, learning_rate=rate))

    def saved_bookmarks(self) -> Mapping[int, Any]:
        """If workers push without waiting for each other, where each was in the last save."""
        return {}

    def restore_token(self) -> int | None:
        """For such workers, a number that they have drawn together at the last restore."""
        return None

    def unapplied(self) -> Unapplied:
        """What the optimizer has dropped or only gathered. This waits for the last step."""
        return unapplied(self.arrays()[1])


class DeviceTable(Table):
    """A pytree that goes through compiled programs, in which its pulls and pushes are traced."""

    @abc.abstractmethod
    def views(self) -> Any:
        """A tree like the parameters, of arrays and `TableView`s, for a loss to read."""

    @abc.abstractmethod
    def stored_rows(self, name: str, ids: Any) -> list[jax.Array]:
        """Some rows as they are stored, and then those of each array of their optimizer state."""

    @abc.abstractmethod
    def with_stored_rows(self, name: str, ids: Any, rows: Sequence[jax.Array]) -> Self:
        """Puts back what `stored_rows` gave. Padding changes nothing."""

    def pull(self, name: str, ids: Any = None) -> Any:
        view = by_name(self.views())[name]
        return as_array(view) if ids is None else rows_of(view, ids)

    def run(self, program: Any, batch: Any, step: Any, listen: Listen | None = None) -> Any:
        return program(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalTable(DeviceTable):
    """Whole arrays, wherever they lie: a store's key, or one server's shard."""

    params: Any
    opt_state: Any
    policy: Policy = dataclasses.field(metadata={"static": True})

    @property
    def types(self) -> Any:  # type: ignore[override]
        return types_of(self.params)

    def views(self) -> Any:
        return current(self.params, self.opt_state)

    def push(self, grads: Mapping[str, Any], finite: Any = True, row_ids: Any = None) -> Self:
        """`row_ids` is as for `Policy.apply`."""
        tree = map_with_name(lambda name, _: as_gradient(grads.get(name)), self.params)
        return self.with_arrays(*self.policy.apply(*self.arrays(), tree, finite, row_ids))

    def reset(self, name: str, ids: Any, rows: Any) -> Self:
        return self.with_arrays(*reset_rows(self.policy.optimizer, *self.arrays(), name, ids, rows))

    def stored_rows(self, name: str, ids: Any) -> list[jax.Array]:
        return stored_rows(self.policy.optimizer, *self.arrays(), name, ids)

    def with_stored_rows(self, name: str, ids: Any, rows: Sequence[jax.Array]) -> Self:
        arrays = with_stored_rows(self.policy.optimizer, *self.arrays(), name, ids, rows)
        return self.with_arrays(*arrays)

    def arrays(self) -> tuple[Any, Any]:
        return self.params, self.opt_state

    def with_arrays(self, params: Any, opt_state: Any) -> Self:
        return type(self)(params, opt_state, self.policy)
