"""Turning a traced function of a block of rows into a graph of operations on one row.

What does not depend on the rows, such as a bias correction, is left to XLA and passed in.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core.tracing import IDENTITIES, Equation, Program, evaluate_inlined, jaxprs

from ._calls import NARROW, checked_width, is_stored
from ._switch import Declined
from ._work import Add, Merged, Visit

_ON_NUMBERS = {"eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "neg", "max", "min"}
_ON_BITS = {"and", "or", "xor", "not"}
_SHIFTS = {"shift_left", "shift_right_logical", "shift_right_arithmetic"}
_ON_FLOATS = {"abs", "ceil", "div", "floor", "is_finite", "nextafter", "sign", "sqrt"}
# The primitives that are operations of the graph as they are, by the type of their operands.
_OPERATIONS = {
    "float32": _ON_NUMBERS | _ON_FLOATS,
    **dict.fromkeys(["int32", "uint32"], _ON_NUMBERS | _ON_BITS | _SHIFTS),
    **{dtype: set[str]() for dtype in NARROW},
    "bool": _ON_BITS,
}
_MOST_FACTORS = 8

Varies = Literal["never", "by row", "by column"]


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An array of the traced function, seen from a single row.

    Attributes:
        operation: One of `_OPERATIONS`, or `select`, `convert`, `bitcast`, `round`,
            `nearest_bfloat16` or `row_sum`. A leaf is the row's `id`, the `sums` of its entries,
            its row of a `table`, a `number` that is known now, a `scalar` that XLA works out, or
            `columns` that are the same for all rows.
        dtype: The name of the array's type.
        varies: `"by column"` if a row holds many numbers, `"by row"` if one, or `"never"`.
        operands: What it is made from.
        source: The array that a leaf reads. Unless that is a table, it has 32 bits a number.
    """

    operation: str
    dtype: str
    varies: Varies
    operands: tuple["Node", ...] = ()
    source: Any = None


class Store(NamedTuple):
    """One result of a visit.

    `value` is written at the row's id in `table`, or, if that is None, at the row's place in a
    merged list. `is_wide` says whether it has a number for each column, and not one for the row.
    """

    value: Node
    type: jax.ShapeDtypeStruct
    is_wide: bool
    table: jax.Array | None


class RowGraph(NamedTuple):
    """What a visit does with one row of `width` numbers."""

    width: int
    stores: list[Store]

    @property
    def lists(self) -> bool:
        """Whether a result is a merged list."""
        return any(store.table is None for store in self.stores)


def row_graph(visit: Visit) -> RowGraph:
    """The graph of a visit. Raises `Declined` if its function is not one of single rows."""
    values, num_rows = visit.entries.values, visit.num_rows
    width = checked_width(values.shape[1:], num_rows, visit.ids, values, *visit.tables)
    translator = _Translator(min(visit.ids.size, num_rows), values.shape[1:])

    def rows_of(table: jax.Array) -> Node:
        varies = translator.varies((translator.size, *_row_shape(table, num_rows)))
        return Node("table", table.dtype.name, varies, source=table)

    ids = Node("id", "int32", "by row")
    sums = Node("sums", "float32", "by column" if width > 1 else "by row")
    rows = [rows_of(table) for table in visit.tables]
    outputs: list[Any] = [ids, sums]
    types = [jax.ShapeDtypeStruct((translator.size,), jnp.int32)]
    types += [jax.ShapeDtypeStruct((translator.size, *values.shape[1:]), jnp.float32)]
    if visit.program is not None:
        outputs = translator.results(visit.program, [*visit.constants, ids, sums, *rows])
        types = visit.program.out_avals

    stores = []
    for use in visit.uses:
        like, table = types[use.output], None
        value = translator.node(outputs[use.output], like)
        if isinstance(use, Merged):
            if not is_stored(like.dtype) and value is not ids:
                raise Declined(f"the rule gives {like.dtype}")
            varies = translator.varies(like.shape)
        else:
            old = rows[use.table]
            like, table, varies = old.source, old.source, old.varies
            value = Node("add", "float32", varies, (old, value)) if isinstance(use, Add) else value
        own = jax.ShapeDtypeStruct(like.shape, like.dtype)
        stores.append(Store(value, own, varies == "by column", table))
    return RowGraph(width, stores)


def _row_shape(table: jax.Array, num_rows: int) -> tuple[int, ...]:
    for axes in 1, 2:
        if math.prod(table.shape[:axes]) == num_rows:
            return table.shape[axes:]
    raise Declined("the table's state has other rows")


@dataclasses.dataclass(frozen=True)
class _Translator:
    """Turns equations into nodes, for a block of `size` rows.

    Each array that depends on the rows must have `row_shape`, or one number, for each row.
    """

    size: int
    row_shape: tuple[int, ...]

    def results(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        """Evaluates a program on nodes and arrays. A result that depends on no node is an array."""
        return evaluate_inlined(program, inputs, lambda path, values: self._apply(path[-1], values))

    def node(self, value: Any, aval: Any) -> Node:
        """Returns a node unchanged, and wraps an array, which all rows share, in a leaf."""
        if isinstance(value, Node):
            return value
        dtype = _checked_dtype(aval)
        if math.prod(aval.shape) == 1:
            wide = np.float32 if dtype in NARROW else np.int32 if dtype == "bool" else aval.dtype
            is_known = not isinstance(value, jax.Array)
            number = (np if is_known else jnp).asarray(value).astype(wide).reshape(())
            return Node("number" if is_known else "scalar", dtype, "never", source=number)
        if aval.shape != (1, *self.row_shape) or aval.dtype.itemsize != 4:
            raise Declined(f"the rule reads an array of shape {aval.shape} beside its rows")
        return Node("columns", dtype, "by column", source=jnp.asarray(value))

    def varies(self, shape: tuple[int, ...]) -> Varies:
        """How an array of this shape may vary."""
        width = math.prod(shape[1:])
        if shape[:1] != (self.size,) or width not in (1, math.prod(self.row_shape)):
            raise Declined("the rule works across rows, or on parts of one")
        return "by row" if width == 1 else "by column"

    def _apply(self, equation: Equation, values: list[Any]) -> list[Any]:
        name, types = equation.primitive.name, [atom.aval for atom in equation.invars]
        if not any(isinstance(x, Node) for x in values) and not self._fills_rows(equation):
            return jaxprs.bind(equation, values)
        if name in IDENTITIES:
            return values
        operands = tuple(map(self.node, values, types))
        result: Any = equation.outvars[0].aval
        if name in ("broadcast_in_dim", "reshape", "squeeze"):
            return [self._reshaped(equation, operands[0])]
        if name == "reduce_sum":
            return [self._summed(equation, operands[0])]
        if any(operand.varies != "never" for operand in operands):
            self.varies(result.shape)
        node = _elementwise(name, equation.params, operands, _checked_dtype(result))
        if node is None:
            raise Declined(f"the rule uses `{name}` on {operands[0].dtype}")
        return [node]

    def _fills_rows(self, equation: Equation) -> bool:
        """Whether the equation broadcasts one number to all rows, which a kernel need not store."""
        if equation.primitive.name != "broadcast_in_dim":
            return False
        before, after = map(jaxprs.shape_of, [equation.invars[0], equation.outvars[0]])
        return math.prod(before) == 1 and after[:1] == (self.size,)

    def _reshaped(self, equation: Equation, operand: Node) -> Node:
        """The same node, as long as the rows stay first and their numbers stay in order."""
        if operand.varies == "never":
            return operand
        before, after = map(jaxprs.shape_of, [equation.invars[0], equation.outvars[0]])
        self.varies(after)
        params = equation.params
        keeps_rows = params.get("broadcast_dimensions", [0])[0] == 0
        keeps_order = equation.primitive.name != "reshape" or params["dimensions"] is None
        if not keeps_rows or not keeps_order or before[:1] != after[:1]:
            raise Declined("the rule moves numbers between rows or columns")
        return operand

    def _summed(self, equation: Equation, operand: Node) -> Node:
        before, after = map(jaxprs.shape_of, [equation.invars[0], equation.outvars[0]])
        if 0 in equation.params["axes"] or operand.dtype != "float32":
            raise Declined("the rule works across rows, or sums what is not float32")
        if self.varies(before) == self.varies(after):
            return operand
        return Node("row_sum", "float32", "by row", (operand,))


def _checked_dtype(aval: Any) -> str:
    if (name := str(getattr(aval, "dtype", None))) not in _OPERATIONS:
        raise Declined(f"the rule works in {name}")
    return name


def _elementwise(
    name: str, params: Mapping[str, Any], operands: Sequence[Node], dtype: str
) -> Node | None:
    """The node of a primitive whose result has `dtype`, if the graph can say what it does."""

    def node(operation: str, *inputs: Node) -> Node:
        varies = max((x.varies for x in inputs), key=get_args(Varies).index)
        return Node(operation, dtype, varies, inputs)

    first, given = operands[0], operands[0].dtype
    if name == "select_n":
        return node("select", *operands) if given == "bool" and len(operands) == 3 else None
    if name == "convert_element_type":
        return None if is_stored(given) and "int" in dtype else node("convert", first)
    if name == "bitcast_convert_type":
        return None if {given, dtype} & {*NARROW, "bool"} else node("bitcast", first)
    if any(operand.dtype != given for operand in operands) or dtype not in (given, "bool"):
        return None
    if name in _OPERATIONS[given]:
        return node(name, *operands)
    if name == "square" and "mul" in _OPERATIONS[given]:
        return node("mul", first, first)
    if name == "clamp" and "max" in _OPERATIONS[given]:
        return node("min", node("max", operands[1], first), operands[2])
    if given != "float32":
        return None
    if name == "rsqrt":
        one = Node("number", given, "never", source=np.ones((), np.float32))
        return node("div", one, node("sqrt", first))
    if name == "integer_pow" and 0 < params["y"] <= _MOST_FACTORS:
        return functools.reduce(functools.partial(node, "mul"), [first] * params["y"])
    if name == "round" and params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return node("round", first)
    if name == "reduce_precision" and (params["exponent_bits"], params["mantissa_bits"]) == (8, 7):
        return node("nearest_bfloat16", first)
    return None
