"""Printing a graph as C++ that calls the functions of `native/arithmetic.h`.

On a CPU a value is a vector of some columns, and on a GPU it is one lane's number. The formulas are
the same for both. A platform's printer adds how the leaves are read and the results stored.
"""

import abc
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ._calls import NARROW
from ._nodes import Loop, Node

_TYPES = {"int32": "I32", "uint32": "U32", "uint16": "U32", "bool": "Mask"}
_TYPES |= dict.fromkeys(["float32", *NARROW], "F32")
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNS |= {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_FORMULAS = {name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()} | {
    "neg": "-{0}",
    "not": "~{0}",
    "select": "{0} ? {2} : {1}",
    "nearest_bfloat16": "nearest_bfloat16({0})",
    "shift_left": "lax::shift_left(U32({0}), U32({1}))",
    "shift_right_logical": "lax::shift_right(U32({0}), U32({1}))",
    "shift_right_arithmetic": "lax::shift_right(I32({0}), U32({1}))",
}
_WRAPPING = ("add", "sub", "mul", "neg")  # In C++, only unsigned integers may overflow.
# Only 0 and 1 are written into the source, where they help the compiler. Other numbers are passed
# in, so that one kernel serves every learning rate.
_WRITTEN_IN = {0, np.float32(1).view(np.uint32).item()}


class _Scope(NamedTuple):
    lines: list[str]
    names: dict[Node | Loop, str]


class Printer(abc.ABC):
    """Gathers the statements for one row.

    Attributes:
        columns: The C++ parameters that tell a `column_function` which columns to compute.
        held_column: Follows the name of a C++ `Row`, to read those columns of it.
        lines: The statements so far.
        numbers: The bits of the numbers that the kernel must be called with.
    """

    columns: str
    held_column: str

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.numbers: list[int] = []
        self._row = _Scope(self.lines, {})
        self._counter = itertools.count()

    @abc.abstractmethod
    def leaf(self, node: Node) -> str:
        """The C++ expression that reads a leaf other than a `number`, as any 32-bit type."""

    @abc.abstractmethod
    def number(self, index: int) -> str:
        """The C++ expression that reads `numbers[index]`."""

    @abc.abstractmethod
    def pointer(self, array: jax.Array) -> str:
        """The C++ expression that points to an array which a `take` reads."""

    @abc.abstractmethod
    def column_of(self, row: str) -> str:
        """The C++ expression that reads the present columns from a pointer to a row."""

    @abc.abstractmethod
    def for_columns(self, nodes: Sequence[Node], statements: Iterable[str]) -> str:
        """C++ that computes the nodes chunk by chunk, and puts each for `%s` in its statement."""

    def new_name(self) -> str:
        return f"v{next(self._counter)}"

    def row_value(self, node: Node) -> str:
        """Defines a variable for a node that has one number for each row, and returns its name."""
        return self._name(node, self._row)

    def column_function(self, nodes: Sequence[Node], result: str = "%s") -> str:
        """A C++ lambda that computes `nodes` for some columns.

        It returns the expression `result`, in which `%s` stands for the nodes' variables.
        """
        scope = _Scope([], {})
        names = ", ".join([self._name(node, scope) for node in nodes])
        lines = "\n".join([*scope.lines, f"return {result % names};"])
        return f"[&]({self.columns}) JAXKV_INLINE {{\n{lines}\n}}"

    def _name(self, node: Node, scope: _Scope) -> str:
        """Defines a variable once: in `scope`, or for the whole row if its columns agree."""
        scope = scope if node.varies == "by column" else self._row
        if node not in scope.names:
            value = self._value(node, scope)
            scope.names[node] = name = self.new_name()
            scope.lines.append(f"const auto {name} = {_TYPES[node.dtype]}({value});")
        return scope.names[node]

    def _value(self, node: Node, scope: _Scope) -> str:
        if node.operation == "row_sum":
            return f"sum_columns({self.column_function(node.operands)})"
        if node.operation == "looped":
            self._run(node.source[0])
            return self._name(node.source[1], scope)
        if node.operation == "carried":  # One that varies by row has a name already.
            return self._row.names[node] + self.held_column
        operands = [self._name(operand, scope) for operand in node.operands]
        if node.operation == "take":
            read = self._taken(node, f"int64_t{{first_lane({operands[0]})}}")
        elif operands:
            return _formula(node, operands)
        elif node.operation == "number":
            read = f"splat_bits({self._bits(node)})"
        else:
            read = self.leaf(node)
        return f"{read} != 0" if node.dtype == "bool" else f"bit_cast<{_TYPES[node.dtype]}>({read})"

    def _taken(self, node: Node, index: str) -> str:
        if node.varies == "by column":
            return self.column_of(f"{self.pointer(node.source)} + {index} * kWidth")
        return f"load_one({self.pointer(node.source)} + {index})"

    def _run(self, loop: Loop) -> None:
        """Prints a loop, once. Its carried values then have their last contents."""
        outer = self._row
        if loop in outer.names:
            return
        outer.names[loop] = ""
        for node in loop.carried:
            outer.names[node] = name = self.new_name()
            kind = "Row" if node.varies == "by column" else _TYPES[node.dtype]
            outer.lines.append(f"[[maybe_unused]] {kind} {name};")
        self._assign(loop.carried, loop.first)
        self._row = turn = _Scope([], dict(outer.names))
        turn.lines.append(f"if (!first_lane({self.row_value(loop.goes_on)})) break;")
        self._assign(loop.carried, loop.following)
        self._row = outer
        outer.lines.extend(["for (;;) {", *turn.lines, "}"])

    def _assign(self, carried: Sequence[Node], values: Sequence[Node]) -> None:
        """Gives carried values new contents, all of which are computed from the old ones."""
        wide, narrow = {}, {}
        for node, value in zip(carried, values, strict=True):
            name = self._row.names[node]
            if node.varies == "by column":
                wide[f"{name}.at[chunk] = %s;"] = value
            else:
                narrow[name] = self.new_name()
                self._row.lines.append(f"const auto {narrow[name]} = {self.row_value(value)};")
        if wide:
            self._row.lines.append(self.for_columns(list(wide.values()), wide))
        self._row.lines.extend(f"{name} = {new};" for name, new in narrow.items())

    def _bits(self, number: Node) -> str:
        if (bits := number.source.view(np.uint32).item()) in _WRITTEN_IN:
            return f"{bits}u"
        self.numbers.append(bits)
        return self.number(len(self.numbers) - 1)


def _formula(node: Node, operands: Sequence[str]) -> str:
    name, first = node.operation, operands[0]
    if name == "convert":
        return _converted(first, node.operands[0].dtype, node.dtype)
    if name == "bitcast":
        return f"bit_cast<{_TYPES[node.dtype]}>({first})"
    if name == "not" and node.dtype == "bool":
        return f"!{first}"
    if name in _WRAPPING and node.dtype == "int32":
        operands = [f"U32({operand})" for operand in operands]
    if name in _FORMULAS:
        return _FORMULAS[name].format(*operands)
    return f"lax::{name}({', '.join(operands)})"


def _converted(value: str, old: str, new: str) -> str:
    if new == "bool":
        return f"{value} != 0"
    number = f"I32({value} & 1)" if old == "bool" else value
    if _TYPES[new] != "F32":
        return number
    number = number if _TYPES[old] == "F32" else f"to_float({number})"
    return f"narrowed({number}, {new}{{}})" if new in NARROW else number
