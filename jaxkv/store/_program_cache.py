"""Keeping a bounded number of compiled programs.

`jax.jit` keeps one for every shape that it meets. Each takes hundreds of memory mappings, and the
process ends when the kernel allows no more.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax

from jaxkv.sparse._warnings import warn

# A trainer's state may change its form in the first step, which leaves a few more behind.
MOST_PROGRAMS = 96
_MOST_QUIET_SHAPES = 8


class ProgramCache:
    """The programs that were used last: fewer than the most, if they are large ones."""

    def __init__(self) -> None:
        self._programs: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._has_warned = False

    def get(self, kind: Hashable, shapes: Any, make: Callable[[], Any], what: str | None) -> Any:
        """The program for `shapes`. Warns of `what` changes shape, when one `kind` has had many."""
        key, programs = (kind, shapes), self._programs
        program = programs.pop(key, None)
        is_new = program is None
        programs[key] = program = make() if is_new else program
        if not is_new:
            return program
        while len(programs) > MOST_PROGRAMS or (
            len(programs) > _MOST_QUIET_SHAPES + 1 and _is_short_of_mappings()
        ):
            programs.popitem(last=False)
        if (
            what
            and not self._has_warned
            and sum(k == kind for k, _ in list(programs)) > _MOST_QUIET_SHAPES
        ):
            self._has_warned = True
            warn(
                f"{what} have come in more than {_MOST_QUIET_SHAPES} shapes, most recently "
                f"{list(shapes)}, and each shape is compiled anew. Pad them to a few fixed "
                "lengths: an id of -1 is padding for `jaxkv.lookup`, `jaxkv.embedding_bag` and "
                "`RowSparse`, though not for `table[ids]`."
            )
        return program


def fresh_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, whose programs are freed with it. JAX keeps them as long as `function` lives."""
    return jax.jit(functools.wraps(function)(lambda *arguments: function(*arguments)), **options)


def _is_short_of_mappings() -> bool:
    """Whether this process has half of the memory mappings that Linux allows it."""
    limit = Path("/proc/sys/vm/max_map_count")
    if not limit.exists():
        return False
    return 2 * Path("/proc/self/maps").read_bytes().count(b"\n") > int(limit.read_text())
