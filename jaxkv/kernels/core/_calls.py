"""Calling a kernel from XLA: which arrays it takes, and which work can share a call."""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import Shape

from ._lines import KernelTable
from ._switch import Declined

NARROW = ("float16", "bfloat16")  # Held as float32, and only ever cast.
_WIDEST = 8192  # A row's sums are on the stack, and XLA is quick enough on rows that long.
_MOST_IDS = 2**30
IDS, FLOATS, WORDS = ("int32", 1), ("float32", 1), ("uint32", 1)  # Vectors, in a `Signature`.
_Item = TypeVar("_Item")


class Signature(NamedTuple):
    """The types that a kernel checks on entry, each a dtype's name and a rank.

    Attributes:
        shared: The types of the leading operands or results, which all tables share.
        each: The types that follow, repeated for each table.
    """

    shared: tuple[tuple[str, int], ...] = ()
    each: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        """The text that `native/ffi.h` parses."""
        return "|".join("".join(f"{dtype}/{rank} " for dtype, rank in part) for part in self)


def is_stored(dtype: np.dtype | str) -> bool:
    """Whether kernels read and write rows of this type."""
    return str(dtype) in ("float32", *NARROW)


def checked_width(
    row_shape: Shape, num_rows: int, ids: jax.Array, *arrays: KernelTable | jax.ShapeDtypeStruct
) -> int:
    """How many numbers a row has. Raises `Declined` if kernels cannot handle these arrays."""
    width = math.prod(row_shape)
    for array in arrays:
        if not is_stored(array.dtype):
            raise Declined(f"the rows are {array.dtype}")
    if not num_rows or not all(array.size for array in (ids, *arrays)):
        raise Declined("there are no rows")
    if width > _WIDEST or ids.size > _MOST_IDS or num_rows >= 2**31:
        raise Declined(f"a row has over {_WIDEST} numbers, or there are too many for 32-bit ids")
    return width


def flat_ids(ids: jax.Array, num_rows: int) -> jax.Array:
    """The ids as a vector of int32. Those that are out of range stay out of range."""
    if ids.dtype != jnp.int32:  # A cast alone could wrap an id into the table.
        limits = jnp.iinfo(ids.dtype)
        ids = jnp.clip(ids, max(limits.min, -1), min(limits.max, num_rows)).astype(jnp.int32)
    return ids.reshape(-1)


def as_flags(*flags: bool) -> str:
    """Booleans as C++ writes them."""
    return ", ".join(str(flag).lower() for flag in flags)


def grouped(
    items: Iterable[_Item | Declined], kernel_of: Callable[[_Item], Hashable]
) -> list[list[int]]:
    """Groups the positions of the items by their kernel, leaving out those that are declined."""
    groups = collections.defaultdict(list)
    for index, item in enumerate(items):
        if not isinstance(item, Declined):
            groups[kernel_of(item)].append(index)
    return list(groups.values())


def call(
    target: str,
    operands: Sequence[jax.Array | np.ndarray],
    types: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    tables: Iterable[int],
    **attributes: str | np.ndarray,
) -> list[jax.Array]:
    """Calls a kernel.

    Args:
        target: Its name in XLA.
        operands: Its operands.
        types: The shapes and dtypes of its results.
        aliases: Maps the position of each operand that changes in place to that of its result.
        tables: The positions of the operands of which it touches only some rows. `audit` reads it.
        **attributes: Static values that are passed to the kernel.
    """
    function = jax.ffi.ffi_call(target, list(types), input_output_aliases=dict(aliases))
    return list(function(*operands, jaxkv_tables=" ".join(map(str, tables)), **attributes))
