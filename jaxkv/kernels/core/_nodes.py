"""The nodes of a rule's graph, and which of JAX's elementwise primitives they can express."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jax import lax

from ._calls import NARROW, is_stored
from ._switch import Declined

_ON_NUMBERS = {"eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "neg", "max", "min"}
_ON_BITS = {"and", "or", "xor", "not"}
_SHIFTS = {"shift_left", "shift_right_logical", "shift_right_arithmetic"}
_ON_FLOATS = {"abs", "ceil", "div", "floor", "is_finite", "nextafter", "sign", "sqrt"}
_ON_FLOATS |= {"erf_inv", "exp", "log", "log1p"}
_ONLY_CAST = (*NARROW, "uint16")
# The primitives that are operations of the graph as they are, by the type of their operands.
_OPERATIONS = {
    "float32": _ON_NUMBERS | _ON_FLOATS,
    **dict.fromkeys(["int32", "uint32"], _ON_NUMBERS | _ON_BITS | _SHIFTS),
    **{dtype: set[str]() for dtype in _ONLY_CAST},
    "bool": _ON_BITS,
}
_MOST_FACTORS = 8

Varies = Literal["never", "by row", "by column"]


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An array of the traced function, seen from a single row.

    Attributes:
        operation: One of `_OPERATIONS`, or `select`, `convert`, `bitcast`, `round`,
            `nearest_bfloat16` or `row_sum`. A `take` reads its source from the element that its
            operand names. A `carried` value is one of a `Loop`, and `looped` is its last. Any other
            leaf is the row's `id`, its `place` in the merged list, the `sums` of its entries and
            their `count`, its row of a `table`, a `number` that is known now, a `scalar` that XLA
            works out, or `columns` that are the same for all rows.
        dtype: The name of the array's type.
        varies: `"by column"` if a row holds many numbers, `"by row"` if one, or `"never"`.
        operands: What it is made from.
        source: The array that it reads. A `number`, a `scalar` and `columns` have 32 bits a number.
            For `looped`, it is the loop and one of its `carried` nodes.
    """

    operation: str
    dtype: str
    varies: Varies
    operands: tuple["Node", ...] = ()
    source: Any = None


class Loop(NamedTuple):
    """A loop that each row runs by itself.

    Attributes:
        carried: The values that go from one turn to the next.
        first: What they start as.
        goes_on: Whether there is another turn, as a function of them.
        following: What a turn makes of them.
    """

    carried: tuple[Node, ...]
    first: tuple[Node, ...]
    goes_on: Node
    following: tuple[Node, ...]


def checked_dtype(aval: Any) -> str:
    """The name of an array's type. Raises `Declined` if no node can have it."""
    if (name := str(getattr(aval, "dtype", None))) not in _OPERATIONS:
        raise Declined(f"the rule works in {name}")
    return name


def number(value: float, dtype: str = "int32") -> Node:
    return Node("number", dtype, "never", source=np.array(value, dtype))


def operation(name: str, dtype: str, *operands: Node) -> Node:
    """The node of an elementwise operation, which varies as much as any of its operands."""
    varies = max((x.varies for x in operands), key=get_args(Varies).index)
    return Node(name, dtype, varies, operands)


def elementwise(
    name: str, params: Mapping[str, Any], operands: Sequence[Node], dtype: str
) -> Node | None:
    """The node of a primitive whose result has `dtype`, if the graph can say what it does."""

    def node(own: str, *inputs: Node) -> Node:
        return operation(own, dtype, *inputs)

    first, given = operands[0], operands[0].dtype
    if name == "select_n":
        return node("select", *operands) if given == "bool" and len(operands) == 3 else None
    if name == "convert_element_type":
        is_truncating = dtype == "uint16" or (is_stored(given) and "int" in dtype)
        return None if is_truncating else node("convert", first)
    if name == "bitcast_convert_type":
        return None if {given, dtype} & {*_ONLY_CAST, "bool"} else node("bitcast", first)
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
        return node("div", number(1, given), node("sqrt", first))
    is_known = name == "pow" and operands[1].operation == "number"
    power = float(operands[1].source) if is_known else params["y"] if name == "integer_pow" else 0
    if power in range(1, _MOST_FACTORS + 1):
        return functools.reduce(functools.partial(node, "mul"), [first] * int(power))
    if power == 0.5:  # It differs from the root at -0 and at minus infinity.
        is_lowest = operation("eq", "bool", first, number(-np.inf, given))
        return node("abs", node("select", is_lowest, node("sqrt", first), first))
    if name == "round" and params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return node("round", first)
    if name == "reduce_precision" and (params["exponent_bits"], params["mantissa_bits"]) == (8, 7):
        return node("nearest_bfloat16", first)
    return None
