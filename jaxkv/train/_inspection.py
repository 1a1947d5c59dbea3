"""What a trainer checks of a function and a batch before it runs them, and what that starts."""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax

from jaxkv import keys
from jaxkv.core import PyTree, flatten, is_float, labels_of, types_of
from jaxkv.core.tracing import ProgramCache
from jaxkv.distributed import constrained, replicated
from jaxkv.keys import Checked, Vocabularies, VocabularyFacts

from ._planner import Planner
from ._workers import Workers
from .state import TrainState
from .step import CachedProgram, Objective
from .vocabularies import (
    Blanks,
    Start,
    found_on_host,
    left_alone,
    unfrozen,
    with_found_rows,
    with_kinds,
    with_tables,
)


class Inspector:
    """Traces each function once for each kind of batch, and remembers what it found."""

    def __init__(self, objective: Objective, planner: Planner, in_parts: bool) -> None:
        self._objective, self._planner, self._in_parts = objective, planner, in_parts
        self._workers: Workers = planner.workers
        self._known: ProgramCache[Checked] = ProgramCache()
        self._finding = CachedProgram(ProgramCache(), self._workers.run, self._find, None)

    def before_step(
        self, state: TrainState, given: PyTree, batch: PyTree
    ) -> tuple[TrainState, Blanks]:
        """Checks the loss and a batch. `given` is the batch as read, and `batch` as placed.

        Returns:
            The state with what its vocabularies have learnt, and the rows to blank before the step.
        """
        if (checked := self._checked(None, state, batch)) is None:
            return state, {}
        own = state.vocabularies and with_kinds(state.vocabularies, given, self._workers.lockstep)
        self._check_values(checked, state, given, batch)
        learnt = state if own is state.vocabularies else state.replace(vocabularies=own)
        blanks: Blanks = {}
        if own and not checked.is_recorded:
            learnt, blanks = self._with_tables(learnt, checked)
        if learnt is not state:  # The next step need not trace the loss again.
            self._known.put(*_signature(None, learnt, batch), checked._replace(is_recorded=True))
        return learnt, blanks

    def before_call(
        self, fn: Callable[..., Any] | None, state: TrainState, given: PyTree, batch: PyTree
    ) -> None:
        """The same checks for a function that `Trainer.apply` runs."""
        if checked := self._checked(jax.tree_util.Partial(fn), state, batch):
            self._check_values(checked, state, given, batch)

    def as_after_start(self, state: TrainState, batch: PyTree) -> TrainState:
        """An abstract state in the form that `before_step` would give it."""
        checked = self._checked(None, state, batch) if state.vocabularies else None
        if checked is None or checked.is_recorded:
            return state
        return self._with_tables(state, checked)[0]

    def _checked(
        self, fn: Callable[..., Any] | None, state: TrainState, batch: PyTree
    ) -> Checked | None:
        """What tracing `fn` shows, or with None the loss. None if there is nothing to check."""
        if not state.vocabularies and not any(map(is_float, jax.tree.leaves(batch))):
            return None
        trace = functools.partial(self._traced, fn, state, batch)
        return self._known.get(*_signature(fn, state, batch), trace, None)

    def _traced(self, fn: Callable[..., Any] | None, state: TrainState, batch: PyTree) -> Checked:
        table, progress = state.table, state.progress
        own, batch = state.vocabularies or Vocabularies([], []), types_of(batch)
        counts, columns = own.count_in(batch) if fn is None else [], own.columns_in(batch)
        rows = {name: jax.ShapeDtypeStruct(x.shape[:-1], "int32") for name, x in columns.items()}
        batch, started = own.with_columns(batch, rows), _started(state, table.types)
        if fn is None:
            function, *rest = self._objective.unbound(progress, batch, self._in_parts)
        else:
            function = lambda params, _, __, batch: (fn(state.skeleton.fill(params), batch), None)  # noqa: E731
            rest = [None, None, batch]
        pairs = zip(own.names, own.members, strict=True)
        labels = list(keys.labelled(table.types, state.model_state))
        facts = [_known_rows(*both, state, labels, started, fn is None) for both in pairs]
        checked = keys.checked_function(function, (state.types, *rest), own, facts, state.keyed)
        if fn is not None or not own:
            return checked
        is_recorded = True
        frozen = {*checked.frozen, *left_alone(self._planner.optimizer, table.types)}
        frozen |= {label for record in own.records for label in record.frozen} & checked.unread
        for known, record, tables, count in zip(
            facts, own.records, checked.uses.tables, counts, strict=True
        ):
            if count and not (tables or known.is_pinned or known.is_complete):
                raise ValueError(
                    f"The loss looks up no parameter with the rows of the column {known.name!r}. "
                    f"Read a table as `table[batch[{known.name!r}]]`, name the tables with "
                    "`tables=`, or drop that vocabulary."
                )
            is_recorded &= {*tables} == {*record.tables} and started.issuperset(tables)
            is_recorded &= frozen.intersection(tables) == {*record.frozen}
        return checked._replace(frozen=frozen, is_recorded=is_recorded)

    def _with_tables(self, state: TrainState, checked: Checked) -> tuple[TrainState, Blanks]:
        """Records and measures the tables that the loss has been found to use."""
        own, types = state.vocabularies, state.table.types
        assert own is not None
        started = _started(state, types) - {x for record in own.records for x in record.frozen}
        parts = zip(own.names, own.members, checked.uses.tables, strict=True)
        members = [with_tables(*part, checked.frozen) for part in parts]
        fresh = [[x for x in unfrozen(keys.record_of(y)) if x not in started] for y in members]
        found = {label for tables in checked.uses.tables for label in tables}
        keyed = {name for name, label in labels_of("params", types).items() if label in found}
        run = None if state.is_abstract else self._workers.run
        members, blanks = Start(state.table, state.model_state, run).with_tables_measured(
            members, fresh
        )
        return state.replace(vocabularies=own.holding(members), keyed=state.keyed | keyed), blanks

    def _check_values(self, checked: Checked, state: Any, given: PyTree, batch: PyTree) -> None:
        if checked.uses.float_ids:  # If one worker has a bad batch, none may start the step.
            check = functools.partial(checked.uses.float_ids.check, given)
            self._workers.lockstep.together("checking a batch", check)
        if any(limit is not None for limit in checked.uses.limits):
            own, columns = state.vocabularies, state.vocabularies.columns_in(batch)
            if state.table.is_offloaded:
                rows = found_on_host(own, columns)
            else:
                rows = self._finding(None, own, columns)
            keys.check_limits(own, checked.uses.limits, self._workers.local(rows))

    def _find(self, _: None, vocabularies: Vocabularies, columns: Any) -> Any:
        mesh = self._workers.mesh
        return constrained(with_found_rows(vocabularies, columns, mesh), replicated(mesh))


def _signature(
    fn: Callable[..., Any] | None, state: TrainState, batch: PyTree
) -> tuple[Hashable, Hashable]:
    """All that a check of `fn` depends on: the structures, and then the arrays' types."""
    leaves, structure = flatten(batch)
    kind: Any = structure, state.skeleton, jax.tree.structure(fn), state.keyed
    if own := state.vocabularies:
        kind += (jax.tree.structure(state.model_state), *own.records)
        kind += tuple([(x.num_rows, x.tables) for x in own.members])
        table = state.table  # Asked for its arrays, an offloaded one would empty its cache.
        leaves += jax.tree.leaves(table.types if table.is_offloaded else table.arrays()[0])
    return kind, tuple([(leaf.shape, leaf.dtype) for leaf in leaves])


def _started(state: TrainState, types: PyTree) -> set[str]:
    """The labels of the arrays that this state's steps have treated as tables."""
    records = state.vocabularies.records if state.vocabularies else ()
    recorded = {label for record in records for label in record.tables}
    labels = {label for name, label in labels_of("params", types).items() if name in state.keyed}
    return labels | recorded.intersection(labels_of("model_state", state.model_state).values())


def _known_rows(
    name: Any,
    vocabulary: keys.Vocabulary,
    state: TrainState,
    labels: list[str],
    started: set[str],
    is_loss: bool,
) -> VocabularyFacts:
    """What the analysis of a function is told about a vocabulary and its tables.

    A loss may use new tables. Any other function must keep to those that have been trained.
    """
    record = keys.record_of(vocabulary)
    keys.check_labels(f"the vocabulary {name!r}", vocabulary.tables or (), labels)
    tables = [label for label in record.tables if label in (started if is_loss else labels)]
    rows = keys.rows_of(name, vocabulary.num_rows, vocabulary.tables, record, tables=tables)
    if is_loss:
        return rows
    return rows._replace(
        is_complete=rows.is_complete or (bool(tables) and started.issuperset(tables)),
        is_used=not tables and keys.is_used(vocabulary),
        allows_ranges=True,
        states=functools.partial(_state_tables, state.model_state, rows.tables),
    )


def _state_tables(model_state: PyTree, tables: Collection[str]) -> list[Any]:
    return [x for label, x in keys.labelled(None, model_state).items() if label in tables]
