"""A kernel's source and operands, and one call for all the tables that share it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxkv.kernels.core import Declined, Signature, as_flags, attempt, call, grouped

from ._library import target_for

_MOST_TABLES = 32  # In one call. XLA's time to compile one grows with the square of its size.
MERGE_BYTES = 32  # What merging one id costs, in the time that moving a byte takes.
_Work = TypeVar("_Work")


class CpuKernel(NamedTuple):
    """The description from which a kernel's C++ source is made. See `native/kernel.h`.

    Attributes:
        header: The file that has its loop.
        function: That loop, with the arguments of its template.
        operands: The dtype and rank of each operand of one table.
        results: The same for the results.
        width: The numbers in a row.
        bytes_per_id: The memory traffic for one id, which sets the number of threads. 0 means one.
        entries: How the runtime prepares the ids, as a name of the C++ `Entries`.
        lists: Whether a result is a merged list.
        body: Its generated code.
    """

    header: str
    function: str
    operands: Sequence[tuple[str, int]]
    results: Sequence[tuple[str, int]]
    width: int = 1
    bytes_per_id: int = 0
    entries: str = "kNoEntries"
    lists: bool = False
    body: str = ""

    @property
    def source(self) -> str:
        types = [f'"{Signature(each=tuple(own))}"' for own in (self.operands, self.results)]
        counts = len(self.operands), len(self.results), self.bytes_per_id
        fields = [*types, *map(str, counts), self.entries, as_flags(self.lists), self.function]
        lines = [f"constexpr int kWidth = {self.width};", f'#include "{self.header}"']
        lines += ["using namespace jaxkv;", "namespace {", self.body, "}"]
        return "\n".join([*lines, f"JAXKV_EXPORT({{{', '.join(fields)}}})", ""])


class Call(NamedTuple):
    """One table's work.

    Attributes:
        kernel: The kernel that does the work.
        operands: Its operands. The first is a vector of uint32 settings, and the second the ids.
        types: The shapes and dtypes of its results.
        aliases: For each operand that changes in place, its result.
        tables: The operands that have more rows than there are ids.
    """

    kernel: CpuKernel
    operands: list[jax.Array | np.ndarray]
    types: list[jax.ShapeDtypeStruct]
    aliases: dict[int, int] = {}  # noqa: RUF012
    tables: Sequence[int] = ()


def call_together(
    call_for: Callable[[_Work], Call], work: Sequence[_Work], most_bytes: float = math.inf
) -> list[list[jax.Array] | Declined]:
    """Joins the calls that use the same kernel into one, whose threads divide up the tables.

    If their results have more than `most_bytes` in all, each keeps a call of its own.
    """

    def prepared(own: _Work) -> tuple[str, Call]:
        made = call_for(own)
        return target_for(made.kernel.source), made

    calls: list[Any] = [attempt(prepared, own) for own in work]
    results = list(calls)
    for group in grouped(calls, lambda own: own[0]):
        size = sum(x.size * x.dtype.itemsize for index in group for x in calls[index][1].types)
        count = _MOST_TABLES if size <= most_bytes else 1
        for start in range(0, len(group), count):
            members = group[start : start + count]
            flat = iter(joined_call(calls[group[0]][0], [calls[index][1] for index in members]))
            for index in members:
                results[index] = [next(flat) for _ in calls[index][1].types]
    return results


def joined_call(target: str, calls: Sequence[Call]) -> list[jax.Array]:
    """The results of all the calls, one after another."""
    operands: list[jax.Array | np.ndarray] = []
    types: list[jax.ShapeDtypeStruct] = []
    aliases: dict[int, int] = {}
    tables: list[int] = []
    for own in calls:
        aliases |= {len(operands) + i: len(types) + j for i, j in own.aliases.items()}
        tables += [len(operands) + i for i in own.tables]
        operands += own.operands
        types += own.types
    return call(target, operands, types, aliases, tables)


def as_numbers(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.uint32)
