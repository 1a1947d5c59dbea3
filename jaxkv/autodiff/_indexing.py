"""Spotting arrays that are indexed like tables after other work has been done on them."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxkv.core import LARGE_TABLE, is_table_like
from jaxkv.core.tracing import (
    IDENTITIES,
    NO_TAGS,
    ClosedProgram,
    Equation,
    Tags,
    all_tags,
    jaxprs,
    propagate,
)

from ._row_reads import match_row_read

_MAKE_ACTIVATIONS = ("dot_general", "conv_general_dilated", "gather")
_PLACE_TABLES = (
    *("concatenate", "dynamic_update_slice", "pad", "scatter", "stack", "tile"),
    *("reshape", "slice", "split", "squeeze", "transpose"),
)
_ACTIVATIONS: Tags = frozenset([-1])  # In place of a leaf's number.


def indexed_inputs(program: ClosedProgram) -> set[int]:
    """The inputs of which a small part is picked out, perhaps after scaling, reshaping or such.

    This is a heuristic, and decides only whether to warn.
    """
    return _reaching(program, _picks_small_part, _changed_forms)


def indexed_twice(program: ClosedProgram) -> dict[int, str]:
    """Finds the inputs that are read in two stages, as in `stack[0][ids]`.

    The first stage takes a large part, and the second a small part of that. Returns a description
    of each input's second lookup. This is a heuristic, and decides only whether to warn.
    """
    found: dict[int, str] = {}

    def follow(equation: Equation, operands: list[Tags]) -> Tags:
        if not any(operands) or not all(map(jaxprs.is_plain_array, equation.invars)):
            return NO_TAGS
        parts = [tag for tag in operands[0] if isinstance(tag, _TablePart)]
        if parts and _picks_rows_of(equation, parts):
            found.update({part.leaf: jaxprs.describe([equation]) for part in parts})
        if match_row_read(equation, 0) is None:
            return _changed_forms(equation, operands)
        shape = jaxprs.shape_of(equation.outvars[0])
        leaves = (
            x for x in operands[0] if not isinstance(x, _TablePart) and program.in_avals[x].shape
        )
        rows = (
            _TablePart(leaf, _long_axis(program.in_avals[leaf].shape, shape)) for leaf in leaves
        )
        again = (x for x in parts if x.rows in shape[1:])  # As in `stack[0][1][ids]`.
        return frozenset(part for part in (*rows, *again) if part.rows)

    propagate(program, [frozenset([leaf]) for leaf in range(len(program.in_avals))], follow)
    return found


def looked_up_after_work(program: ClosedProgram, leaves: Collection[int]) -> dict[int, str]:
    """Finds the leaves that are looked up after work that keeps their number of rows.

    A graph convolution is an example of such work. Returns a description of each leaf's lookup.
    This is a heuristic, and decides only whether to warn.
    """
    found: dict[int, str] = {}

    def follow(equation: Equation, operands: list[Tags]) -> Tags:
        if not any(operands) or not equation.outvars or not _floats(equation.outvars[0]):
            return NO_TAGS
        if _picks_small_part(equation) and _gathers_rows(equation):
            rows = jaxprs.shape_of(equation.invars[0])[0]
            read = (x for x in operands[0] if isinstance(x, _TablePart) and 2 * rows > x.rows)
            found.update({part.leaf: jaxprs.describe([equation]) for part in read})
        if (name := equation.primitive.name) in (*IDENTITIES, "convert_element_type"):
            return NO_TAGS if name == "stop_gradient" else operands[0]
        shape, tags = jaxprs.shape_of(equation.outvars[0]), all_tags(equation, operands)
        parts = [x if isinstance(x, _TablePart) else _TablePart(x, tables[x]) for x in tags]
        if name == "dot_general":  # A layer's input is no graph, and has other rows.
            return frozenset(part for part in parts if part.rows in shape)
        if name in ("scatter-add", "slice") and _floats(equation.outvars[0]) >= LARGE_TABLE // 8:
            parts = [part._replace(rows=min(part.rows, max(shape))) for part in parts]
        return frozenset(part for part in parts if 2 * max(shape, default=0) > part.rows)

    shapes = {leaf: program.in_avals[leaf].shape for leaf in leaves}
    tables = {
        x: own[_has_long_fields(own)]
        for x, own in shapes.items()
        if is_table_like(own) or _has_long_fields(own)
    }
    inputs = [frozenset([x] if x in tables else []) for x in range(len(program.in_avals))]
    propagate(program, inputs, follow)
    return found


class _TablePart(NamedTuple):
    """Tags a lookup's result that has so many rows."""

    leaf: int
    rows: int


def _has_long_fields(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and is_table_like(shape, axis=1)


def _long_axis(table: tuple[int, ...], result: Sequence[int]) -> int:
    """The number of rows in a part that is a table: a field of a stack, or a table reordered."""
    if _has_long_fields(table[1:]):
        return table[2]
    if len(table) > 1 and table[1] > table[0] and table[1] > math.prod(table[2:]):
        return table[1] if len(table) > 2 or table[1] > 8 * table[0] else 0
    return max((size for size in result[:1] if 2 * size >= table[0]), default=0)


def _picks_rows_of(equation: Equation, parts: Sequence[_TablePart]) -> bool:
    if equation.primitive.name != "gather" or not _picks_small_part(equation):
        return False
    shape, numbers = jaxprs.shape_of(equation.invars[0]), equation.params["dimension_numbers"]
    return any(shape[axis] == part.rows for axis in numbers.start_index_map for part in parts)


def looked_up_inputs(program: ClosedProgram) -> set[int]:
    """The inputs whose rows become those of a table that is looked up, as when two are joined."""
    return _reaching(program, _gathers_rows, _tables_among)


def _reaching(
    program: ClosedProgram, is_read: Callable[[Equation], bool], transfer: Callable[..., Tags]
) -> set[int]:
    """The inputs that `transfer` carries to the first operand of a read."""
    reached: set[int] = set()

    def follow(equation: Equation, operands: list[Tags]) -> Tags:
        if not any(operands) or not all(map(jaxprs.is_plain_array, equation.invars)):
            return NO_TAGS
        if is_read(equation):
            reached.update(operands[0] - _ACTIVATIONS)
        return transfer(equation, operands)

    propagate(program, [frozenset([leaf]) for leaf in range(len(program.in_avals))], follow)
    return reached


def _picks_small_part(equation: Equation) -> bool:
    if equation.primitive.name not in ("gather", "dynamic_slice"):
        return False
    return 2 * _floats(equation.outvars[0]) < _floats(equation.invars[0])


def _changed_forms(equation: Equation, operands: Sequence[Tags]) -> Tags:
    """Passes tags on to what is still a table, unlike activations that a weight was added to."""
    if equation.primitive.name in ("slice", "split"):
        return all_tags(equation, operands)
    if equation.primitive.name in _MAKE_ACTIVATIONS or len(equation.outvars) != 1:
        return NO_TAGS
    sizes = [_floats(atom) for atom in equation.invars]
    largest = [leaves for leaves, size in zip(operands, sizes, strict=True) if size == max(sizes)]
    is_table = all(largest) and _floats(equation.outvars[0]) >= max(sizes)
    return all_tags(equation, operands) if is_table else NO_TAGS


def _gathers_rows(equation: Equation) -> bool:
    """Whether ids pick rows. With several ids for each, they pick those of stacked tables."""
    if equation.primitive.name == "gather":
        numbers = equation.params["dimension_numbers"]
        return 0 in numbers.start_index_map and not numbers.operand_batching_dims
    is_stack = equation.primitive.name == "slice" and len(jaxprs.shape_of(equation.invars[0])) > 2
    return not is_stack and match_row_read(equation, 0) is not None


def _tables_among(equation: Equation, operands: Sequence[Tags]) -> Tags:
    """Passes on the tags of the operands that give the result its rows."""
    name, shapes = equation.primitive.name, [jaxprs.shape_of(atom) for atom in equation.invars]
    if not equation.outvars or not _floats(result := equation.outvars[0]):
        return NO_TAGS
    shape = jaxprs.shape_of(result)
    if name in _PLACE_TABLES:
        return all_tags(equation, operands)
    if name == "broadcast_in_dim":  # As `jnp.stack` does; a bias that is repeated is no table.
        return operands[0] if _floats(result) == _floats(equation.invars[0]) else NO_TAGS
    if name == "dot_general":
        # A table times a matrix of weights is a table, but a layer times its input is not.
        is_projected = all(tags and not tags & _ACTIVATIONS for tags in operands) and len(shape) > 1
        has_rows = 0 not in equation.params["dimension_numbers"][0][0]
        return operands[0] if is_projected and has_rows else _ACTIVATIONS
    same = [tags for tags, own in zip(operands, shapes, strict=True) if own == shape]
    return _ACTIVATIONS if _ACTIVATIONS in same else all_tags(equation, same)


def _floats(atom: Any) -> int:
    is_float = jaxprs.is_plain_array(atom) and jnp.issubdtype(atom.aval.dtype, jnp.inexact)
    return atom.aval.size if is_float else 0
