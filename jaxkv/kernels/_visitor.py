"""Writing the C++ `Visitor` of `native/visit.h`: one row's expressions, and what it stores."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._expressions import VECTORS, Expression

# The numbers that a compiler can make use of. Others are passed in, so one kernel serves them all.
_WRITTEN_IN = {0, np.float32(1).view(np.uint32).item()}


@dataclasses.dataclass(frozen=True)
class Store:
    """A result: an expression, and the array that takes it at `index`, `"id"` or `"place"`."""

    value: Expression
    dtype: str
    is_wide: bool
    index: str


class Visitor:
    """Gathers the source of a kernel, and the operands and numbers that it must be called with."""

    def __init__(self, operands: list[Any], num_rows: int) -> None:
        self.operands, self.numbers, self._num_rows = operands, [num_rows], num_rows
        self.bytes_per_row = 0
        self._members: list[str] = []
        self._fetches: list[str] = []
        self._body: list[str] = []
        self._row_names: dict[Expression, str] = {}
        self._sources: dict[int, str] = {}
        self._counter = itertools.count()

    def position(self, table: Any) -> int:
        """The position among the operands of a table, which is from now on fetched ahead."""
        self._pointer(table)
        return next(i for i, operand in enumerate(self.operands) if operand is table)

    def source(self, stores: Sequence[Store]) -> str:
        """The class, which writes each of `stores` to the result of the same position."""
        targets, padding = [], []
        for i, store in enumerate(stores):
            ctype = "int32_t" if store.dtype == "int32" else store.dtype
            name = self._member(f"{ctype}*", f"results[{i}].as<{ctype}>()")
            targets.append(f"{name} + {store.index}{' * kWidth' * store.is_wide}")
            if store.index == "place":
                padding.append(_padding_line(store, targets[-1]))
        pairs = list(zip(stores, targets, strict=True))
        narrow = [(self._name(s.value), s, target) for s, target in pairs if not s.is_wide]
        if wide := [(store, target) for store, target in pairs if store.is_wide]:
            make = self._chunk_function([store.value for store, _ in wide], "Chunks{%s}")
            uses = [f"store({target}, chunk, x.of[{i}]);" for i, (_, target) in enumerate(wide)]
            self._body.append(f"struct Chunks {{ F32 of[{len(wide)}]; }};")
            use = f"[&](int chunk, const Chunks& x) JAXKV_INLINE {{ {' '.join(uses)} }}"
            self._body.append(f"map_chunks({make}, {use});")
        for name, store, target in narrow:
            line = "*({}) = {}[0];" if store.dtype == "int32" else "store_one({}, {});"
            self._body.append(line.format(target, name))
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
                    "[[maybe_unused]] const F32* sums)",
                    self._body,
                ),
                "};",
            ]
        )

    def _member(self, ctype: str, value: str) -> str:
        name = f"m{next(self._counter)}"
        self._members.append(f"{ctype} const {name} = {value};")
        return name

    def _operand(self, array: Any) -> str:
        self.operands.append(array)
        return f"operands[{len(self.operands) - 1}]"

    def _pointer(self, table: Any) -> str:
        if id(table) not in self._sources:
            dtype, width = table.dtype.name, table.size // self._num_rows
            name = self._member(f"const {dtype}*", f"{self._operand(table)}.as<{dtype}>()")
            self._fetches.append(f"prefetch<{width}>({name} + id * {width});")
            self.bytes_per_row += max(width * table.dtype.itemsize, 64)
            self._sources[id(table)] = name
        return self._sources[id(table)]

    def _source(self, leaf: Expression) -> str:
        """The C++ for what a leaf reads."""
        source = leaf.source
        if isinstance(source, Table):
            return self._pointer(source.array)
        if isinstance(source, np.ndarray):
            if (bits := source.view(np.uint32).item()) in _WRITTEN_IN:
                return f"{bits}u"
            self.numbers.append(bits)
            return self._member("uint32_t", f"numbers[{len(self.numbers) - 1}]")
        if leaf.varies == "never":
            return self._member("uint32_t", f"read<uint32_t>({self._operand(source)}.data)")
        return self._member("const uint32_t*", f"{self._operand(source)}.as<uint32_t>()")

    def _name(self, value: Expression, scope: "_Scope | None" = None) -> str:
        """Defines a variable for `value` once: for the row, or in the `scope` of a chunk."""
        if scope is None or value.varies != "by column":
            scope = _Scope(self._body, self._row_names)
        if value not in scope.names:
            if value.sums_row:
                formula = f"sum_chunks({self._chunk_function(value.operands, '%s')})"
            else:
                operands = [self._name(operand, scope) for operand in value.operands]
                source = None if value.source is None else self._source(value)
                formula = value.formula.format(*operands, source=source)
            scope.names[value] = name = f"v{next(self._counter)}"
            scope.lines.append(f"const auto {name} = {VECTORS[value.dtype]}({formula});")
        return scope.names[value]

    def _chunk_function(self, values: Sequence[Expression], result: str) -> str:
        scope = _Scope([], {})
        names = ", ".join([self._name(value, scope) for value in values])
        lines = "\n".join([*scope.lines, f"return {result % names};"])
        return f"[&]([[maybe_unused]] int chunk) JAXKV_INLINE {{\n{lines}\n}}"


@dataclasses.dataclass(frozen=True)
class Table:
    """As an expression's source, an array that is read at the row's id."""

    array: Any


@dataclasses.dataclass(frozen=True)
class _Scope:
    lines: list[str]
    names: dict[Expression, str]


def _padding_line(store: Store, target: str) -> str:
    """Padding has zeros, and the number of rows for its id."""
    if store.dtype == "int32":
        return f"*({target}) = numbers[0];"
    count = "kWidth" if store.is_wide else "1"
    return f"for (int i = 0; i < {count}; ++i) ({target})[i] = {{}};"


def _method(signature: str, lines: Sequence[str]) -> list[str]:
    return [f"JAXKV_INLINE void {signature} const {{", *lines, "}"]
