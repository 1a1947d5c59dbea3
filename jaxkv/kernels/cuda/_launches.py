"""A module of kernels, and launching one of them from a program."""

import ctypes
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core import AnyArray
from jaxkv.kernels.core import Declined, Signature, attempt, call, digest, grouped, xla_library

from ._targets import NATIVE, Target, builds

THREADS = 128
MOST_ENTRIES = 2**30  # Of all the tables of one launch or one sort, so that positions fit in int32.
_PARAMETER_BYTES = 32_764  # CUDA's limit since 12.1.
_MOST_JOINED = 30  # A fusion of XLA's has 96 operands, constants included.
_HANDLER = "jaxkv_cuda"
_Job = TypeVar("_Job")


class CudaKernel(NamedTuple):
    """One function of a module.

    Attributes:
        name: What a profile calls it, after `jaxkv_`.
        function: The C++ function of `Arguments` that it runs.
        operands: The types of its operands.
        results: The types of its results.
        numbers: How many uint32 settings each table passes, besides the index of its first block.
    """

    name: str
    function: str
    operands: Signature
    results: Signature
    numbers: int

    def room(self, tables: int) -> list[int]:
        """How many operands, results and numbers it takes for so many tables."""
        counts = [tuple(map(len, own)) for own in (self.operands, self.results)]
        return [shared + tables * each for shared, each in (*counts, (2, 1 + self.numbers))]


@dataclasses.dataclass(frozen=True)
class Module:
    """The kernels that are compiled together, from one source.

    Attributes:
        header: The file of `native` that has its functions.
        width: The numbers in a row.
        kernels: The kernels that it defines.
        constants: The C++ that comes before the header.
        body: The C++ that comes after the header.
        tables: How many tables one launch of its kernels can take.
    """

    header: str
    width: int
    kernels: tuple[CudaKernel, ...]
    constants: str = ""
    body: str = ""
    tables: int = 1

    @property
    def vector(self) -> int:
        """How many numbers one load brings. Rows start at multiples of that."""
        return math.gcd(self.width, 4)

    @property
    def lanes(self) -> int:
        """How many threads hold one row."""
        return min(32, 1 << (self.width // self.vector - 1).bit_length())

    @property
    def in_flight(self) -> int:
        """How many rows a group loads at once. Fewer if a row takes many registers."""
        return 2 if 1 < math.ceil(self.width / self.vector / self.lanes) <= 4 else 4

    @property
    def most_tables(self) -> int:
        """How many tables fit in the parameters of a launch."""

        def size(kernel: CudaKernel, tables: int) -> int:
            return int(np.dot(kernel.room(tables), [8, 8, 4]))

        return min(
            (_PARAMETER_BYTES - size(x, 0)) // (size(x, 1) - size(x, 0)) for x in self.kernels
        )

    def for_tables(self, count: int) -> "Module":
        """This module with room for `count` tables, rounded up to a power of two.

        Each launch copies all the room, used or not, but each different size must be compiled.
        """
        room = max(4, 1 << (count - 1).bit_length())
        return dataclasses.replace(self, tables=min(room, self.most_tables))

    @property
    def source(self) -> str:
        sizes = f"kWidth = {self.width}, kVector = {self.vector}, kLanes = {self.lanes}"
        sizes += f", kInFlight = {self.in_flight}"
        lines = [f"[[maybe_unused]] constexpr int {sizes}, kThreads = {THREADS};", self.constants]
        lines += [f'#include "{self.header}"', "using namespace jaxkv;", self.body]
        for kernel in self.kernels:
            room = ", ".join(map(str, kernel.room(self.tables)))
            lines.append(f"JAXKV_KERNEL(jaxkv_{kernel.name}, {room}, {kernel.function})")
        return "\n".join([*lines, ""])


class Share(NamedTuple):
    """One table's part of a launch: how many groups of lanes it needs, and its numbers."""

    groups: int
    numbers: Sequence[int]


class Loaded(NamedTuple):
    """A module that programs can launch. `key` is the same on every machine."""

    module: Module
    key: str

    def launch(
        self,
        kernel: str,
        shares: Sequence[Share],
        operands: Sequence[jax.Array | np.ndarray],
        types: Sequence[jax.ShapeDtypeStruct],
        aliases: Mapping[int, int] = {},
        tables: Iterable[int] = (),
        option: int = 0,
    ) -> list[jax.Array]:
        """Runs a kernel, with a share for each table.

        `option` is one number that all tables share. `core.call` describes the other arguments.
        """
        blocks, numbers = 0, [len(shares), option]
        for share in shares:
            numbers += [blocks, *share.numbers]
            blocks += -(-share.groups * self.module.lanes // THREADS)
        name, settings = f"{kernel}_{self.key}", np.array([blocks, *numbers], "uint32")
        return call(_HANDLER, operands, types, aliases, tables, kernel=name, numbers=settings)


def plan_launches(
    target: Target,
    results: list[Any],
    kind: Callable[[_Job], Hashable],
    module_for: Callable[[Sequence[_Job]], Module],
    size: Callable[[_Job], Sequence[int]],
) -> Iterator[tuple[Loaded, list[int]]]:
    """Divides jobs among launches, and yields each launch's module and its jobs' positions.

    Args:
        target: Where they run.
        results: Each job, or `Declined`. One whose module cannot be loaded is declined here.
        kind: Equal for the jobs that can share a launch.
        module_for: The module of some such jobs.
        size: Gives a job's number of entries and its number of sort keys.
    """
    for group in grouped(results, kind):
        most_tables = module_for([results[group[0]]]).most_tables
        for part in within_limits(group, lambda index: size(results[index]), most_tables):
            module = module_for([results[index] for index in part]).for_tables(len(part))
            loaded = attempt(load, target, module)
            if not isinstance(loaded, Declined):
                yield loaded, part
                continue
            for index in part:
                results[index] = loaded


def load(target: Target, module: Module) -> Loaded:
    """Builds and loads a module, once. Raises `Declined` if that fails."""
    return builds.once(_load, target, module)


def within_limits(
    items: Sequence[_Job], size: Callable[[_Job], Sequence[int]], most_items: float = math.inf
) -> list[list[_Job]]:
    """Cuts a list into parts whose entries and whose keys, which `size` counts, fit in 32 bits."""
    parts: list[list[_Job]] = []
    totals = np.zeros(2, np.int64)
    for item in items:
        totals += size(item)
        if not parts or len(parts[-1]) == most_items or np.any(totals > [MOST_ENTRIES, 2**32]):
            parts.append([])
            totals[:] = size(item)
        parts[-1].append(item)
    return parts


def joined(arrays: Sequence[AnyArray], dtype: str) -> Any:
    """Concatenates arrays into one vector, in groups small enough for XLA to fuse each."""
    if len(arrays) > _MOST_JOINED:
        starts = range(0, len(arrays), _MOST_JOINED)
        parts = [joined(arrays[start : start + _MOST_JOINED], dtype) for start in starts]
        return jnp.concatenate(lax.optimization_barrier(parts))
    return jnp.concatenate([x.reshape(-1) for x in arrays]) if arrays else np.zeros(1, dtype)


def starts_of(sizes: Iterable[int]) -> list[int]:
    """Where each of some parts starts, and then their total."""
    return np.cumsum([0, *sizes]).tolist()


class _Entry(ctypes.Structure):
    """The `Kernel` of `native/launcher.cc`."""

    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "operand_types", "result_types")),
        *((name, ctypes.c_void_p) for name in ("handle", "launch")),
        *((name, ctypes.c_int64) for name in ("threads", "operands", "results", "numbers")),
        ("next", ctypes.c_void_p),
    )


_entries: list[_Entry] = []  # The launcher points at them.


def _load(target: Target, module: Module) -> Loaded:
    launcher = builds.once(_launcher, target.platform, target.handler)
    key = digest(repr([module, target.platform]).encode())
    found = target.load(module.source, [f"jaxkv_{kernel.name}" for kernel in module.kernels])
    if found is not None:
        launch, handles = found
        for kernel, handle in zip(module.kernels, handles, strict=True):
            texts = (str(x).encode() for x in (f"{kernel.name}_{key}", *kernel[2:4]))
            _entries.append(_Entry(*texts, handle, launch, THREADS, *kernel.room(module.tables)))
            launcher.jaxkv_add(ctypes.byref(_entries[-1]))
    return Loaded(module, key)


def _launcher(platform: str, handler: str) -> ctypes.CDLL:
    library = xla_library("launcher.cc", NATIVE)
    jax.ffi.register_ffi_target(_HANDLER, jax.ffi.pycapsule(getattr(library, handler)), platform)
    return library
