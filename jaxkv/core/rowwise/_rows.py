"""Making what is at some places of an array, without the rest of it.

The wish for those places is passed from each equation to its operands, for as long as the equations
work row by row, or go by a row's place in a known way.
"""

import abc
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core.tracing import control_flow

from . import _axes, _by_place
from ._graph import ArrayNode, Places, gathered


class RowMaker(abc.ABC):
    """Makes the rows of a graph's nodes, each once."""

    def __init__(self) -> None:
        self._made: dict[tuple[ArrayNode, Hashable], tuple[Any, Places | None]] = {}

    @abc.abstractmethod
    def whole(self, node: ArrayNode) -> Any:
        """All of an array."""

    def looked_up(self, node: ArrayNode, places: Places) -> jax.Array:
        """Makes an array whole, and gathers some places from it."""
        return gathered(self.of(node, None), places)

    def of(self, node: ArrayNode, places: Places | None) -> Any:
        """What is at the places, or with None the whole of an array that all rows share."""
        key = node, None if places is None else places.key
        if key not in self._made:  # The places are kept, since their key goes by identity.
            self._made[key] = (
                self.whole(node) if places is None else self._rows(node, places),
                places,
            )
        return self._made[key][0]

    def _rows(self, node: ArrayNode, places: Places) -> jax.Array:
        if inner := node.inner():
            if node.operation != "cond":
                return self.of(inner[0], places)
            branches = [functools.partial(self._in_branch, own, places) for own in inner]
            return control_flow.cond(node.equation, self.of(node.operands[0], None), branches)
        if not node.path or _axes.is_explicitly_split(node.equation):
            return self.looked_up(node, places)
        axes = {axis: _axes.operand_axes(node.equation, axis) for axis in places.ids}
        mixed = [axis for axis, own in axes.items() if own is None]
        if (rows := _by_place.rows_of(self.of, node, places, mixed)) is not None:
            return rows
        if not mixed:
            return self._row_by_row(node, places, axes)
        if places.axis in mixed:
            return self.looked_up(node, places)
        fewer = places.moved({axis: None if axis in mixed else axis for axis in axes})
        rows = self.of(node, fewer)
        for axis in mixed:
            shape = _axes.with_size([1] * rows.ndim, places.axis, len(places))
            rows = jnp.take_along_axis(rows, places.ids[axis].reshape(shape), axis, mode="clip")
        return rows

    def _row_by_row(self, node: ArrayNode, places: Places, axes: Any) -> jax.Array:
        wanted = [places.moved({x: axes[x][i] for x in axes}) for i in range(len(node.operands))]
        operands = list(map(self.of, node.operands, wanted))
        if len(axes) == 1:
            return _axes.bind_rows(node.equation, operands, places.sizes)[node.index]

        def at_one_place(*operands: Any) -> Any:
            return _axes.bind_rows(node.equation, operands, dict.fromkeys(axes, 1))[node.index]

        listed = [
            x if own is None else own.listed(x) for x, own in zip(operands, wanted, strict=True)
        ]
        in_axes = [None if own is None else 0 for own in wanted]
        return places.unlisted(jax.vmap(at_one_place, in_axes, axis_size=len(places))(*listed))

    def _in_branch(self, node: ArrayNode, places: Places) -> jax.Array:
        outside, self._made = self._made, dict(self._made)  # No tracer may leave the branch.
        try:
            return self.of(node, places)
        finally:
            self._made = outside
