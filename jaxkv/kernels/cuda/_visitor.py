"""Printing a graph as the `Visitor` of `native/visit.h`, in which each lane has some columns."""

from collections.abc import Sized

import jax
from jax import lax

from jaxkv.kernels.core import Node, Printer, RowGraph, as_flags


class CudaPrinter(Printer):
    """Prints a visitor's C++ class, and collects what one table must pass to it.

    Attributes:
        source: The C++ class.
        operands: The table's operands. The first holds the values of its entries.
        scalars: The numbers that XLA works out, as uint32.
        tables: The positions among the operands of the arrays that are read or written by row.
        aliases: For each of those that is written, its result.
    """

    columns = "[[maybe_unused]] int chunk, [[maybe_unused]] int i"

    def __init__(self, graph: RowGraph, values: jax.Array) -> None:
        super().__init__()
        self.operands, self.scalars = [values], list[jax.Array]()
        self.tables: list[int] = []
        self._fetches: list[str] = []
        stores = list(enumerate(graph.stores))
        self.aliases = {self._table(x.table): i for i, x in stores if x.table is not None}
        self.source = self._class(graph)

    def number(self, index: int) -> str:
        return f"own.numbers[{index}]"

    def leaf(self, node: Node) -> str:
        is_wide = node.varies == "by column"
        match node.operation:
            case "id":
                return "I32(id)"
            case "sums":
                return "sums.at[chunk].of[i]" if is_wide else "sums.at[0].of[0]"
            case "scalar":
                self.scalars.append(lax.bitcast_convert_type(node.source, "uint32"))
                return self._fetched(f"scalars[{len(self.scalars) - 1}]")
            case "columns":  # Their bits, whatever they mean.
                self.operands.append(node.source)
                row = f"own.operand<float32>({len(self.operands) - 1})"
                return f"{self._fetched(f'Fetched<float32>({row})')}(chunk, i)"
        rows = f"own.operand<{node.dtype}>({self._table(node.source)})"
        if not is_wide:
            return self._fetched(f"load_one({rows} + id)")
        return f"{self._fetched(f'Fetched<{node.dtype}>({rows} + id * kWidth)')}(chunk, i)"

    def _fetched(self, value: str) -> str:
        """Declares a value that is loaded before the entries are summed, and returns its name."""
        name = self.new_name()
        self._fetches.append(f"const auto {name} = {value};")
        return name

    def _table(self, table: jax.Array) -> int:
        for position in self.tables:
            if self.operands[position] is table:
                return position
        self.tables.append(len(self.operands))
        self.operands.append(table)
        return self.tables[-1]

    def _class(self, graph: RowGraph) -> str:
        wide: list[Node] = []
        wide_stores, narrow_stores, padding = [], [], []
        for i, store in enumerate(graph.stores):
            dtype, index = store.type.dtype.name, "place" if store.table is None else "id"
            target = f"own.result<{dtype}>({i}) + {index}{' * kWidth' * store.is_wide}"
            if store.is_wide:
                wide_stores.append(f"store({target}, chunk, x[{len(wide)}]);")
                wide.append(store.value)
                blank = f"JAXKV_EACH_CHUNK store({target}, chunk, Piece{{}});"
            else:
                narrow_stores.append(f"store_one({target}, {self.row_value(store.value)});")
                blank = f"store_one({target}, {'num_rows' if dtype == 'int32' else '0.0f'});"
            padding += [blank] * (store.table is None)
        if wide:
            make = self.column_function(wide, f"List<F32, {len(wide)}>{{{{%s}}}}")
            use = f"[&](int chunk, const Piece* x) JAXKV_INLINE {{ {' '.join(wide_stores)} }}"
            self.lines.append(f"map_columns<{len(wide)}>({make}, {use});")
        if any(not store.is_wide and store.table is not None for store in graph.stores):
            self.lines.append("wait_for_lanes();")
        counts: dict[str, Sized] = {"kOperands": self.operands, "kResults": graph.stores}
        counts |= {"kNumbers": self.numbers, "kScalars": self.scalars}
        return "\n".join(
            [
                "struct Visitor {",
                *(f"static constexpr int {name} = {len(own)};" for name, own in counts.items()),
                f"static constexpr bool kLists = {as_flags(graph.lists)};",
                "Arguments own;",
                "const uint32_t* scalars;",
                "JAXKV_INLINE void vacate([[maybe_unused]] int64_t place, "
                "[[maybe_unused]] int32_t num_rows) const {",
                *padding,
                "}",
                "template <class Sum>",
                "JAXKV_INLINE void visit([[maybe_unused]] int64_t id, "
                "[[maybe_unused]] int64_t place, Sum sum) const {",
                *self._fetches,
                "[[maybe_unused]] const Row sums = sum();",
                *self.lines,
                *narrow_stores,
                "}",
                "};",
            ]
        )
