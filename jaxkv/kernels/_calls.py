"""Calling a kernel: its source, its operands, and one FFI call for all tables that share it.

Ids may be anything: one that is outside its table is never followed.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._expressions import NARROW
from ._library import target_for
from ._switch import Declined

_WIDEST = 8192  # A row's sums are on the stack, and XLA is quick enough on rows that long.
_MOST_IDS = 2**30
_MOST_TABLES = 32  # In one call. XLA's time to compile one grows with the square of its size.
MERGE_BYTES = 32  # What merging one id costs, in the time that moving a byte takes.


class Call(NamedTuple):
    """One table's work. `aliases` maps each operand that changes in place to its result."""

    source: str
    operands: list[Any]
    types: list[jax.ShapeDtypeStruct]
    aliases: dict[int, int]


def is_stored(dtype: Any) -> bool:
    """Whether kernels read and write rows of this type."""
    return str(dtype) in ("float32", *NARROW)


def call_together(calls: Sequence[Call]) -> list[list[jax.Array]]:
    """Makes one call of all that have the same kernel, so that threads can share the tables out."""
    groups = collections.defaultdict(list)
    for index, call in enumerate(calls):
        groups[target_for(call.source)].append(index)
    results: dict[int, list[jax.Array]] = {}
    batches = [
        (t, x[i : i + _MOST_TABLES])
        for t, x in groups.items()
        for i in range(0, len(x), _MOST_TABLES)
    ]
    for target, members in batches:
        operands: list[Any] = []
        types: list[Any] = []
        aliases: dict[int, int] = {}
        for call in (calls[index] for index in members):
            aliases |= {len(operands) + i: len(types) + j for i, j in call.aliases.items()}
            operands += call.operands
            types += call.types
        flat = iter(jax.ffi.ffi_call(target, types, input_output_aliases=aliases)(*operands))
        results |= {index: [next(flat) for _ in calls[index].types] for index in members}
    return [results[index] for index in range(len(calls))]


def checked_width(row_shape: tuple[int, ...], ids: jax.Array, *arrays: jax.Array) -> int:
    width = math.prod(row_shape)
    for array in arrays:
        if not is_stored(array.dtype):
            raise Declined(f"the rows are {array.dtype}")
    if not all(array.size for array in (ids, *arrays)):
        raise Declined("there are no rows")
    if width > _WIDEST or ids.size > _MOST_IDS or any(len(x) >= 2**31 for x in arrays):
        raise Declined(f"a row has over {_WIDEST} numbers, or there are too many for 32-bit ids")
    return width


def flat_ids(ids: jax.Array, num_rows: int) -> jax.Array:
    if ids.dtype != jnp.int32:  # A cast alone could wrap an id into the table.
        limits = jnp.iinfo(ids.dtype)
        ids = jnp.clip(ids, max(limits.min, -1), min(limits.max, num_rows)).astype(jnp.int32)
    return ids.reshape(-1)


def as_numbers(*numbers: Any) -> np.ndarray:
    return np.array(numbers, np.uint32)


def as_flags(*flags: bool) -> str:
    return ", ".join(str(flag).lower() for flag in flags)


def source_of(header: str, width: int, kernel: str, body: str = "") -> str:
    lines = [f"constexpr int kWidth = {width};", f'#include "{header}"', "using namespace jaxkv;"]
    return "\n".join([*lines, "namespace {", body, "}", f"JAXKV_EXPORT({{{kernel}}})", ""])
