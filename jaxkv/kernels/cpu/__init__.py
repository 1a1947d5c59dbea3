"""The kernels for a CPU: vector C++, compiled for each width, type and rule.

Each row belongs to one thread, by a hash of its id. That thread finds the row's entries, sums them
and steps the row, so there are no locks, and the number of threads changes no result.

- `_lookups`, `_visits`, `_directories`: Put a kernel's source and operands together.
- `_texts`: The digests of strings, called from Python and not from XLA.
- `_visitor`: Prints a rule's graph.
- `_calls`, `_library`: Build a kernel, and make one call for all the tables that share it.
- `native/runtime.cc`, `merger.h`, `pages.h`: The one library that knows XLA: threads, finding
  repeated ids, and huge pages.
- The other headers of `native`: The loops of the kernels.
"""

from collections.abc import Sequence

import jax

from jaxkv.kernels.core import Backend, Declined, KeyWork, Lookup, Visit, attempt

from . import _directories
from ._calls import call_together
from ._lookups import call_to_look_up, call_to_merge
from ._texts import digest_texts
from ._visits import call_to_visit

# XLA cannot work in place on one of a call's several results, and then runs their users in turn.
# For larger results, that makes a step 5 to 20% slower than with a call for each table.
_MOST_BYTES_TOGETHER = 2**18


class Cpu(Backend):
    name = "CPU"

    def look_up(self, lookups: Sequence[Lookup]) -> list[jax.Array | Declined]:
        results = call_together(call_to_look_up, lookups, _MOST_BYTES_TOGETHER)
        return [x if isinstance(x, Declined) else x[0] for x in results]

    def merge(self, lists: Sequence[tuple[jax.Array, int]]) -> list[list[jax.Array] | Declined]:
        return call_together(lambda own: call_to_merge(*own), lists)

    def visit(self, visits: Sequence[Visit]) -> list[list[jax.Array] | Declined]:
        return call_together(call_to_visit, visits)

    def find_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        return [attempt(_directories.find_keys, own) for own in work]

    def plan_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        return [attempt(_directories.plan_keys, own) for own in work]

    def commit_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        return [attempt(_directories.commit_keys, own) for own in work]

    blanks = staticmethod(_directories.blanks)
