"""Turning a traced function of a block of rows into C++ expressions for one row.

What does not depend on the rows, such as a bias correction, is left to XLA and passed in.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.tracing import Equation, Var, jaxprs

from ._switch import Declined

NARROW = ("float16", "bfloat16")  # Held as float32, and only ever cast.
VECTORS = {"float32": "F32", "int32": "I32", "uint32": "U32", "bool": "I32"}
VECTORS |= dict.fromkeys(NARROW, "F32")

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ON_NUMBERS = {name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()} | {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "max": "lax::max({0}, {1})",
    "min": "lax::min({0}, {1})",
    "clamp": "lax::min(lax::max({1}, {0}), {2})",
}
_ON_BITS = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_ON_INTEGERS = _ON_NUMBERS | _ON_BITS
_ON_INTEGERS |= {
    "shift_left": "lax::shift_left(U32({0}), U32({1}))",
    "shift_right_logical": "lax::shift_right(U32({0}), U32({1}))",
    "shift_right_arithmetic": "lax::shift_right(I32({0}), U32({1}))",
}
_ON_FLOATS = _ON_NUMBERS | {
    **{x: f"lax::{x}({{0}})" for x in ["abs", "ceil", "floor", "is_finite", "sign", "sqrt"]},
    "div": "{0} / {1}",
    "rsqrt": "1 / lax::sqrt({0})",
    "nextafter": "lax::nextafter({0}, {1})",
}
_FORMULAS = {"float32": _ON_FLOATS, "int32": _ON_INTEGERS, "uint32": _ON_INTEGERS, "bool": _ON_BITS}
_IDENTITIES = ("copy", "name", "pvary", "stop_gradient")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_MOST_FACTORS = 8

Varies = Literal["never", "by row", "by column"]


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """An array of the traced function, as a vector of some of one row's columns.

    Attributes:
        formula: C++, with `{0}` and so on for the operands. `chunk` says which columns.
        dtype: The name of the array's type.
        varies: `"by column"` if a row holds many numbers, `"by row"` if one, or `"never"`.
        operands: What it is made from.
        source: For a leaf, what the kernel reads: an array, or a number that is known now.
        sums_row: Whether it is the sum of its operand over a row, in place of a formula.
    """

    formula: str
    dtype: str
    varies: Varies
    operands: tuple["Expression", ...] = ()
    source: Any = None
    sums_row: bool = False


@dataclasses.dataclass(frozen=True)
class Translator:
    """For functions whose arrays have `size` rows of `row_shape`, or of one number each."""

    size: int
    row_shape: tuple[int, ...]

    def results(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        """Runs a program on expressions and arrays. What only arrays went into is an array."""
        jaxpr, constants = jaxprs.open_program(program)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

        for equation in jaxpr.eqns:
            results = self._apply(equation, read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def expression(self, value: Any, aval: Any) -> Expression:
        """`value` as it is, or the expression that reads it if it is the same for all rows."""
        if isinstance(value, Expression):
            return value
        dtype = _checked_dtype(aval)
        if math.prod(aval.shape) == 1:
            wide = np.float32 if dtype in NARROW else np.int32 if dtype == "bool" else aval.dtype
            is_known = not isinstance(value, jax.Array)
            number = (np if is_known else jnp).asarray(value).astype(wide).reshape(())
            formula = "splat_bits({source})" + " != 0" * (dtype == "bool")
            return Expression(formula, dtype, "never", source=number)
        if aval.shape != (1, *self.row_shape) or aval.dtype.itemsize != 4:
            raise Declined(f"the rule reads an array of shape {aval.shape} beside its rows")
        formula = "read<U32>({source} + start_of(chunk))"
        return Expression(formula, dtype, "by column", source=jnp.asarray(value))

    def varies(self, shape: tuple[int, ...]) -> Varies:
        """How an array of this shape may vary."""
        width = math.prod(shape[1:])
        if shape[:1] != (self.size,) or width not in (1, math.prod(self.row_shape)):
            raise Declined("the rule works across rows, or on parts of one")
        return "by row" if width == 1 else "by column"

    def _apply(self, equation: Equation, values: list[Any]) -> list[Any]:
        name, types = equation.primitive.name, [atom.aval for atom in equation.invars]
        if name in _CALLS:
            return self.results(jaxprs.called_programs(equation)[0], values)
        if not any(isinstance(x, Expression) for x in values) and not self._fills_rows(equation):
            return jaxprs.bind(equation, values)
        if name in _IDENTITIES and len(values) == 1:
            return values
        operands = tuple(map(self.expression, values, types))
        result: Any = equation.outvars[0].aval
        if name in ("broadcast_in_dim", "reshape", "squeeze"):
            return [self._reshaped(equation, operands[0])]
        if name == "reduce_sum":
            return [self._summed(equation, operands[0])]
        varies = max((operand.varies for operand in operands), key=get_args(Varies).index)
        if varies != "never":
            self.varies(result.shape)
        dtype = _checked_dtype(result)
        return [Expression(_formula(equation, operands, dtype), dtype, varies, operands)]

    def _fills_rows(self, equation: Equation) -> bool:
        """Whether it repeats one number for each row, which XLA would write out."""
        if equation.primitive.name != "broadcast_in_dim":
            return False
        before, after = map(jaxprs.shape_of, [equation.invars[0], equation.outvars[0]])
        return math.prod(before) == 1 and after[:1] == (self.size,)

    def _reshaped(self, equation: Equation, operand: Expression) -> Expression:
        """The same expression, as long as the rows stay first and their numbers stay in order."""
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

    def _summed(self, equation: Equation, operand: Expression) -> Expression:
        before, after = map(jaxprs.shape_of, [equation.invars[0], equation.outvars[0]])
        if 0 in equation.params["axes"] or operand.dtype != "float32":
            raise Declined("the rule works across rows, or sums what is not float32")
        if self.varies(before) == self.varies(after):
            return operand
        return Expression("", "float32", "by row", (operand,), sums_row=True)


def _checked_dtype(aval: Any) -> str:
    if (name := str(getattr(aval, "dtype", None))) not in VECTORS:
        raise Declined(f"the rule works in {name}")
    return name


def _formula(equation: Equation, operands: Sequence[Expression], dtype: str) -> str:
    name, params, given = equation.primitive.name, equation.params, operands[0].dtype
    formula = None
    if name == "select_n" and given == "bool" and len(operands) == 3:
        formula = "{0} ? {2} : {1}"
    elif name == "convert_element_type":
        formula = _cast(given, dtype)
    elif name == "bitcast_convert_type" and not {given, dtype} & {*NARROW, "bool"}:
        formula = "{0}"
    elif name == "round" and given == "float32":
        is_even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        formula = "lax::round({0})" if is_even else None
    elif name == "reduce_precision" and given == "float32":
        is_bfloat16 = (params["exponent_bits"], params["mantissa_bits"]) == (8, 7)
        formula = "nearest_bfloat16({0})" if is_bfloat16 else None
    elif name == "integer_pow" and given == "float32" and 0 < params["y"] <= _MOST_FACTORS:
        formula = " * ".join(["{0}"] * params["y"])
    elif all(operand.dtype == given for operand in operands) and dtype in (given, "bool"):
        formula = _FORMULAS.get(given, {}).get(name)
    if formula is None:
        raise Declined(f"the rule uses `{name}` on {given}")
    return formula


def _cast(old: str, new: str) -> str | None:
    if new == "bool":
        return "{0} != 0"
    number = "({0} & 1)" if old == "bool" else "{0}"
    if VECTORS[new] != "F32":
        return None if VECTORS[old] == "F32" else number
    number = f"__builtin_convertvector({number}, F32)"
    return f"lax::narrowed<{new}>({number})" if new in NARROW else number
