"""Telling a stack of tables from a table of rows with parts, by what picks each of their axes."""

import collections
from collections.abc import Callable, Iterable, Iterator

from ._graph import ArrayNode
from ._windows import Windows

Behind = Callable[[ArrayNode, int], Iterable[tuple[ArrayNode, int, bool]]]
"""Gives the inputs that an array's axis comes from, each with its own axis."""


def proven_row_axes(nodes: Iterable[ArrayNode], behind: Behind) -> dict[ArrayNode, int]:
    """The axis of the rows of each input for which the program shows it: 1 for a stack, or else 0.

    Data picks a row, and constants pick a field or a part of a row. An input is left out if both
    of its first axes are picked alike. So is a matrix whose first axis is taken whole, since that
    is also how a dense layer's columns are picked.
    """
    by_data: dict[ArrayNode, set[int]] = collections.defaultdict(set)
    by_constants: dict[ArrayNode, set[int]] = collections.defaultdict(set)
    looked_up_within = set()
    for node in nodes:
        for axis, is_by_data in _picked_axes(node):
            for found, own, _ in behind(node.operands[0], axis):
                (by_data if is_by_data else by_constants)[found].add(own)
                if is_by_data and own == 1 and _looks_up_rows_of_fields(node, axis, found):
                    looked_up_within.add(found)
    tables = (x for x, axes in by_data.items() if len(x.shape) > 2 and axes & {0, 1} == {0})
    stacks = (x for x in looked_up_within if len(x.shape) > 2 or 0 in by_constants[x])
    return dict.fromkeys(tables, 0) | {x: 1 for x in stacks if 0 not in by_data[x]}


def _picked_axes(node: ArrayNode) -> Iterator[tuple[int, bool]]:
    """The axes along which a node picks from its first operand, each with whether data does so."""
    if node.operation == "unstack" and node.index == 0:
        yield node.equation.params["axis"], False
    if (windows := Windows.of(node)) is None:
        return
    if node.operation == "gather":
        numbers = node.equation.params["dimension_numbers"]
        yield from ((int(axis), False) for axis in numbers.operand_batching_dims)
        starts = dict(zip(windows.indexed, _columns(node.operands[1]), strict=True))
    else:
        starts = dict(enumerate(node.operands[1:]))  # A `slice` has none.
    for axis in windows.indexed:
        is_by_data = axis in starts and not starts[axis].is_constant
        if windows.sizes[axis] < windows.shape[axis] if is_by_data else windows.sizes[axis] == 1:
            yield axis, is_by_data


def _columns(indices: ArrayNode) -> list[ArrayNode]:
    """For each column of a gather's indices, the array that it is a part of."""
    if indices.operation == "convert_element_type":
        return _columns(indices.operands[0])
    last = len(indices.shape) - 1
    if indices.operation == "concatenate" and indices.equation.params["dimension"] == last:
        return [column for part in indices.operands for column in _columns(part)]
    return [indices] * indices.shape[last]


def _looks_up_rows_of_fields(node: ArrayNode, axis: int, stack: ArrayNode) -> bool:
    """Whether a node reads one field or all fields, unlike logits that a bias was added to."""
    before = node.operands[0].shape[:axis]
    return not before or (node.operation == "gather" and before == stack.shape[:1])
