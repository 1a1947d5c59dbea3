"""The Table interface, and the table of plain arrays through which all others compute."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv.core import AnyArray, PyTree, Shape, by_name, map_with_name, types_of
from jaxkv.distributed.reducers import as_gradient
from jaxkv.kernels import NewRows
from jaxkv.optim.catch_up import current, settle
from jaxkv.optim.state import (
    Backup,
    Draw,
    Unapplied,
    put_old_rows_back,
    reset_rows,
    start_new_rows,
    stored_rows,
    unapplied,
    with_learning_rate,
)
from jaxkv.optim.step import Stacks
from jaxkv.sparse import as_array, rows_of

from ._policy import Policy
from ._runtime import Run, Runtime
from ._stacks import Transfer

Gradients = Mapping[str, Any]
"""By a parameter's name: an array, a `RowSparse` or a `Message`."""

StepProgram = Callable[[Any], tuple[Any, PyTree]]
"""Takes the table as a program sees it, and gives the next one and a result."""

Listen = Callable[[Any, Any, int], Any]
"""Takes a table, a batch and a number of steps ahead, and only reads what a program would."""

Change = Callable[[Any, Any], tuple[Any, Any]]
"""Takes a `DeviceTable` and an argument inside `jit`, and gives the next table and a result."""

Replan = Callable[[PyTree, Collection[str]], PyTree]
"""Takes a table's arrays and the names that have dense gradients, and gives their new layout."""


class BatchStream(Protocol):
    """A loop over batches.

    Attributes:
        batch: The one whose step is running, or None.
    """

    batch: PyTree

    def peek(self) -> PyTree:
        """The batch of the next step, or None if that may not be read yet."""

    def bookmark(self) -> Any:
        """A value that says how far the loop is once the running step has been pushed."""


class Table(abc.ABC):
    """Parameters with their optimizer state, kept somewhere.

    It holds a whole tree, since an optimizer may need all gradients at once: a trainer's model, or
    a store's `{key: value}`. Arrays go by their names in that tree. A method that changes something
    returns the table to use next.

    Subclass `DeviceTable` for rows that a compiled program can hold, or else `ExternalTable`.

    Attributes:
        policy: What a push does.
        types: The parameters' shapes and dtypes.
        in_program: Whether a step's program takes the arrays, and reuses their memory.
        is_offloaded: Whether its rows, and so their vocabularies, are on this process's host.
        flattens_stacks: Whether `with_stacks` gives a table whose `types` have each as one table.
        is_sharded: Whether a push sends rows to other devices, and needs room for that.
        num_changes: How often its arrays have been replaced in place. A failed step that has raised
            this number has left the table unfit for another.
    """

    policy: Policy
    types: PyTree
    in_program: ClassVar[bool] = False
    is_offloaded: ClassVar[bool] = False
    flattens_stacks: ClassVar[bool] = True
    is_sharded = False
    num_changes = 0

    @abc.abstractmethod
    def pull(self, name: str, ids: AnyArray | None = None) -> AnyArray:
        """The up-to-date rows of a vector of ids in range, or with None the whole array."""

    @abc.abstractmethod
    def push(self, grads: Gradients, finite: bool | jax.Array = True) -> Self:
        """Takes one step of the optimizer, if `finite`."""

    @abc.abstractmethod
    def reset(self, name: str, ids: AnyArray, rows: AnyArray) -> Self:
        """Gives distinct ids new weights and a fresh optimizer state. Padding changes nothing."""

    @abc.abstractmethod
    def arrays(self) -> tuple[PyTree, PyTree]:
        """The trees of weights and optimizer state. What is too large is an `ArrayStream`."""

    @abc.abstractmethod
    def with_arrays(self, params: PyTree, opt_state: PyTree) -> Self:
        """Takes trees like those of `arrays`, with what each `filled` returned."""

    @abc.abstractmethod
    def run(
        self, program: StepProgram, batch: PyTree, step: ArrayLike, listen: Listen | None = None
    ) -> tuple[Self, PyTree]:
        """Calls a compiled `program`, and returns the next table and the program's other result.

        The program's table is a pytree with `views` and `push`. `listen` can tell
        beforehand which rows it reads for its `batch`. `step` counts the steps so far, for errors.
        """

    def bound(self, runtime: Runtime) -> Self:
        """The same arrays, for the trainer of `runtime`. By default a table keeps its optimizer."""
        return self

    def planned(self, grads: Gradients, replan: Replan, run: Run) -> Self:
        """The table laid out for gradients of these types. This one stays valid."""
        return self

    def with_stacks(self, stacks: Stacks, transfer: Transfer) -> Self:
        """The table that steps these parameters by single rows. A `MOVE` uses this one up."""
        raise NotImplementedError(
            f"A {type(self).__name__} cannot hold the stacked tables {stacks.by_name}. Give it one "
            "table for each field."
        )

    def fed_by(self, stream: BatchStream) -> contextlib.AbstractContextManager[None]:
        """Within this context, each batch's rows may be fetched during the step before."""
        return contextlib.nullcontext()

    def computed(self, function: Change, argument: PyTree, run: Run) -> PyTree:
        """The result of a function that leaves the table as it is, compiled where the rows are."""
        raise NotImplementedError(f"A {type(self).__name__} cannot run a function on its rows.")

    def changed(self, function: Change, argument: PyTree, run: Run) -> Self:
        """The table that a function gives, compiled where the rows are. This one is used up."""
        raise NotImplementedError(f"A {type(self).__name__} cannot run a function on its rows.")

    def shapes(self) -> list[Shape]:
        """The parameters' shapes. It is quick enough for every step."""
        return [like.shape for like in jax.tree.leaves(self.types)]

    def stored_weights(self) -> PyTree | None:
        """The parameters as they are stored, if this process has them and no row lags."""
        return None

    def weights(self) -> PyTree:
        """A copy of the up-to-date parameters."""
        return map_with_name(lambda name, _: np.array(self.pull(name)), self.types)

    def with_weights(self, weights: PyTree) -> Self:
        """Takes a copy of other parameters. They have no missed steps to catch up on."""
        cast = jax.tree.map(lambda x, like: jnp.array(x, like.dtype), weights, self.types)
        return self.with_arrays(cast, settle(*self.arrays())[1])

    def with_opt_state(self, change: Callable[[PyTree], PyTree]) -> Self:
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
        """If workers push without waiting, a number that they drew together at the last restore."""
        return None

    def unapplied(self) -> Unapplied:
        """What the optimizer has dropped or only gathered. This waits for the last step."""
        return unapplied(self.arrays()[1])


class DeviceTable(Table):
    """A pytree that goes through compiled programs, in which its pulls and pushes are traced."""

    in_program = True

    @abc.abstractmethod
    def views(self) -> PyTree:
        """A tree like the parameters, of arrays and `TableView`s, for a loss to read."""

    @abc.abstractmethod
    def stored_rows(self, name: str, ids: AnyArray) -> list[jax.Array]:
        """Some rows as they are stored, and then those of each array of their optimizer state."""

    @abc.abstractmethod
    def with_new_rows(
        self, new: Mapping[str, NewRows], draws: Mapping[str, Draw]
    ) -> tuple[Self, Backup]:
        """`reset` for the rows of new keys in the tables named, and what those rows held."""

    @abc.abstractmethod
    def with_old_rows(self, new: Mapping[str, NewRows], backup: Backup) -> Self:
        """Undoes `with_new_rows`."""

    def push_if_room(
        self, grads: Gradients, finite: bool | jax.Array = True
    ) -> tuple[Self, jax.Array | bool]:
        """`push`, and whether the step was taken. Only a sharded table can lack room for it."""
        return self.push(grads, finite), finite

    def pull(self, name: str, ids: Any = None) -> AnyArray:
        view = by_name(self.views())[name]
        return as_array(view) if ids is None else rows_of(view, ids)

    def run(
        self, program: StepProgram, batch: PyTree, step: ArrayLike, listen: Listen | None = None
    ) -> tuple[Self, PyTree]:
        return program(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalTable(DeviceTable):
    """Whole arrays, wherever they lie: a store's key, or one server's shard."""

    params: PyTree
    opt_state: PyTree
    policy: Policy = dataclasses.field(metadata={"static": True})

    @property
    def types(self) -> PyTree:
        return types_of(self.params)

    def views(self) -> PyTree:
        return current(self.params, self.opt_state)

    def push(
        self,
        grads: Gradients,
        finite: bool | jax.Array = True,
        row_ids: Mapping[str, Callable[[jax.Array], jax.Array]] | None = None,
    ) -> Self:
        """`row_ids` is as for `Policy.apply`."""
        tree = map_with_name(lambda name, _: as_gradient(grads.get(name)), self.params)
        return self.with_arrays(*self.policy.apply(*self.arrays(), tree, finite, row_ids))

    def reset(self, name: str, ids: Any, rows: Any) -> Self:
        return self.with_arrays(*reset_rows(self.policy.optimizer, *self.arrays(), name, ids, rows))

    def stored_rows(self, name: str, ids: Any) -> list[jax.Array]:
        return stored_rows(self.policy.optimizer, *self.arrays(), name, ids)

    def with_new_rows(
        self, new: Mapping[str, NewRows], draws: Mapping[str, Draw]
    ) -> tuple[Self, Backup]:
        arrays, backup = start_new_rows(self.policy.optimizer, *self.arrays(), new, draws)
        return self.with_arrays(*arrays), backup

    def with_old_rows(self, new: Mapping[str, NewRows], backup: Backup) -> Self:
        arrays = put_old_rows_back(self.policy.optimizer, *self.arrays(), new, backup)
        return self.with_arrays(*arrays)

    def arrays(self) -> tuple[PyTree, PyTree]:
        return self.params, self.opt_state

    def with_arrays(self, params: PyTree, opt_state: PyTree) -> Self:
        return type(self)(params, opt_state, self.policy)
