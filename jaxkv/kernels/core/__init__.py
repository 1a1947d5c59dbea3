"""What the kernels of all platforms share.

- `_work`: What a platform is asked to do, and the `Backend` that does it.
- `_lines`: A packed table, as a kernel takes it.
- `_nodes`, `_translator`, `_graph`: A rule's jaxpr as a graph of operations on one row.
- `_printer`, `native/arithmetic.h`: Prints that graph as C++. Platforms add the reads and stores.
- `_calls`, `native/ffi.h`: Calling a kernel from XLA, which checks the types that it is given.
- `_building`, `_cache`: Compiling, within a time limit, and keeping what was compiled.
- `_in_memory`: Checks that a table is a whole array already, so that a kernel costs only its rows.
- `_replicas`: A backend on several devices, for the tables of which each has a copy.
- `_switch`: Whether kernels are wanted.
"""

from ._building import Builds, built, compiled_cpp, failed_builds, toolchain, xla_library
from ._cache import digest
from ._calls import (
    FLOATS,
    IDS,
    WORDS,
    Signature,
    as_flags,
    call,
    checked_width,
    flat_ids,
    grouped,
    is_stored,
)
from ._graph import Node, RowGraph, Store, row_graph
from ._in_memory import ArraysInMemory, may_be_written
from ._lines import KernelTable, Lines, array_of, pitch_of
from ._printer import Printer
from ._replicas import OnReplicas, Shardings
from ._switch import (
    SWITCH,
    Declined,
    Log,
    Mode,
    attempt,
    called_to_explain,
    emulating_cuda,
    is_called_to_explain,
    is_switched_off,
    logging_to,
    mode,
    note,
    reason_for_no_kernels,
    without_kernels,
    xla_only,
)
from ._work import Add, Backend, Bags, KeyWork, Lookup, Merged, Put, Visit, is_listed_by_id
