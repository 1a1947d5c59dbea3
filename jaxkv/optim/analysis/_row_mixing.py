"""Finding, in a traced program, what makes a row's result depend on other rows or on its place.

Rows are followed by their number: any axis whose size is in `row_counts` runs over rows. What is
not known to keep rows apart counts as mixing them, since a refusal is better than a wrong number.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from jaxkv.core import is_float, ordering, rowwise
from jaxkv.core.tracing import Atom, Equation, Program, Var, is_traced, jaxprs

_ID_PLUMBING = ("broadcast_in_dim", "convert_element_type", "reshape", "select_n", "squeeze")

IsTrusted = Callable[[Equation], bool]


def find_row_mixing(
    program: Program, row_counts: Collection[int], is_trusted: IsTrusted = lambda _: False
) -> str | None:
    """Names the first operation that is not known to treat each row alike and by itself."""
    if any(_varies_by_row(constant, row_counts) for constant in _constants(program)):
        return "an array of constants"
    for equation in _equations(program, is_trusted):
        if not _keeps_rows_apart(equation, row_counts):
            return f"`{equation.primitive.name}`"
    return None


def find_use_of_ids(
    program: Program,
    entry_counts: Collection[int],
    row_counts: Collection[int],
    is_trusted: IsTrusted,
) -> str | None:
    """Names the first operation that does more with a gradient's ids than index or spot padding."""
    for equation in _equations(program, is_trusted):
        name = equation.primitive.name
        ids = [x for x in equation.invars if _row_axes(x, entry_counts) and _is_signed(x)]
        if not ids or reads_entries(equation, entry_counts) or jaxprs.inner_programs(equation):
            continue
        numbers = map(jaxprs.literal_value, equation.invars)
        number = next((x for x in numbers if x is not None), None)
        is_harmless = (
            (name in _ID_PLUMBING and _is_signed(equation.outvars[0]))
            or (name in ("lt", "ge") and number == 0)
            or (name in ("lt", "ge", "eq", "ne", "add") and number in row_counts)
        )
        if not is_harmless:
            return f"`{name}`"
    return None


def uses_values(program: Program, entries: int, is_trusted: IsTrusted) -> bool:
    """Whether any operation takes floats for each of a gradient's entries."""
    simple = (e for e in _equations(program, is_trusted) if not jaxprs.inner_programs(e))
    return any(_row_axes(x, [entries]) and is_float(x.aval) for e in simple for x in e.invars)


def reads_entries(equation: Equation, entry_counts: Collection[int]) -> bool:
    """Whether an equation reads or writes one row for each of a gradient's entries."""
    is_indexing = equation.primitive.name.startswith(("gather", "scatter"))
    return is_indexing and bool(_row_axes(equation.invars[1], entry_counts))


def arithmetic_of(program: Program, is_trusted: IsTrusted = lambda _: False) -> list[str]:
    """Lists a program's arithmetic and numbers, to compare its traces for two numbers of rows."""
    found = []
    for equation in _equations(program, is_trusted):
        name = equation.primitive.name
        if any(_is_signed(atom) and jaxprs.shape_of(atom) for atom in equation.invars):
            continue  # Ids are compared with the number of rows.
        found += [name, repr(equation.params.get("y"))] if name in rowwise.ARITHMETIC else []
        found += [repr(x) for x in map(jaxprs.literal_value, equation.invars) if x is not None]
    numbers = (x for x in _constants(program, is_trusted) if _is_concrete_float(x))
    return found + [repr(np.unique(np.asarray(x)).tolist()) for x in numbers]


def axis_sizes(program: Program) -> set[int]:
    """The size of every axis in a program."""
    atoms = (atom for e in _equations(program, lambda _: False) for atom in [*e.invars, *e.outvars])
    inputs = jaxprs.open_program(program)[0].invars
    return {size for atom in (*inputs, *atoms) for size in jaxprs.shape_of(atom)}


def _equations(program: Program, is_trusted: IsTrusted) -> Iterator[Equation]:
    for equation in jaxprs.open_program(program)[0].eqns:
        if not jaxprs.is_in_scope(equation, ordering.KEEPS_ROWS_APART) and not is_trusted(equation):
            yield equation
            for inner in jaxprs.inner_programs(equation):
                yield from _equations(inner, is_trusted)


def _constants(program: Program, is_trusted: IsTrusted = lambda _: False) -> Iterator[Any]:
    yield from jaxprs.open_program(program)[1]
    for equation in _equations(program, is_trusted):
        yield from (a.val for a in equation.invars if not isinstance(a, Var) and jaxprs.shape_of(a))
        for inner in jaxprs.inner_programs(equation):
            yield from jaxprs.open_program(inner)[1]


def _varies_by_row(constant: Any, row_counts: Collection[int]) -> bool:
    axes = [axis for axis, size in enumerate(np.shape(constant)) if size in row_counts]
    return any(is_traced(constant) or np.any(np.diff(np.asarray(constant), axis=a)) for a in axes)


def _keeps_rows_apart(equation: Equation, row_counts: Collection[int]) -> bool:
    name, params = equation.primitive.name, equation.params
    if jaxprs.inner_programs(equation):  # Their own equations are looked at too.
        return not (params.get("length") in row_counts and jaxprs.carried_operands(equation))
    inputs = [_row_axes(atom, row_counts) for atom in equation.invars]
    outputs = [_row_axes(atom, row_counts) for atom in equation.outvars]
    if not any(inputs):  # Row numbers and random draws would become those of other rows.
        return not any(outputs) or name == "broadcast_in_dim"
    sizes = {size for x in equation.invars for size in jaxprs.shape_of(x) if size in row_counts}
    if len(sizes) > 1 or any(len(x) > 1 for x in inputs) or any(len(x) != 1 for x in outputs):
        return False
    return rowwise.operand_axes(equation, outputs[0][0]) == [next(iter(x), None) for x in inputs]


def _row_axes(atom: Atom, row_counts: Collection[int]) -> list[int]:
    return [axis for axis, size in enumerate(jaxprs.shape_of(atom)) if size in row_counts]


def _is_signed(atom: Atom) -> bool:
    return getattr(getattr(atom.aval, "dtype", None), "kind", "") == "i"


def _is_concrete_float(constant: Any) -> bool:
    return not is_traced(constant) and getattr(constant.dtype, "kind", "") == "f"
