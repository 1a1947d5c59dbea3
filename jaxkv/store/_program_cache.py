"""Keeping a bounded number of compiled programs.

`jax.jit` keeps one for every shape that it meets. Each takes hundreds of memory mappings, and the
process ends when the kernel allows no more.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxkv.sparse._warnings import warn

# A trainer's state may change its form in the first step, which leaves a few more behind.
MOST_PROGRAMS = 96
_MOST_QUIET_SHAPES = 8


class ProgramCache:
    """The programs that were used last."""

    def __init__(self) -> None:
        self._programs: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    def get(self, kind: Hashable, shapes: Any, make: Callable[[], Any], what: str | None) -> Any:
        """The program for `shapes`. Warns of `what` changes shape, when one `kind` has had many."""
        key, programs = (kind, shapes), self._programs
        program = programs.pop(key, None)
        is_new = program is None
        programs[key] = program = make() if is_new else program
        if len(programs) > MOST_PROGRAMS:
            programs.popitem(last=False)
        if is_new and what and sum(k == kind for k, _ in list(programs)) == _MOST_QUIET_SHAPES + 1:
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
