"""Printing a graph as the `Visitor` of `native/visit.h`, which works on vectors of columns."""

from collections.abc import Iterable, Sequence

import jax

from jaxkv.kernels.core import KernelTable, Node, Printer, Store, array_of, pitch_of


class CpuPrinter(Printer):
    """Prints a visitor's C++ class, and collects the operands that it reads.

    Those operands follow the kernel's own, of which there are `first`.
    """

    columns, held_column = "[[maybe_unused]] int chunk", ".at[chunk]"

    def __init__(self, first: int, num_rows: int) -> None:
        super().__init__()
        self.operands: list[jax.Array] = []
        self.bytes_per_row = 0
        self._first, self._num_rows = first, num_rows
        self._members: list[str] = []
        self._fetches: list[str] = []
        self._tables: dict[int, tuple[int, str]] = {}
        self._pointers: dict[int, str] = {}

    @property
    def table_positions(self) -> list[int]:
        return [position for position, _ in self._tables.values()]

    def position(self, table: KernelTable) -> int:
        """Registers a table as an operand whose rows are prefetched, and returns its position."""
        return self._table(table)[0]

    def source(self, stores: Sequence[Store]) -> str:
        """The C++ class, which writes each of `stores` to the result of the same position."""
        targets, padding = [], []
        for i, store in enumerate(stores):
            dtype = store.type.dtype.name
            name = self._member(f"{dtype}*", f"results[{i}].as<{dtype}>()")
            targets.append(f"{name} + {store.offset}")
            if store.table is None:
                padding.append(_padding_line(store, targets[-1]))
        pairs = list(zip(stores, targets, strict=True))
        narrow = [(self.row_value(s.value), target) for s, target in pairs if not s.is_wide]
        if wide := [(store, target) for store, target in pairs if store.is_wide]:
            statements = [f"store({target}, chunk, %s);" for _, target in wide]
            self.lines.append(self.for_columns([store.value for store, _ in wide], statements))
        self.lines += [f"store_one({target}, {name});" for name, target in narrow]
        return "\n".join(
            [
                "struct Visitor {",
                f"static constexpr int64_t kBytes = {self.bytes_per_row};",
                "const Array *operands, *results;",
                "const uint32_t* numbers = operands[kNumbers].as<uint32_t>();",
                *self._members,
                *_method("fetch([[maybe_unused]] int64_t id)", self._fetches),
                *_method("vacate([[maybe_unused]] int64_t place)", padding),
                *_method(
                    "visit([[maybe_unused]] int64_t id, [[maybe_unused]] int64_t place, "
                    "[[maybe_unused]] const F32* sums, [[maybe_unused]] int32_t count)",
                    self.lines,
                ),
                "};",
            ]
        )

    def number(self, index: int) -> str:
        return self._member("uint32_t", f"numbers[{1 + index}]")

    def pointer(self, array: jax.Array) -> str:
        if id(array) not in self._pointers:
            dtype = array.dtype.name
            data = f"operands[{self._operand(array)}].as<{dtype}>()"
            self._pointers[id(array)] = self._member(f"const {dtype}*", data)
        return self._pointers[id(array)]

    def column_of(self, row: str) -> str:
        return f"load({row}, chunk)"

    def for_columns(self, nodes: Sequence[Node], statements: Iterable[str]) -> str:
        chunks = f"Chunks<{len(nodes)}>"
        make = self.column_function(nodes, f"{chunks}{{{{%s}}}}")
        uses = " ".join(own % f"x.of[{i}]" for i, own in enumerate(statements))
        return f"map_chunks({make}, [&](int chunk, const {chunks}& x) JAXKV_INLINE {{ {uses} }});"

    def leaf(self, node: Node) -> str:
        is_wide = node.varies == "by column"
        match node.operation:
            case "id" | "place" | "count":
                return f"splat_bits(uint32_t({node.operation}))"
            case "sums":
                return "sums[chunk]" if is_wide else "sums[0]"
            case "table":
                _, rows = self._table(node.source)
                wide = self.column_of(f"{rows} + id * {pitch_of(node.source)}")
                return wide if is_wide else f"load_one({rows} + id)"
            case "scalar":
                bits = f"read<uint32_t>(operands[{self._operand(node.source)}].data)"
                return f"splat_bits({self._member('uint32_t', bits)})"
        words = f"operands[{self._operand(node.source)}].as<uint32_t>()"
        return f"read<U32>({self._member('const uint32_t*', words)} + start_of(chunk))"

    def _member(self, ctype: str, value: str) -> str:
        name = self.new_name()
        self._members.append(f"{ctype} const {name} = {value};")
        return name

    def _operand(self, array: jax.Array) -> int:
        self.operands.append(array)
        return self._first + len(self.operands) - 1

    def _table(self, table: KernelTable) -> tuple[int, str]:
        """A table's position, and the name of the pointer to it."""
        if id(table) not in self._tables:
            dtype, width = table.dtype.name, table.size // self._num_rows
            position = self._operand(array_of(table))
            name = self._member(f"const {dtype}*", f"operands[{position}].as<{dtype}>()")
            pitch = pitch_of(table) if width > 1 else 1
            self._fetches.append(f"prefetch<{width}>({name} + id * {pitch});")
            self.bytes_per_row += max(width * table.dtype.itemsize, 64)
            self._tables[id(table)] = position, name
        return self._tables[id(table)]


def _padding_line(store: Store, target: str) -> str:
    """Padding has zeros, and the number of rows for its id."""
    if store.type.dtype == "int32":
        return f"*({target}) = numbers[0];"
    count = "kWidth" if store.is_wide else "1"
    return f"for (int i = 0; i < {count}; ++i) ({target})[i] = {{}};"


def _method(signature: str, lines: Sequence[str]) -> list[str]:
    return [f"JAXKV_INLINE void {signature} const {{", *lines, "}"]
