"""Following the rows that a vocabulary gave through a traced loss."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxkv import rowwise
from jaxkv.tracing import Equation, Tags, Var, jaxprs

_ARITHMETIC = rowwise.ARITHMETIC - {"clamp", "max", "min", "select_n", "stop_gradient"}
_ARITHMETIC |= {"cumsum", "dot_general", "reduce_sum"}
_PICKS = "dynamic_slice", "gather", "slice", "split", "unstack"
_MARKS = "negative", "one-hot"


class Ids(NamedTuple):
    """Tags what comes from a column of the batch.

    Attributes:
        vocabulary: Its number, or None for a column that has none.
        form: `"plain"` for rows as they are, `"changed"` if they may be other numbers by now,
            `"negative"` for the test of that, or `"one-hot"`.
        span: If it was joined with other columns, the axis of that, from the end, and its range
            there. It is empty once that place is lost.
    """

    vocabulary: int | None
    form: str = "plain"
    span: tuple[int, ...] | None = None


def rows_in(tags: Tags) -> list[Ids]:
    """The tags of a vocabulary's rows."""
    return [x for x in _ids(tags) if x.vocabulary is not None and x.form not in _MARKS]


def one_hot_in(tags: Tags) -> list[Ids]:
    """Those of rows that are one-hot along the last axis, as if they were plain."""
    return [Ids(x.vocabulary) for x in _ids(tags) if x.form == "one-hot"]


def ids_after(equation: Equation, operands: list[Tags]) -> Iterator[Ids]:
    """The tags of an equation's results."""
    name, result = equation.primitive.name, equation.outvars[0]
    if name in ("argmax", "argmin") or not jaxprs.is_plain_array(result):
        return
    is_flag = result.aval.dtype == jnp.bool_  # type: ignore[attr-defined]
    for position in _sources(equation):
        for tag in _ids(operands[position]):
            if tag.form == "one-hot":
                if name != "dot_general" and not name.startswith("reduce_"):
                    yield tag
            elif is_flag:
                yield from _compared(equation, operands, tag)
            elif tag.form != "negative" and not _is_wrapped(equation, operands, position, tag):
                is_changed = name in _ARITHMETIC or (name == "sort" and len(operands) > 1)
                tag = tag._replace(form="changed") if is_changed else tag
                yield from _placed(equation, operands, position, tag)


def _ids(tags: Tags) -> list[Ids]:
    return [tag for tag in tags if isinstance(tag, Ids)]


def _sources(equation: Equation) -> list[int]:
    """The operands whose values reach the result, as indices do not."""
    name = equation.primitive.name
    if name.startswith("scatter"):
        return [0, 2]
    count = 1 if name in _PICKS else 2 if name == "dynamic_update_slice" else len(equation.invars)
    return list(range(count))


def _compared(equation: Equation, operands: list[Tags], tag: Ids) -> Iterator[Ids]:
    name, last = equation.primitive.name, equation.invars[-1]
    *sizes, size = (getattr(x.aval, "size", 1) for x in (*equation.invars, equation.outvars[0]))
    is_row = tag.vocabulary is not None and tag.form == "plain"
    if tag.form == "negative" or (name == "lt" and not isinstance(last, Var) and last.val == 0):
        yield Ids(tag.vocabulary, "negative")
    elif name == "eq" and is_row and size > max(sizes) and not all(operands):
        yield Ids(tag.vocabulary, "one-hot")


def _is_wrapped(equation: Equation, operands: list[Tags], position: int, tag: Ids) -> bool:
    """Indexing adds the number of rows to those that are negative, which changes no key's row."""
    is_chosen = equation.primitive.name == "select_n" and position == 2
    return is_chosen and tag.form == "changed" and Ids(tag.vocabulary, "negative") in operands[0]


def _placed(equation: Equation, operands: list[Tags], position: int, tag: Ids) -> Iterator[Ids]:
    """Keeps track of which part of an array is which column."""
    name, result = equation.primitive.name, jaxprs.shape_of(equation.outvars[0])
    if tag.span is None:
        is_joined = name in ("concatenate", "stack")
        yield tag._replace(span=_span(equation, operands, position)) if is_joined else tag
        return
    (axis, start, stop), ndim = (
        tag.span or (0, 0, 0),
        len(jaxprs.shape_of(equation.invars[position])),
    )
    if -axis > ndim:  # A scan hands its body one part.
        yield Ids(tag.vocabulary, "changed")
    elif axis and (own := rowwise.result_axis(equation, position, axis + ndim)) is not None:
        yield tag._replace(span=(own - len(result), start, stop))
    elif axis and (first := _start(equation, axis)) is not None:
        start, stop = max(start - first, 0), min(stop - first, result[axis])
        if start < stop:
            yield tag._replace(span=None if stop - start == result[axis] else (axis, start, stop))
    else:
        yield Ids(tag.vocabulary, "changed") if name in _PICKS else tag._replace(span=())


def _span(equation: Equation, operands: list[Tags], position: int) -> tuple[int, ...] | None:
    """An operand's place among other columns, or among the coordinates of `table[rows, 0]`."""
    is_stack, ndim = equation.primitive.name == "stack", len(jaxprs.shape_of(equation.outvars[0]))
    axis = equation.params["axis" if is_stack else "dimension"]
    sizes = [1 if is_stack else jaxprs.shape_of(atom)[axis] for atom in equation.invars]
    columns = {frozenset(x.vocabulary for x in _ids(tags)) for tags in operands}
    if axis < ndim - 1 or max(sizes) > 1:
        columns.discard(frozenset())
    start = sum(sizes[:position])
    return (axis - ndim, start, start + sizes[position]) if len(columns) > 1 else None


def _start(equation: Equation, axis: int) -> int | None:
    """Where a slice starts along an axis, if that is written into the program."""
    name, params = equation.primitive.name, equation.params
    if name == "slice" and (not params["strides"] or params["strides"][axis] == 1):
        return int(params["start_indices"][axis])
    if name == "dynamic_slice" and not isinstance(index := equation.invars[axis], Var):
        return int(index.val)
    return None
