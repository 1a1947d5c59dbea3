"""Elementwise work, for each combination of the operands' cases."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkv.core.tracing import CHECK, IDENTITIES, Atom, EquationPath, jaxprs

from ._facts import (
    CAST_NAN,
    COLUMN,
    CONSTANT,
    DRAWN,
    NAN,
    PADDING,
    ROUNDED,
    SHRUNK,
    Case,
    Changed,
    Facts,
    IndexUse,
    Link,
    Number,
    Other,
    Row,
    Singled,
    Value,
    ValueOrigin,
    doubt,
    is_mapped,
    sources_of,
    unified,
)
from ._reads import read

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_FUNCTIONS: dict[str, Any] = _COMPARISONS | {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "is_finite": np.isfinite,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "sub": np.subtract,
}
SAME = IDENTITIES | {CHECK}
_KEEP_DIGITS = {"abs", "add", "ceil", "convert_element_type", "floor", "mul", "neg", "round", "sub"}
_BOUNDING = {"clamp", "max", "min", "sign"}
_MOST_COMBINATIONS = 256


def elementwise(facts: Facts, where: EquationPath, operands: Sequence[Value]) -> Value:
    equation = where[-1]
    if equation.primitive.name in SAME:
        return operands[0]
    shape = jaxprs.shape_of(equation.outvars[0])
    pairs = [(x, jaxprs.shape_of(atom)) for x, atom in zip(operands, equation.invars, strict=True)]
    axes = tuple(
        unified(*(x.axes[axis] for x, own in pairs if own[axis:][:1] == (size,)))
        for axis, size in enumerate(shape)
    )
    groups = list({id(x.masks): x.masks for x in operands if len(x.cases) > 1}.values())
    if math.prod(map(len, groups)) > _MOST_COMBINATIONS:
        return Value.of(axes, ((x, None) for x in mixed(operands, where)))
    results = []
    for choice in itertools.product(*map(enumerate, groups)):
        masks = [mask for _, mask in choice if mask is not None]
        mask = functools.reduce(operator.and_, masks) if masks else None
        if mask is None or mask.any():
            chosen = {id(group): index for group, (index, _) in zip(groups, choice, strict=True)}
            cases = [x.cases[chosen.get(id(x.masks), 0)] for x in operands]
            results.append((_results(facts, where, cases), mask))
    if len(groups) == 1 and [len(cases) for cases, _ in results] == [1] * len(groups[0]):
        return Value(axes, [cases[0] for cases, _ in results], groups[0])
    return Value.of(axes, ((case, mask) for cases, mask in results for case in cases))


def mixed(operands: Sequence[Value], where: EquationPath, result: int = 0) -> list[Case]:
    """The cases of a result that may depend on any of the operands' elements in any way."""
    cases = [case for operand in operands for case in operand.cases]
    doubt(cases, where)
    dtype = _dtype(where[-1].outvars[result])
    if any(map(is_mapped, cases)):  # They are in doubt already, and the rest may only select.
        return [Other(frozenset([DRAWN]))]
    nans = sources_of(cases, NAN)
    other = _other(cases, dtype, where[-1].primitive.name)
    return [other, Number(None, nans)] if nans and jnp.issubdtype(dtype, jnp.inexact) else [other]


def _results(facts: Facts, where: EquationPath, cases: Sequence[Case]) -> list[Case]:
    name, dtype = where[-1].primitive.name, _dtype(where[-1].outvars[0])
    if name == "select_n":
        return _selected(where, cases[0], cases[1:])
    numbers = [case for case in cases if isinstance(case, Number)]
    if dtype == np.bool_ and name in ("and", "or"):
        deciding = [case for case in numbers if case.value == (name == "or")]
        if deciding:
            return [deciding[0]]
    if any(x.value is None for x in numbers):
        return [_of_nan(name, dtype, sources_of(numbers, NAN))]
    if len(numbers) == len(cases) and (known := _computed(where, numbers)):
        return [known]
    is_rows = any(isinstance(x, Row) for x in cases) and not any(type(x) is Changed for x in cases)
    if is_rows and (kept := _of_rows(facts, where, cases)):
        return [kept]
    changed: list[Case] = [_changed(x, where) for x in cases if isinstance(x, Row | Changed)]
    if any(map(is_mapped, changed)):
        return changed
    # A divisor is only a bound, as for a draw among the first so many rows.
    return [*changed, _other(cases[:1] if name == "rem" else cases, dtype, name)]


def _selected(where: EquationPath, choice: Case, options: Sequence[Case]) -> list[Case]:
    if not isinstance(choice, Number):
        return [*options, *([_changed(choice, where)] if isinstance(choice, Row | Changed) else [])]
    chosen = options[min(max(int(choice.value), 0), len(options) - 1)]
    if isinstance(chosen, Number) and PADDING in choice.sources:
        return [Number(chosen.value, chosen.sources | {PADDING})]
    return [chosen]


def _of_nan(name: str, dtype: np.dtype, sources: frozenset[ValueOrigin]) -> Case:
    if dtype == np.bool_:
        return Number(name in ("ne", "convert_element_type"))
    if jnp.issubdtype(dtype, jnp.inexact):
        return Number(None, sources)
    return Other(frozenset(source._replace(kind=CAST_NAN) for source in sources))


def _computed(where: EquationPath, numbers: Sequence[Number]) -> Number | None:
    equation = where[-1]
    name = equation.primitive.name
    if name not in _FUNCTIONS and name != "convert_element_type":
        return None
    with np.errstate(all="ignore"):
        pairs = zip(numbers, equation.invars, strict=True)
        given = [np.asarray(x.value).astype(_dtype(atom)) for x, atom in pairs]
        if any(x.dtype.kind == "c" for x in given):
            return None
        result = _FUNCTIONS.get(name, np.asarray)(*given)
        value = np.asarray(result).astype(_dtype(equation.outvars[0])).item()
    return Number(value if value == value else None, sources_of(numbers))


def _of_rows(facts: Facts, where: EquationPath, cases: Sequence[Case]) -> Case | None:
    """The case of an operation's result on a row's number.

    It is None unless the result is that number again, perhaps shifted, or is the same for all rows.
    """
    name, row = where[-1].primitive.name, next(x for x in cases if isinstance(x, Row))
    first, last = row.shift, row.shift + row.count - 1
    if name == "convert_element_type":
        least, most = _exact_range(_dtype(where[-1].outvars[0]))
        return row if least <= first and last <= most else None
    if name in _COMPARISONS:
        is_first = cases[0] is row
        return _compared(facts, where, name if is_first else _MIRRORED.get(name, name), row, cases)
    values = [case.value for case in cases if isinstance(case, Number)]
    if len(values) != len(cases) - 1:
        return None
    if name in ("add", "sub") and (name == "add" or cases[0] is row):
        is_whole = isinstance(values[0], int)
        shift = row.shift + (values[0] if name == "add" else -values[0])
        return dataclasses.replace(row, shift=shift) if is_whole else None
    is_same = {
        "abs": lambda: first >= 0,
        "clamp": lambda: cases[1] is row and values[0] <= first and last <= values[1],
        "max": lambda: values[0] <= first,
        "min": lambda: last <= values[0],
        "mul": lambda: values[0] == 1,
        "rem": lambda: cases[0] is row and first >= 0 and last < values[0],
    }
    return row if name in is_same and is_same[name]() else None


def _compared(
    facts: Facts, where: EquationPath, name: str, row: Row, cases: Sequence[Case]
) -> Case | None:
    other, is_equality = cases[1] if cases[0] is row else cases[0], name in ("eq", "ne")
    if isinstance(other, Number):
        ends = row.shift, row.shift + row.count - 1
        outcomes = {_COMPARISONS[name](end, other.value) for end in ends}
        is_inside = is_equality and ends[0] <= other.value <= ends[1]
        if len(outcomes) == 1 and not is_inside:
            return Number(outcomes.pop())
        if row.origin != "iota":
            return None
        place = other.value - row.shift
        first, stop = (place, place + 1) if is_equality else (0, place + (name in ("le", "gt")))
        row.axis.notes.append(Singled(where, first, stop, not is_equality))
        return Other()
    if isinstance(other, Row):
        if row.axis.root is other.axis.root and row.shift == other.shift:
            return Other()
        row, other = sorted([row, other], key=is_mapped)
        if is_mapped(row) or (is_mapped(other) and not is_equality):
            return None
        if is_equality and is_mapped(other):  # As in `one_hot`.
            shifted = dataclasses.replace(other, shift=other.shift - row.shift)
            read(facts, where, row.axis, row.count, [shifted], "drop")
        elif is_equality:
            kept = min(row.count, other.count) * (row.shift == other.shift)
            facts.links.append(Link([row.axis], [other.axis], where, kept))
        return Other()
    if is_equality and not is_mapped(row):
        read(facts, where, row.axis, row.count, [other], "drop")
        return Other()
    columns = sources_of([other], COLUMN)
    if is_equality:
        row.axis.notes.extend(
            IndexUse(where, row.count, "unmapped", x.leaf) for x in sorted(columns)
        )
    is_by_id = columns or CONSTANT in sources_of([other])
    return None if is_by_id and row.origin != "iota" else Other()


def _changed(case: Row | Changed, where: EquationPath) -> Changed:
    return case if isinstance(case, Changed) else Changed(case.axis, is_mapped(case), where)


def _other(cases: Sequence[Case], dtype: np.dtype, name: str) -> Other:
    """A result that depends on no row. A boolean one has no sources, since it only selects."""
    sources = sources_of(x for x in cases if isinstance(x, Other) and dtype != np.bool_)
    large = {x for x in sources if x.kind in (ROUNDED, SHRUNK)}
    return Other(sources - large | _after(name, cases, dtype, large) if large else sources)


def _after(
    name: str, cases: Sequence[Case], dtype: np.dtype, large: set[ValueOrigin]
) -> set[ValueOrigin]:
    """Which of the `large` origins, floats that may have been rounded, still affect the result."""
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    has_fraction = any(isinstance(x, Number) and abs(x.value or 0) < 1 for x in cases)
    if name == "rem":
        return {x._replace(kind=ROUNDED) for x in large}
    if name == "div" or (name == "mul" and has_fraction):
        return {x._replace(kind=SHRUNK) for x in large}
    return large if name in _KEEP_DIGITS or (is_integer and name not in _BOUNDING) else set()


def _exact_range(dtype: np.dtype) -> tuple[int, int]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    most = 2 ** (jnp.finfo(dtype).nmant + 1) if jnp.issubdtype(dtype, jnp.floating) else -1
    return -most, most


def _dtype(atom: Atom) -> Any:
    return getattr(atom.aval, "dtype", np.dtype(np.bool_))
