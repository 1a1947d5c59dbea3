"""Whether an update gives the same result when a table's rows are dealt out to several places.

It is traced with a number of rows that no other axis has, and that is close to the real one, so
that a mask or label chosen by size stays as it is.
"""

import itertools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.optim._row_mixing import (
    arithmetic_of,
    axis_sizes,
    find_row_mixing,
    find_use_of_ids,
    reads_entries,
)
from jaxkv.optim._trees import is_trainable
from jaxkv.sparse import _jaxpr
from jaxkv.sparse._jaxpr import Equation
from jaxkv.sparse._row_sparse import RowSparse

Update = Callable[[Any, Any], Any]
"""A function of the gradients and the parameters."""

BY_SIZE = "goes by the number of an array's rows, as a mask or label chosen by size does"
_PACKAGE = str(Path(__file__).parents[1])
_LEAST_ENTRIES = 37


def first_step(optimizer: optax.GradientTransformation) -> Update:
    """An optimizer's first step, which shows all that it does with rows."""
    return lambda grads, params: optimizer.update(grads, optimizer.init(params), params)


class RowProbe:
    """Traces an update with the rows of some leaves marked.

    Args:
        update: What to trace.
        types: The shapes and dtypes of the parameters.
        dealt: The names of the leaves whose rows are dealt out.
        sparse: The names of the leaves whose gradient is a RowSparse.
    """

    def __init__(
        self, update: Update, types: Any, dealt: Collection[str], sparse: Collection[str] = ()
    ) -> None:
        self._update, self._types, self._dealt, self._sparse = update, types, dealt, sparse
        self._whole = self._traced(lambda rows: rows, _LEAST_ENTRIES)
        taken = axis_sizes(self._whole)

        def unused(least: int) -> int:
            taken.add(size := next(n for n in itertools.count(least) if n not in taken))
            return size

        named = jax.tree.leaves_with_path(types)
        counts = {like.shape[0] for path, like in named if jax.tree_util.keystr(path) in dealt}
        self._markers = {rows: unused(rows + 1) for rows in sorted(counts)}
        self._entries = unused(_LEAST_ENTRIES)

    def dense_dependence(self, other_sizes: Iterable[Callable[[int], int]] = ()) -> str | None:
        """Says how an update of dense gradients depends on other rows, their order or number.

        Args:
            other_sizes: Functions from a leaf's number of rows to one that it will also be given.
        """
        marked = self._traced_if_possible(self._markers.__getitem__)
        if marked is not None and (found := find_row_mixing(marked, set(self._markers.values()))):
            return f"combines an array's rows or goes by their order, in {found}"
        expected = arithmetic_of(self._whole)
        resized = [marked, *map(self._traced_if_possible, other_sizes)]
        return BY_SIZE if any(x is None or arithmetic_of(x) != expected for x in resized) else None

    def sparse_dependence(self, may_mix_entries: bool) -> str | None:
        """The same for what code other than jaxkv's own does with a RowSparse."""
        marked = self._traced_if_possible(self._markers.__getitem__)
        if marked is None:
            return BY_SIZE
        rows = {*self._markers.values()}
        entries = {self._entries, *rows}  # Merging leaves a small table one entry for each row.
        if found := find_use_of_ids(marked, entries, rows, _is_own):
            return f"goes by the ids of a sparse gradient, in {found}"

        def is_trusted(equation: Equation) -> bool:
            is_total = may_mix_entries and equation.primitive.name.startswith("reduce_")
            return is_total or _is_own(equation) or reads_entries(equation, entries)

        if found := find_row_mixing(marked, rows if may_mix_entries else entries, is_trusted):
            return f"combines the rows of a sparse gradient, in {found}"
        # A number that goes by the size differs on both sides. `accumulate` changes its program at
        # one size, and so on one side at most.
        own, more = arithmetic_of(marked, _is_own), 0 if may_mix_entries else 1

        def differs(by: int) -> bool:
            other = self._traced(lambda rows: self._markers[rows] + by, self._entries + by * more)
            return arithmetic_of(other, _is_own) != own

        return BY_SIZE if differs(-1) and differs(1) else None

    def _traced_if_possible(self, resize: Callable[[int], int]) -> Any:
        try:
            return self._traced(resize, self._entries)
        except (TypeError, ValueError, IndexError):  # As from a mask with the real number of rows.
            return None

    def _traced(self, resize: Callable[[int], int], entries: int) -> Any:
        def resized(path: Any, like: Any) -> Any:
            is_dealt = jax.tree_util.keystr(path) in self._dealt
            shape = (resize(like.shape[0]), *like.shape[1:]) if is_dealt else like.shape
            return jax.ShapeDtypeStruct(shape, like.dtype)

        def gradient(path: Any, weight: jax.Array) -> Any:
            if jax.tree_util.keystr(path) not in self._sparse:
                return weight if is_trainable(weight) else None
            rows = jnp.zeros((entries, *weight.shape[1:]), weight.dtype)
            return RowSparse(jnp.zeros(entries, jnp.int32), rows, weight.shape)

        def update(params: Any) -> Any:
            return self._update(jax.tree.map_with_path(gradient, params), params)

        return jax.make_jaxpr(update)(jax.tree.map_with_path(resized, self._types))


def _is_own(equation: Equation) -> bool:
    """Whether jaxkv made an equation, or has checked it as `lazy` does."""
    if _jaxpr.is_in_scope(equation, _jaxpr.CHECKED_ROWS):
        return True
    is_own = _jaxpr.source_line(equation).startswith(_PACKAGE)
    return is_own and not _jaxpr.is_in_scope(equation, _jaxpr.ACROSS_ROWS)
