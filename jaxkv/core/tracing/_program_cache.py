"""Keeping a bounded number of compiled programs.

`jax.jit` keeps one for every shape that it meets. Each takes hundreds of memory mappings, and the
process ends when the kernel allows no more.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax

from jaxkv.core import warn

# A trainer's state may change its form in the first step, which leaves a few more behind.
MOST_PROGRAMS = 96
_MOST_QUIET_SHAPES = 8
_CROWDED, _NEARLY_FULL = 0.5, 0.75

Compiled = TypeVar("Compiled")


class ProgramCache(Generic[Compiled]):
    """The programs that were used last: `MOST_PROGRAMS`, or fewer if they are large.

    A key has two parts. The `kind` says which function it is, on which structures, and `shapes`
    what else it was compiled for. So the cache can tell when one function has had many shapes.
    """

    def __init__(self) -> None:
        self._programs: collections.OrderedDict[Any, Compiled] = collections.OrderedDict()
        self._dropped: set[int] = set()
        self._told: set[str] = set()

    def __len__(self) -> int:
        return len(self._programs)

    def find(self, kind: Hashable, shapes: object) -> Compiled | None:
        """The program of this key, or None if it is not kept."""
        if (program := self._programs.pop((kind, shapes), None)) is not None:
            self._programs[kind, shapes] = program
        return program

    def put(self, kind: Hashable, shapes: object, program: Compiled) -> None:
        """Keeps a program, and drops the oldest ones if there are too many."""
        self._programs[kind, shapes] = program
        self._evict()

    def get(
        self, kind: Hashable, shapes: object, make: Callable[[], Compiled], what: str | None
    ) -> Compiled:
        """The program of this key, which `make` gives if it is not kept.

        Unless `what` is None, it is the subject of a warning about too many shapes: "Batches".
        """
        if (program := self.find(kind, shapes)) is not None:
            return program
        self.put(kind, shapes, program := make())
        if what and hash((kind, shapes)) in self._dropped:
            self._warn_once(f"{what} cycle through more shapes than there is room to keep compiled")
        elif what and sum(k == kind for k, _ in list(self._programs)) > _MOST_QUIET_SHAPES:
            self._warn_once(f"{what} have come in more than {_MOST_QUIET_SHAPES} shapes")
        return program

    def drop(self, kind: Hashable, shapes: object) -> None:
        """Frees the program of this key, if it is kept."""
        self._programs.pop((kind, shapes), None)

    def copy(self) -> "ProgramCache[Compiled]":
        new: ProgramCache[Compiled] = ProgramCache()
        new._programs.update(list(self._programs.items()))
        return new

    def clear(self) -> None:
        self._programs.clear()

    def _evict(self) -> None:
        programs = self._programs
        while len(programs) > MOST_PROGRAMS or (
            len(programs) > _MOST_QUIET_SHAPES + 1 and _share_of_mappings() > _CROWDED
        ):
            self._dropped.add(hash(programs.popitem(last=False)[0]))
        # Each shape also leaves small programs in JAX's own caches, as from eager operations.
        if self._dropped and _share_of_mappings() > _NEARLY_FULL:
            jax.clear_caches()

    def _warn_once(self, problem: str) -> None:
        if problem not in self._told:
            self._told.add(problem)
            warn(
                f"{problem}, and each is compiled anew. Pad them to a few fixed lengths: an id of "
                "-1 is padding for `jaxkv.lookup`, `jaxkv.embedding_bag` and `RowSparse`, though "
                "not for `table[ids]`."
            )


def fresh_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, whose programs are freed with it. JAX keeps them as long as `function` lives."""
    return jax.jit(functools.wraps(function)(lambda *arguments: function(*arguments)), **options)


def _share_of_mappings() -> float:
    """How much this process has of the memory mappings that Linux allows it; elsewhere 0."""
    limit = Path("/proc/sys/vm/max_map_count")
    if not limit.exists():
        return 0.0
    return Path("/proc/self/maps").read_bytes().count(b"\n") / int(limit.read_text())
