"""Spotting arrays that are indexed like tables after other work has been done on them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxkv.tracing import NO_TAGS, Equation, Tags, all_tags, jaxprs, propagate

from ._row_reads import match_row_read

_MAKE_ACTIVATIONS = ("dot_general", "conv_general_dilated", "gather")
_PLACE_TABLES = (
    *("concatenate", "dynamic_update_slice", "pad", "scatter", "stack", "tile"),
    *("reshape", "slice", "split", "squeeze", "transpose"),
)
_ACTIVATIONS: Tags = frozenset([-1])  # In place of a leaf's number.


def indexed_inputs(program: Any) -> set[int]:
    """The inputs of which a small part is picked out, perhaps after scaling, reshaping or such.

    This is a heuristic, and decides only whether to warn.
    """
    return _reaching(program, _picks_small_part, _changed_forms)


def looked_up_inputs(program: Any) -> set[int]:
    """The inputs whose rows become those of a table that is looked up, as when two are joined."""
    return _reaching(program, _gathers_rows, _tables_among)


def _reaching(
    program: Any, is_read: Callable[[Equation], bool], transfer: Callable[..., Tags]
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
