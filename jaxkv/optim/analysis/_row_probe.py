"""Whether an update gives the same result on some of a table's rows as on the whole.

It is traced with a number of rows that no other axis has, and that is close to the real one, so
that a mask or label chosen by size stays as it is.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.core import PyTree, Shaped, by_name, is_trainable, map_with_name
from jaxkv.core.tracing import ClosedProgram, Equation, Program, is_traced, is_trusted, jaxprs
from jaxkv.kernels import xla_only
from jaxkv.optim.step import RULE
from jaxkv.sparse import TOTALS, Gradient, RowSparse

from ._final import update_as_arrays
from ._row_mixing import (
    arithmetic_of,
    axis_sizes,
    find_row_mixing,
    find_use_of_ids,
    reads_entries,
    uses_values,
)

RowCounts = Mapping[str, int]
"""Other numbers of rows for some leaves, by name."""

_BY_SIZE = "goes by the number of an array's rows, as a mask or label chosen by size does"
_LEAST_ENTRIES = 37


def resized(types: PyTree, sizes: RowCounts) -> PyTree:
    """The shapes and dtypes of parameters with other numbers of rows."""

    def resize(name: str, like: Shaped) -> jax.ShapeDtypeStruct:
        shape = (sizes[name], *like.shape[1:]) if name in sizes else like.shape
        return jax.ShapeDtypeStruct(shape, like.dtype)

    return map_with_name(resize, types)


def first_step(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    sparse: Collection[str] = (),
    entries: int = _LEAST_ENTRIES,
) -> tuple[PyTree, PyTree]:
    """An optimizer's first update, with RowSparse gradients for the leaves named in `sparse`."""

    def gradient(name: str, weight: jax.Array) -> Gradient | None:
        if name not in sparse:
            return weight if is_trainable(weight) else None
        rows = jnp.zeros((entries, *weight.shape[1:]), weight.dtype)
        return RowSparse(jnp.zeros(entries, jnp.int32), rows, weight.shape)

    grads = map_with_name(gradient, params)
    return update_as_arrays(optimizer, grads, optimizer.init(params), params)


class RowProbe:
    """Traces an optimizer with the rows of some leaves marked.

    Args:
        optimizer: What to trace.
        types: The shapes and dtypes of the parameters.
        tables: The names of the leaves whose rows are split, or only some of which are stepped.
        sparse: The names of the leaves whose gradient is a RowSparse.
        are_aligned: Whether tables of one length hold the same ids in each place.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        types: PyTree,
        tables: Collection[str],
        sparse: Collection[str] = (),
        are_aligned: bool = True,
    ) -> None:
        self._optimizer, self._types, self._sparse = optimizer, types, sparse
        self._whole = self._traced({}, _LEAST_ENTRIES)
        taken = axis_sizes(self._whole)

        @functools.cache
        def unused(least: int, purpose: str) -> int:
            taken.add(size := next(n for n in itertools.count(least) if n not in taken))
            return size

        self._markers = {
            name: unused(like.shape[0] + 1, "rows" if are_aligned else name)
            for name, like in by_name(types).items()
            if name in tables
        }
        self._entries = unused(_LEAST_ENTRIES, "entries")

    @property
    def has_traced_settings(self) -> bool:
        """Whether the optimizer closes over tracers, as under `optax.inject_hyperparams`."""
        return is_traced(self._whole.consts)

    def mixing(self, is_exempt: Callable[[Equation], bool]) -> str | None:
        """Names the first operation that is not known to treat each row alike and by itself."""
        if self._marked is None:
            return "an operation on arrays of a fixed number of rows"
        return find_row_mixing(self._marked, {*self._markers.values()}, is_exempt)

    def goes_by_size(self, sizes: RowCounts) -> bool:
        """Whether the arithmetic changes when tables have these numbers of rows."""
        return resized(self._types, sizes) != self._types and self._differs(self._attempt(sizes))

    def dense_dependence(
        self, other_sizes: Iterable[RowCounts] = (), shares_totals: bool = False
    ) -> str | None:
        """Says how an update of dense gradients depends on other rows, their order or number.

        With `shares_totals`, jaxkv's own norms and tests cover all the table's parts.
        """

        def is_exempt(equation: Equation) -> bool:
            return _keeps_lists(equation) or (shares_totals and _is_total(equation))

        if self._marked is not None and (found := self.mixing(is_exempt)):
            return f"combines an array's rows or goes by their order, in {found}"
        by_size = self._differs(self._marked) or any(map(self.goes_by_size, other_sizes))
        return _BY_SIZE if by_size else None

    def sparse_dependence(self, may_mix_entries: bool) -> str | None:
        """Says how a user's code depends on a RowSparse's other rows, their order or number."""
        if (marked := self._marked) is None:
            return _BY_SIZE
        rows = {*self._markers.values()}
        entries = {self._entries, *rows}  # Merging leaves a small table one entry for each row.
        if found := find_use_of_ids(marked, entries, rows, is_trusted):
            return f"goes by the ids of a sparse gradient, in {found}"

        def is_exempt(equation: Equation) -> bool:
            is_total = may_mix_entries and equation.primitive.name.startswith("reduce_")
            return is_total or is_trusted(equation) or reads_entries(equation, entries)

        if found := find_row_mixing(marked, rows if may_mix_entries else entries, is_exempt):
            return f"combines the rows of a sparse gradient, in {found}"
        # A number that goes by the size differs on both sides. `accumulate` changes its program at
        # one size, and so on one side at most.
        own, more = arithmetic_of(marked, is_trusted), 0 if may_mix_entries else 1

        def differs(by: int) -> bool:
            sizes = {name: marker + by for name, marker in self._markers.items()}
            return arithmetic_of(self._traced(sizes, self._entries + by * more), is_trusted) != own

        return _BY_SIZE if differs(-1) and differs(1) else None

    def needs_all_entries(self) -> bool:
        """Whether its result changes if a RowSparse's repeats are summed and its rows split up."""
        if (marked := self._marked) is None:
            return True
        rows = {*self._markers.values()}
        entries = {self._entries, *rows}

        def is_harmless(equation: Equation) -> bool:
            is_scaling = jaxprs.is_in_scope(equation, jaxprs.SCALING)
            return is_scaling or _is_total(equation) or is_trusted(equation)

        def sees_sums(equation: Equation) -> bool:
            return is_harmless(equation) or jaxprs.is_in_scope(equation, RULE)

        return bool(
            uses_values(marked, self._entries, sees_sums)
            or find_use_of_ids(marked, entries, rows, is_harmless)
            or find_row_mixing(marked, entries, is_harmless)
        )

    @functools.cached_property
    def _marked(self) -> ClosedProgram:
        return self._attempt(self._markers)

    def _differs(self, program: Program) -> bool:
        expected = arithmetic_of(self._whole, _keeps_lists)
        return program is None or arithmetic_of(program, _keeps_lists) != expected

    def _attempt(self, sizes: RowCounts) -> Any:
        try:
            return self._traced(sizes, self._entries)
        except (TypeError, ValueError, IndexError):  # As from a mask with the real number of rows.
            return None

    def _traced(self, sizes: RowCounts, entries: int) -> ClosedProgram:
        step = functools.partial(first_step, self._optimizer, sparse=self._sparse, entries=entries)
        with xla_only():
            return jax.make_jaxpr(step)(resized(self._types, sizes))


def _keeps_lists(equation: Equation) -> bool:
    return jaxprs.is_in_scope(equation, jaxprs.ROW_LISTS)


def _is_total(equation: Equation) -> bool:
    return jaxprs.is_in_scope(equation, TOTALS)
