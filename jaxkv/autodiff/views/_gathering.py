"""Making a view whole, with a warning if that puts a sharded table together."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxkv.core import Shape, is_table_like, warn
from jaxkv.core.tracing import Equation, EquationPath, if_computed, jaxprs
from jaxkv.sparse import TableView


class DerivedView(TableView):
    """A view that the interpreter has made from a table. Its rows may run along any `axis`."""

    @property
    @abc.abstractmethod
    def axis(self) -> int:
        """The axis that runs over the rows, also in what `rows` returns."""

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """The number of rows."""

    @abc.abstractmethod
    def whole_for(self, consumer: "Consumer") -> jax.Array:
        """As `whole`, with a warning that names the consumer if the table is sharded."""


@dataclasses.dataclass(frozen=True)
class Consumer:
    """The part of a function that takes some values, for warnings that name it.

    Attributes:
        path: The equation, after the calls that it is in. Empty for the function's result.
        reported: The shapes of the tables that this function has been warned of.
    """

    path: EquationPath = ()
    reported: set[Shape] = dataclasses.field(default_factory=set)

    def within(self, equation: Equation) -> "Consumer":
        return Consumer((*self.path, equation), self.reported)

    def array(self, value: Any) -> Any:
        """An array as it is, or the whole of a view."""
        if isinstance(value, DerivedView):
            return value.whole_for(self)
        if not isinstance(value, TableView):
            return value
        return self.gathered(value.whole(), value.type.shape) if value.is_remote else value.whole()

    def arrays(self, values: Sequence[Any]) -> list[Any]:
        return [self.array(value) for value in values]

    def gathered(self, array: jax.Array, table: Shape) -> jax.Array:
        """The array, with a warning if it is about as large as the sharded `table` or larger."""
        if not is_table_like(table) or 4 * array.size <= 3 * math.prod(table):
            return array
        return if_computed(array, functools.partial(self._warn, array.shape, table))

    def _warn(self, shape: Shape, table: Shape) -> None:
        if table in self.reported:
            return
        self.reported.add(table)
        what = f"the sharded table of shape {table}"
        what = what if shape == table else f"an array as large as {what}, and made from it,"
        user = jaxprs.describe(self.path) if self.path else "the function's result"
        warn(
            f"Each call will put {what} together, because {user} needs all its rows in order. "
            "Look rows up, or make each row smaller first, as by scoring fewer queries at a time. "
            "`trainer.params(state)` gives whole tables, and `shard` can leave a table unsplit."
        )
