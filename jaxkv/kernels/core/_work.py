"""What a platform's kernels are asked to do.

Ids may be anything: one that is outside its table is never followed.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._switch import Declined

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """Reads a table's rows, and perhaps sums bags of them in float32.

    Attributes:
        table: The array of rows.
        ids: Integers of any shape.
        factors: If it pools, None or a float32 number for each id, which multiplies its row.
        offsets: If it pools, where each bag starts in a vector of ids, and where the last ends.
            Without them, the bags are along the last axis of the ids.
        indices: The further operands of `as_written`.
        after: None, or one uint32 that a kernel takes and ignores, so that XLA makes it first.
        pools: Whether it sums bags.
        fill: What an id out of range reads, or None if it reads the nearest row.
        row_axes: How many of the table's axes run over rows: two for stacked tables.
        as_written: How the user's program reads the rows. XLA then does it that way, so that it
            can share them with an equal lookup, and a derivative is JAX's own.
        is_vectorized: Whether XLA should be helped to make vector code of it on a CPU.
    """

    table: Any
    ids: Any
    factors: Any = None
    offsets: Any = None
    indices: Sequence[Any] = ()
    after: Any = None
    pools: bool = dataclasses.field(default=False, metadata=_STATIC)
    fill: Any = dataclasses.field(default=None, metadata=_STATIC)
    row_axes: int = dataclasses.field(default=1, metadata=_STATIC)
    as_written: Callable[..., jax.Array] | None = dataclasses.field(default=None, metadata=_STATIC)
    is_vectorized: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def num_rows(self) -> int:
        return math.prod(self.table.shape[: self.row_axes])

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.table.shape[self.row_axes :]  # type: ignore[no-any-return]

    @property
    def bags_shape(self) -> tuple[int, ...]:
        """The axes of the result that run over its rows."""
        if self.offsets is not None:
            return (len(self.offsets) - 1,)
        return self.ids.shape[:-1] if self.pools else self.ids.shape  # type: ignore[no-any-return]

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        """That of the result."""
        shape, own = self.bags_shape + self.row_shape, jax.typeof(self.table)
        if self.pools:
            return jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.ShapeDtypeStruct(shape, own.dtype, weak_type=own.weak_type)

    @property
    def fill_bits(self) -> int:
        """The fill value in the table's type, as the bits of a float32."""
        fill = np.asarray(0 if self.fill is None else self.fill, self.table.dtype)
        return fill.astype(np.float32).view(np.uint32).item()  # type: ignore[no-any-return]


class Bags(NamedTuple):
    """Entries that may share rows: entry `i` is `values[sources[i]] * factors[i]`."""

    values: jax.Array
    sources: jax.Array | None = None
    factors: jax.Array | None = None


class Merged(NamedTuple):
    """A result that lists the merged rows. Padding has zeros, or as an id the number of rows."""

    output: int


class Put(NamedTuple):
    """A result that replaces the rows of one of the tables, in place."""

    output: int
    table: int


class Add(NamedTuple):
    """A result that is added to the rows of one of the tables, in place."""

    output: int
    table: int


class Visit(NamedTuple):
    """Sums a table's entries by id, and calls a function on each distinct row.

    Attributes:
        num_rows: The rows of each table.
        ids: The id of each entry.
        entries: Their values.
        tables: The arrays whose rows the function reads or writes. Stacked tables have them along
            two axes, since XLA copies what is reshaped for a kernel inside a `cond`.
        uses: The results, each made from an output of the function.
        program: The traced function of `constants`, the merged ids, their sums, and the rows of
            each table, in blocks of `min(len(ids), num_rows)` rows. By default its outputs are
            those ids and sums.
        constants: Its first arguments.
        is_distinct: Whether no row is listed twice, so that there is nothing to sum.
    """

    num_rows: int
    ids: jax.Array
    entries: Bags
    tables: Sequence[jax.Array]
    uses: Sequence[Merged | Put | Add]
    program: Any = None
    constants: Sequence[Any] = ()
    is_distinct: bool = False


def is_listed_by_id(ids: Any, num_rows: int) -> bool:
    """In a merged list a row has the place of its first entry, or its id if that is shorter."""
    return num_rows <= ids.size  # type: ignore[no-any-return]


class Backend(abc.ABC):
    """One platform's kernels. A method does all its work in few calls, and may decline a part.

    Attributes:
        name: What `explain_kernels` calls it.
        is_on_cpu: Whether its kernels are in programs that XLA compiles for a CPU.
        reads_late: Whether XLA may fuse a program's own lookup into work on a step's update. It
            would copy the table for that if the step had already written it.
    """

    name: str
    is_on_cpu: bool
    reads_late = False

    @abc.abstractmethod
    def look_up(self, lookups: Sequence[Lookup]) -> list[jax.Array | Declined]:
        """The rows or the sums of each lookup, as one row for each bag."""

    @abc.abstractmethod
    def merge(self, lists: Sequence[tuple[jax.Array, int]]) -> list[list[jax.Array] | Declined]:
        """For each vector of ids and its table's rows, the merged ids and each entry's place.

        The places of a list that `is_listed_by_id` are not written.
        """

    @abc.abstractmethod
    def visit(self, visits: Sequence[Visit]) -> list[list[jax.Array] | Declined]:
        """The results of each visit."""

    def plan_keys(
        self, numbers: Sequence[int], evict: str | None, samples: int, *operands: jax.Array
    ) -> list[jax.Array]:
        """The arrays of a plan. The operands start with the keys; `samples` bounds the sample."""
        raise self._lacking()

    def commit_keys(self, numbers: Sequence[int], *operands: jax.Array) -> jax.Array:
        """The next words, in place. The operands start with the keys and the words."""
        raise self._lacking()

    def blanks(self, types: Sequence[jax.ShapeDtypeStruct], ids: jax.Array) -> list[jax.Array]:
        """Arrays of any contents."""
        raise self._lacking()

    def _lacking(self) -> Declined:
        return Declined(f"there is no {self.name} kernel for it")
