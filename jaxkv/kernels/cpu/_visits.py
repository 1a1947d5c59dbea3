"""The kernel that visits each distinct row once, and does with it what a graph says."""

import jax

from jaxkv.kernels.core import (
    FLOATS,
    IDS,
    WORDS,
    Visit,
    as_flags,
    flat_ids,
    is_listed_by_id,
    row_graph,
)

from ._calls import MERGE_BYTES, Call, CpuKernel, as_numbers
from ._visitor import CpuPrinter


def call_to_visit(visit: Visit) -> Call:
    graph, (values, sources, factors) = row_graph(visit), visit.entries
    first = [flat_ids(visit.ids, visit.num_rows), *jax.tree.leaves(visit.entries)]
    declared = [WORDS, IDS, (values.dtype.name, values.ndim)]
    declared += [IDS] * (sources is not None) + [FLOATS] * (factors is not None)
    visitor = CpuPrinter(len(declared), visit.num_rows)
    stores = enumerate(graph.stores)
    aliases = {visitor.position(x.table): i for i, x in stores if x.table is not None}
    body = visitor.source(graph.stores)

    options = as_flags(sources is not None, factors is not None)
    types = [store.type for store in graph.stores]
    own, entries = visitor.operands, "kAsListed" if visit.is_distinct else "kMerged"
    if visit.number is not None:
        own, entries = [*own, visit.number], "kCounted"
    kernel = CpuKernel(
        header="visit.h",
        function=f"visit<{values.dtype.name}, {options}, Visitor>",
        operands=declared + [(x.dtype.name, x.ndim) for x in own],
        results=[(x.dtype.name, x.ndim) for x in types],
        width=graph.width,
        bytes_per_id=MERGE_BYTES + graph.width * values.dtype.itemsize + visitor.bytes_per_row,
        entries=entries,
        lists=graph.lists,
        body=body,
    )
    operands = [as_numbers(visit.num_rows, *visitor.numbers), *first, *own]
    tables = [] if is_listed_by_id(visit.ids, visit.num_rows) else visitor.table_positions
    return Call(kernel, operands, types, aliases, tables)
