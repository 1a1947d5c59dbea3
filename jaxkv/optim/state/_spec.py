"""The state spec: how an optimizer's state, and its arithmetic, go with the rows of its tables."""

import enum
import functools
from collections.abc import Collection
from typing import Any

import jax
import optax

from jaxkv.core import PyTree, Shape, by_name, holds
from jaxkv.optim.analysis import RowCounts, RowProbe, first_step, resized
from jaxkv.optim.catch_up import CatchUpState
from jaxkv.optim.step import Pending
from jaxkv.sparse import is_row_sparse


class Role(enum.Enum):
    """What one array of an optimizer's state is."""

    SHARED = "the same wherever the rows are, as a step count is"
    ROWS = "one entry for each row of a table"
    IDS = "a list of a table's ids, with a place for each row"
    LENGTH = "how much of the list before it is in use"


class StateSpec:
    """Answers all that splitting a table, or stepping only some of its rows, needs to know.

    Each answer comes from tracing the optimizer, and only when it is first asked for.

    Args:
        optimizer: Any optax transformation.
        types: The shapes and dtypes of the parameters.
        tables: The names of the leaves in question. The state of any other counts as shared.
        are_aligned: As for `RowProbe`.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        types: PyTree,
        tables: Collection[str],
        are_aligned: bool = True,
    ) -> None:
        self.optimizer, self.types, self._are_aligned = optimizer, types, are_aligned
        self._rows = {name: x.shape[0] for name, x in by_name(types).items() if name in tables}
        self._growth = dict(enumerate(self._rows, start=1))
        self._grown = {name: self._rows[name] + more for more, name in self._growth.items()}

    @functools.cached_property
    def state_types(self) -> PyTree:
        """The shapes and dtypes of the state."""
        return jax.eval_shape(self.optimizer.init, self.types)

    @functools.cached_property
    def owners(self) -> list[Any]:
        """For each array of the state, the name of the table that it grows with, or None."""
        before, after = self._shapes({}), self._shapes(self._grown)
        if len(before) != len(after):  # `goes_by_row` then refuses it.
            return [None] * len(before)
        pairs = zip(before, after, strict=True)
        return [self._growth.get(new[0] - old[0]) if old and new else None for old, new in pairs]

    @functools.cached_property
    def roles(self) -> list[Role]:
        """The role of each array of the state."""
        roles = [Role.SHARED if owner is None else Role.ROWS for owner in self.owners]
        numbered = jax.tree.unflatten(jax.tree.structure(self.state_types), range(len(roles)))
        for node in jax.tree.leaves(numbered, lambda node: isinstance(node, Pending)):
            if isinstance(node, Pending) and roles[node.touched] is Role.ROWS:
                roles[node.touched], roles[node.num_touched] = Role.IDS, Role.LENGTH
        return roles

    def goes_by_row(self, sizes: RowCounts | None = None) -> bool:
        """Whether the state for other numbers of rows differs only in having as many."""
        sizes = self._grown if sizes is None else sizes
        pairs = list(zip(self.owners, self._shapes({}), strict=True))
        expected = [(sizes[name], *shape[1:]) if name in sizes else shape for name, shape in pairs]
        is_whole = all(owner is None or shape[0] == self._rows[owner] for owner, shape in pairs)
        return is_whole and self._shapes(sizes) == expected

    @functools.cached_property
    def probe(self) -> RowProbe:
        """Tells whether the optimizer mixes the tables' rows, given dense gradients."""
        return RowProbe(self.optimizer, self.types, self._rows, are_aligned=self._are_aligned)

    def sparse_mixing(self, sparse: Collection[str], may_mix_entries: bool) -> str | None:
        """Says how the optimizer mixes rows when the leaves in `sparse` have sparse gradients."""
        if not (tables := self._rows.keys() & sparse):
            return None
        try:
            probe = RowProbe(self.optimizer, self.types, tables, sparse)
        except (TypeError, ValueError):  # It cannot take rows, which the step itself will say.
            return None
        return probe.sparse_dependence(may_mix_entries)

    def suits_owners(self, sparse: Collection[str], sizes: RowCounts, is_padded: bool) -> bool:
        """Whether devices that each step `sizes` rows of the tables give the result of one.

        `is_padded` tells if a table that is not among the `sparse` has rows of padding.
        """
        try:
            tables = self._rows.keys() & sparse
            return not (
                RowProbe(self.optimizer, self.types, tables, sparse).needs_all_entries()
                or self.probe.dense_dependence([sizes], shares_totals=not is_padded)
                or not self.goes_by_row(sizes)
            )
        except (TypeError, ValueError):  # The step itself will say so, if that matters.
            return False

    def is_lazy(self, sparse: Collection[str]) -> bool:
        """Whether a step changes only the listed rows, when these leaves have sparse gradients."""
        if holds(self.state_types, (CatchUpState, Pending)):
            return False
        try:
            updates, _ = jax.eval_shape(lambda x: first_step(self.optimizer, x, sparse), self.types)
        except (TypeError, ValueError):
            return False
        named = by_name(updates, is_row_sparse)
        return all(is_row_sparse(named.get(name)) for name in sparse)

    def _shapes(self, sizes: RowCounts) -> list[Shape]:
        state = self.state_types
        if sizes:
            state = jax.eval_shape(self.optimizer.init, resized(self.types, sizes))
        return [like.shape for like in jax.tree.leaves(state)]
