"""Printing a graph as the `Visitor` of `native/visit.h`, in which each lane has some columns."""

from collections.abc import Iterable, Sequence, Sized

import jax
from jax import lax

from jaxkv.kernels.core import KernelTable, Node, Printer, RowGraph, array_of, as_flags, pitch_of

_PADDING = {"int32": "num_rows", "uint32": "0u"}


class CudaPrinter(Printer):
    """Prints a visitor's C++ class, and collects what one table must pass to it.

    Attributes:
        source: The C++ class.
        operands: The table's operands. The first holds the values of its entries.
        scalars: The numbers that XLA works out, as uint32. A visit's `number` is the first.
        tables: The positions among the operands of the arrays that are read or written by row.
        aliases: For each of those that is written, its result.
        has_places: Whether it needs a row's place in the merged list.
    """

    columns = "[[maybe_unused]] int chunk, [[maybe_unused]] int i"
    held_column = ".at[chunk].of[i]"

    def __init__(self, graph: RowGraph, values: jax.Array, number: jax.Array | None) -> None:
        super().__init__()
        self.operands = [values]
        self.scalars = [] if number is None else [number.astype("uint32")]
        self._is_counted = number is not None
        self.tables: list[int] = []
        self.has_places = graph.lists
        self._fetches: list[str] = []
        self._positions: dict[int, int] = {}
        stores = list(enumerate(graph.stores))
        self.aliases = {self._table(x.table): i for i, x in stores if x.table is not None}
        self.source = self._class(graph)

    def number(self, index: int) -> str:
        return f"own.numbers[{index}]"

    def pointer(self, array: jax.Array) -> str:
        return f"own.operand<{array.dtype.name}>({self._position(array)})"

    def column_of(self, row: str) -> str:
        return f"load({row}, chunk).of[i]"

    def for_columns(self, nodes: Sequence[Node], statements: Iterable[str]) -> str:
        make = self.column_function(nodes, f"List<F32, {len(nodes)}>{{{{%s}}}}")
        uses = " ".join(own % f"x[{i}]" for i, own in enumerate(statements))
        use = f"[&](int chunk, const Piece* x) JAXKV_INLINE {{ {uses} }}"
        return f"map_columns<{len(nodes)}>({make}, {use});"

    def leaf(self, node: Node) -> str:
        is_wide = node.varies == "by column"
        match node.operation:
            case "id":
                return "I32(id)"
            case "place":
                self.has_places = True
                return "I32(place)"
            case "count":
                return self._fetched("I32(count())")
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
        row = f"{rows} + id * {pitch_of(node.source)}"
        return f"{self._fetched(f'Fetched<{node.dtype}>({row})')}(chunk, i)"

    def _fetched(self, value: str) -> str:
        """Declares a value that is loaded before the entries are summed, and returns its name."""
        name = self.new_name()
        self._fetches.append(f"const auto {name} = {value};")
        return name

    def _position(self, array: KernelTable) -> int:
        if id(array) not in self._positions:
            self._positions[id(array)] = len(self.operands)
            self.operands.append(array_of(array))
        return self._positions[id(array)]

    def _table(self, table: KernelTable) -> int:
        if (position := self._position(table)) not in self.tables:
            self.tables.append(position)
        return position

    def _class(self, graph: RowGraph) -> str:
        wide: list[Node] = []
        wide_stores, narrow_stores, padding = [], [], []
        for i, store in enumerate(graph.stores):
            dtype = store.type.dtype.name
            target = f"own.result<{dtype}>({i}) + {store.offset}"
            if store.is_wide:
                wide_stores.append(f"store({target}, chunk, %s);")
                wide.append(store.value)
                blank = f"JAXKV_EACH_CHUNK store({target}, chunk, Piece{{}});"
            else:
                narrow_stores.append(f"store_one({target}, {self.row_value(store.value)});")
                blank = f"store_one({target}, {_PADDING.get(dtype, '0.0f')});"
            padding += [blank] * (store.table is None)
        if wide:
            self.lines.append(self.for_columns(wide, wide_stores))
        if any(not store.is_wide and store.table is not None for store in graph.stores):
            self.lines.append("wait_for_lanes();")
        counts: dict[str, Sized] = {"kOperands": self.operands, "kResults": graph.stores}
        counts |= {"kNumbers": self.numbers, "kScalars": self.scalars}
        return "\n".join(
            [
                "struct Visitor {",
                *(f"static constexpr int {name} = {len(own)};" for name, own in counts.items()),
                f"static constexpr bool kLists = {as_flags(graph.lists)};",
                f"static constexpr bool kHasPlaces = {as_flags(self.has_places)};",
                f"static constexpr bool kIsCounted = {as_flags(self._is_counted)};",
                "Arguments own;",
                "const uint32_t* scalars;",
                "JAXKV_INLINE void vacate([[maybe_unused]] int64_t place, "
                "[[maybe_unused]] int32_t num_rows) const {",
                *padding,
                "}",
                "template <class Sum, class Count>",
                "JAXKV_INLINE void visit([[maybe_unused]] int64_t id, "
                "[[maybe_unused]] int64_t place, Sum sum, [[maybe_unused]] Count count) const {",
                *self._fetches,
                "[[maybe_unused]] const Row sums = sum();",
                *self.lines,
                *narrow_stores,
                "}",
                "};",
            ]
        )
