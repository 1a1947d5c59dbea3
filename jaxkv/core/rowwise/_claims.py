"""Finding the inputs of a program that a lookup reaches through row-wise work."""

import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxkv.core import LARGE_TABLE
from jaxkv.core.tracing import jaxprs

from . import _axes, _by_place
from ._graph import ArrayNode
from ._stacks import proven_row_axes
from ._windows import Windows, is_stack_by_default

_CHEAP_ROWS = 40 * LARGE_TABLE  # Elements.


class Claim(NamedTuple):
    """Says that a lookup could be moved back to an input of the program.

    Attributes:
        input: The input's number.
        is_stack: Whether its rows are along the second axis, after one that runs over tables.
        is_of_part: Whether the lookup is in a part that was cut from it, as in `stack[0][ids]`.
        is_by_rows: Whether it is in an array like a table, unlike picking from a batch's logits.
    """

    input: int
    is_stack: bool
    is_of_part: bool
    is_by_rows: bool


class Claims:
    """Follows lookups back to `inputs`. A claim may be wrong, so callers check the new program.

    The inputs numbered in `views` are costly to make whole, and get no dense gradient. Any read of
    a few of their rows counts as a lookup, even where that of a weight would not.
    `nodes` are the results of all the program's equations. Each gather is told its `row_axis`.
    """

    def __init__(
        self, inputs: Mapping[ArrayNode, int], views: Container[int], nodes: Sequence[ArrayNode]
    ) -> None:
        self._inputs, self._views = inputs, views
        self._behind = functools.cache(self._find_behind)
        self._row_axes = proven_row_axes(nodes, self._behind)
        for node in nodes:
            if node.operation == "gather":
                node.row_axis = self._proven_row_axis(node)

    def of(self, node: ArrayNode) -> set[Claim]:
        """The claims of a node that is a lookup, unless it already reads whole rows of an input."""
        windows = Windows.of(node)
        if windows is None or (axis := windows.row_axis) is None or not _can_be_moved(windows):
            return set()
        source = node.operands[0]
        if source in self._inputs and axis == 0 and windows.sizes[1:] == windows.shape[1:]:
            return set()
        picks_columns = 0 < axis == len(source.shape) - 1

        def is_by_rows(table: ArrayNode) -> bool:
            return axis == 0 or (not picks_columns and len(source.shape) <= len(table.shape))

        def counts(table: ArrayNode, own: int) -> bool:
            if own == 0 and self._inputs[table] in self._views:
                return True
            is_bias = picks_columns and len(table.shape) == 1  # It was added to logits.
            return _is_lookup(windows) and self._has_rows(table, own) and not is_bias

        return {
            Claim(self._inputs[found], own == 1, is_of_part, is_by_rows(found))
            for found, own, is_of_part in self._behind(source, axis)
            if counts(found, own)
        }

    def _has_rows(self, table: ArrayNode, axis: int) -> bool:
        if axis != 1:
            return axis == 0
        proven = self._row_axes.get(table)
        return is_stack_by_default(table.shape) if proven is None else proven == 1

    def _proven_row_axis(self, gather: ArrayNode) -> int | None:
        windows = Windows.of(gather)
        assert windows is not None
        for axis in windows.narrow_axes:
            behind = self._behind(gather.operands[0], axis)
            if any(self._row_axes.get(found) == own for found, own, _ in behind):
                return axis
        return None

    def _find_behind(self, node: ArrayNode, axis: int) -> frozenset[tuple[ArrayNode, int, bool]]:
        if node in self._inputs:
            return frozenset([(node, axis, False)])
        cuts = node.operation in ("gather", "dynamic_slice", "slice", "unstack")
        return frozenset(
            (found, own, cuts or is_of_part)
            for source in _sources(node, axis)
            for found, own, is_of_part in self._behind(*source)
        )


def _sources(node: ArrayNode, axis: int) -> Iterator[tuple[ArrayNode, int]]:
    """The arrays that a node's rows come from, each with its own axis of rows."""
    if (inner := node.inner()) or not node.path:
        yield from ((own, axis) for own in inner)
        return
    equation, operands = node.equation, node.operands
    if (axes := _axes.operand_axes(equation, axis)) is not None:
        yield from ((x, own) for x, own in zip(operands, axes, strict=True) if own is not None)
    if windows := Windows.of(node):
        yield from ((operands[0], x) for x, own in windows.result_axes.items() if own == axis)
        rows = windows.row_axis
        # A lookup of as many rows as the table has is a table too, unlike a batch's rows.
        if (
            axis in windows.batch_axes
            and rows is not None
            and node.shape[axis] >= windows.shape[rows]
        ):
            yield operands[0], rows
    elif axes is None and node.operation in _by_place.KEEP_THE_AXIS:
        yield from ((x, axis) for x in operands if len(x.shape) == len(node.shape))
    elif node.operation == "reshape" and axis == 1 and _by_place.cuts_into_tables(node):
        yield operands[0], 0
    elif axes is None and node.operation == "reshape":
        before = operands[0].shape
        merged = _by_place.merged_axes(before, node.shape, axis)
        yield from (
            (operands[0], x) for x in merged[-1:] or _axes.aligned_axes(before, node.shape, axis)
        )


def _can_be_moved(windows: Windows) -> bool:
    equation, size = windows.equation, math.prod(windows.shape)
    result = math.prod(jaxprs.shape_of(equation.outvars[0]))
    if not result or not size or _axes.is_explicitly_split(equation):
        return False
    # Picking many single numbers from a matrix costs less than reading a row for each.
    return windows.size_of_rows <= max(size, 4 * result, _CHEAP_ROWS)


def _is_lookup(windows: Windows) -> bool:
    """Models slice arrays for many other reasons, above all small ones and along later axes."""
    name = windows.equation.primitive.name
    if name == "gather":
        return True
    return windows.row_axis == 0 and (name != "slice" or math.prod(windows.shape) >= LARGE_TABLE)
