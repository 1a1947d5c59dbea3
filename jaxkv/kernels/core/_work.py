"""What a platform's kernels are asked to do.

Ids may be anything: one that is outside its table is never followed.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import Shape
from jaxkv.core.tracing import ClosedProgram

from ._lines import KernelTable, array_of
from ._switch import Declined

_STATIC = {"static": True}
_MOST_KEYS = 2**26


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """A request to read a table's rows, and optionally to sum bags of them in float32.

    Attributes:
        table: The array of rows.
        ids: Integers of any shape.
        factors: If it pools, None or a float32 number for each id, which multiplies its row.
        offsets: If it pools, where each bag starts in a vector of ids, and where the last ends.
            Without them, the bags are along the last axis of the ids.
        indices: The further operands of `as_written`.
        after: None, or an array of which a CPU's kernel waits for the first number.
        appendix: None, or further rows of the table, whose ids go on from its last.
        pools: Whether it sums bags.
        fill: What an id out of range reads, or None if it reads the nearest row.
        row_axes: How many of the table's axes run over rows: two for stacked tables.
        as_written: The lookup as the user's program wrote it, a function of the table and
            `indices`. The reference calls it, so that XLA can merge it with an equal lookup and
            its derivative is JAX's own.
        is_vectorized: Whether XLA should be helped to make vector code of it on a CPU.
        is_of_batch: Whether several devices should share out its ids, as they do a batch.
    """

    table: KernelTable
    ids: jax.Array
    factors: jax.Array | None = None
    offsets: jax.Array | None = None
    indices: Sequence[jax.Array] = ()
    after: jax.Array | None = None
    appendix: jax.Array | None = None
    pools: bool = dataclasses.field(default=False, metadata=_STATIC)
    fill: float | None = dataclasses.field(default=None, metadata=_STATIC)
    row_axes: int = dataclasses.field(default=1, metadata=_STATIC)
    as_written: Callable[..., jax.Array] | None = dataclasses.field(default=None, metadata=_STATIC)
    is_vectorized: bool = dataclasses.field(default=False, metadata=_STATIC)
    is_of_batch: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def num_rows(self) -> int:
        further = 0 if self.appendix is None else len(self.appendix)
        return math.prod(self.table.shape[: self.row_axes]) + further

    @property
    def row_shape(self) -> Shape:
        return self.table.shape[self.row_axes :]

    @property
    def bags_shape(self) -> Shape:
        """The axes of the result that run over its rows."""
        if self.offsets is not None:
            return (len(self.offsets) - 1,)
        return self.ids.shape[:-1] if self.pools else self.ids.shape

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the result."""
        shape, own = self.bags_shape + self.row_shape, jax.typeof(array_of(self.table))
        if self.pools:
            return jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.ShapeDtypeStruct(shape, own.dtype, weak_type=own.weak_type)

    @property
    def fill_bits(self) -> int:
        """The fill value in the table's type, as the bits of a float32."""
        fill = np.asarray(0 if self.fill is None else self.fill, self.table.dtype)
        return fill.astype(np.float32).view(np.uint32).item()


class Bags(NamedTuple):
    """Entries that may share rows: entry `i` is `values[sources[i]] * factors[i]`.

    Without `sources`, it has row `i`. An entry whose row is beyond `values` has zeros.
    """

    values: jax.Array
    sources: jax.Array | None = None
    factors: jax.Array | None = None


class Merged(NamedTuple):
    """Returns an output of a visit's function as a list with one entry for each merged row.

    Padding entries are zeros, or the number of rows in a list of int32.
    """

    output: int


class Put(NamedTuple):
    """Writes an output of a visit's function over the rows of one of its tables, in place."""

    output: int
    table: int


class Add(NamedTuple):
    """Adds an output of a visit's function to the rows of one of its tables, in place."""

    output: int
    table: int


class Visit(NamedTuple):
    """A request to sum a table's entries by id, and to call a function on each distinct row.

    Attributes:
        num_rows: The rows of each table.
        ids: The id of each entry.
        entries: Their values.
        tables: The arrays whose rows the function reads or writes. Stacked tables have them along
            two axes, since XLA copies what is reshaped for a kernel inside a `cond`.
        uses: The results, each made from an output of the function.
        program: The traced function of `constants`, the merged ids, their sums, and the rows of
            each table, in blocks of `size` rows. By default its outputs are those ids and sums.
        constants: The program's first arguments.
        is_distinct: Whether each entry is visited by itself, and keeps its place in the results.
            A row that is written must then be listed only once.
        number: If `is_distinct`, None or an int32 that says how many of the entries to visit. The
            others cost nothing, and their places in the results are left uninitialized.
        listed: Vectors with a number for each place in the results, which the program takes after
            `constants`. The kernel does the work that depends on them, and only where it visits.
        counts_entries: Whether the program takes each row's number of entries, after the sums.
    """

    num_rows: int
    ids: jax.Array
    entries: Bags
    tables: Sequence[KernelTable]
    uses: Sequence[Merged | Put | Add]
    program: ClosedProgram | None = None
    constants: Sequence[jax.Array] = ()
    is_distinct: bool = False
    number: jax.Array | None = None
    listed: Sequence[jax.Array] = ()
    counts_entries: bool = False

    @property
    def size(self) -> int:
        """How many places the merged list has."""
        return self.ids.size if self.is_distinct else min(self.ids.size, self.num_rows)


def is_listed_by_id(ids: jax.Array, num_rows: int) -> bool:
    """Whether the merged list has one place for each row of the table, in the order of ids.

    That is so if the table has no more rows than there are ids. Otherwise the list has one place
    for each entry, and a row takes the place of its first entry.
    """
    return num_rows <= ids.size


class KeyWork(NamedTuple):
    """A request for work on a batch of keys in one directory.

    Attributes:
        numbers: The directory's `Slots.numbers`.
        evict: Which keys it evicts.
        samples: The most rows that eviction may sample.
        operands: The keys, the directory's words and its totals, and those of the operation.
    """

    numbers: Sequence[int]
    evict: str | None
    samples: int
    operands: Sequence[jax.Array]

    @property
    def num_keys(self) -> int:
        """How many keys there are. Raises `Declined` if a kernel cannot take so many."""
        if not 0 < (count := len(self.operands[0])) <= _MOST_KEYS:
            raise Declined("there are no keys, or too many for 32-bit positions")
        return count


class Backend(abc.ABC):
    """One platform's kernels.

    Each method takes the work of many tables, and does it in as few calls as it can. In place of a
    result, it gives `Declined` for a table that it has no kernel for.

    Attributes:
        name: What `explain_kernels` calls it.
        waits_for_loops: Whether the device waits for the host at each turn of XLA's loops.
        reads_late: Whether XLA may fuse a program's own lookup into work on a step's update. It
            would copy the table for that if the step had already written it.
    """

    name: str
    waits_for_loops = False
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

    def find_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        """For each directory, a list of one vector: the row of each key, or -1."""
        raise self._lacking()

    def plan_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        """The fields of each directory's `Plan`. The further operand is `is_wanted`."""
        raise self._lacking()

    def commit_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        """For each directory, a list of its words, changed in place.

        The further operands are a plan's rows, counts and fresh positions, and `is_taken`.
        """
        raise self._lacking()

    def blanks(self, types: Sequence[jax.ShapeDtypeStruct], ids: jax.Array) -> list[jax.Array]:
        """Allocates uninitialized arrays, no earlier than `ids` are computed."""
        raise self._lacking()

    def _lacking(self) -> Declined:
        return Declined(f"there is no {self.name} kernel for it")
