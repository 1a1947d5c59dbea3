"""What a trainer checks of a function and a batch before it runs them, and what that starts."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from jaxkv import keys
from jaxkv.core import flatten, is_float, labels_of, types_of
from jaxkv.core.tracing import ProgramCache
from jaxkv.distributed import constrained, replicated
from jaxkv.keys import Checked, Rows, Vocabularies
from jaxkv.tables.mesh import MeshTable
from jaxkv.tables.offload import OffloadedTable

from ._objective import Objective
from ._planner import Planner
from ._program import Program
from ._state import TrainState
from ._workers import Workers
from .vocabularies import (
    Start,
    blanked,
    found_on_host,
    left_alone,
    measured,
    unfrozen,
    with_found_rows,
    with_kinds,
    with_tables,
)


class Inspector:
    """Each function is traced once for each kind of batch. A state may be changed in place."""

    def __init__(self, objective: Objective, planner: Planner, in_parts: bool) -> None:
        self._objective, self._planner, self._in_parts = objective, planner, in_parts
        self._workers: Workers = planner.workers
        self._known, self._programs = ProgramCache(), ProgramCache()

    def before_step(self, state: TrainState, given: Any, batch: Any) -> None:
        """`given` is a batch as it was read, and `batch` the same on the devices."""
        checked = self._checked(None, state, batch)
        if checked and state.vocabularies:
            keyed = state.keyed
            vocabularies = with_kinds(state.vocabularies, given, self._workers.lockstep)
            if not checked.is_recorded:
                vocabularies, keyed = self._with_tables(state, vocabularies, checked)
            if vocabularies is not state.vocabularies:
                state.become(state.replace(vocabularies=vocabularies, keyed=keyed))
                self._checked(None, state, batch, checked._replace(is_recorded=True))
        self._check_values(checked, state, given, batch)

    def before_call(self, fn: Any, state: TrainState, given: Any, batch: Any) -> None:
        checked = self._checked(jax.tree_util.Partial(fn), state, batch)
        self._check_values(checked, state, given, batch)

    def as_after_start(self, state: TrainState, batch: Any) -> TrainState:
        """An abstract state in the form that `before_step` would give it."""
        checked = self._checked(None, state, batch) if state.vocabularies else None
        if checked is None or checked.is_recorded:
            return state
        vocabularies, keyed = self._with_tables(state, state.vocabularies, checked)
        return state.replace(vocabularies=vocabularies, keyed=keyed)

    def after_growth(self, state: TrainState) -> None:
        """A restored table's new rows are copies of its unknown row, until they are made blank."""
        own = state.vocabularies
        grown = [keys.record_of(x).cleared_rows not in (None, x.num_rows) for x in own.members]
        if any(grown) and state.keyed:
            fresh = [unfrozen(x) * flag for x, flag in zip(own.records, grown, strict=True)]
            members = self._start(state).with_tables_measured(list(own.members), fresh)
            state.become(state.replace(vocabularies=own.holding(members)))

    def _checked(self, fn: Any, state: TrainState, batch: Any, known: Any = None) -> Checked | None:
        """With no `fn`, that of the loss. None if there is nothing to check."""
        leaves, structure = flatten(batch)
        if not state.vocabularies and not any(map(is_float, leaves)):
            return None
        kind: Any = structure, state.skeleton, jax.tree.structure(fn), state.keyed
        if own := state.vocabularies:
            kind += (jax.tree.structure(state.model_state), *own.records)
            kind += tuple([(x.num_rows, x.tables) for x in own.members])
            leaves += jax.tree.leaves(state.opened().stored_params)
        types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
        return self._known.get(kind, types, lambda: known or self._traced(fn, state, batch), None)  # type: ignore[no-any-return]

    def _traced(self, fn: Any, state: TrainState, batch: Any) -> Checked:
        table, progress = self._planner.unpacked(state)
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
        checked = keys.checked_function(function, (table.types, *rest), own, facts, state.keyed)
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

    def _with_tables(
        self, state: TrainState, vocabularies: Vocabularies, checked: Checked
    ) -> tuple[Vocabularies, frozenset[str]]:
        types = self._planner.unpacked(state)[0].types
        own = vocabularies
        started = _started(state, types) - {x for record in own.records for x in record.frozen}
        parts = zip(own.names, own.members, checked.uses.tables, strict=True)
        members = [with_tables(*part, checked.frozen) for part in parts]
        fresh = [[x for x in unfrozen(keys.record_of(y)) if x not in started] for y in members]
        found = {label for tables in checked.uses.tables for label in tables}
        keyed = {name for name, label in labels_of("params", types).items() if label in found}
        members = self._start(state).with_tables_measured(members, fresh)
        return vocabularies.holding(members), state.keyed | keyed

    def _start(self, state: TrainState) -> Start:
        def run(function: Callable[..., Any], spans: Any) -> Any:
            table, progress = self._planner.unpacked(state)
            if isinstance(table, OffloadedTable):
                table.forget_prefetch()
                result = table.changed(function, spans)
            elif function is measured:
                return self._workers.local(self._program(_measure, False)(table, None, spans))
            else:
                table, result = self._program(_blank, True)(table, None, spans), None
            state.become(self._planner.repacked(state, table, progress))
            return result

        types = self._planner.unpacked(state)[0].types
        return Start(types, state.model_state, None if state.is_abstract else run)

    def _program(self, function: Callable[..., Any], consumes: bool) -> Program:
        return Program(self._programs, self._workers.run, function, None, consumes)

    def _check_values(self, checked: Checked | None, state: Any, given: Any, batch: Any) -> None:
        if checked is None:
            return
        if checked.uses.float_ids:  # If one worker has a bad batch, none may start the step.
            check = functools.partial(checked.uses.float_ids.check, given)
            self._workers.lockstep.together("checking a batch", check)
        if any(limit is not None for limit in checked.uses.limits):
            own, columns = state.vocabularies, state.vocabularies.columns_in(batch)
            if state.host:
                rows = found_on_host(own, columns)
            else:
                rows = self._program(self._find, False)(None, own, columns)
            keys.check_limits(own, checked.uses.limits, self._workers.local(rows))

    def _find(self, _: None, vocabularies: Vocabularies, columns: Any) -> Any:
        mesh = self._workers.mesh
        return constrained(with_found_rows(vocabularies, columns, mesh), replicated(mesh))


def _measure(table: MeshTable, _: None, spans: Any) -> Any:
    return constrained(measured(table, spans)[1], replicated(table.mesh))


def _blank(table: MeshTable, _: None, spans: Any) -> Any:
    return blanked(table, spans)[0]


def _started(state: TrainState, types: Any) -> set[str]:
    """The labels of the arrays that this state's steps have treated as tables."""
    records = state.vocabularies.records if state.vocabularies else ()
    recorded = {label for record in records for label in record.tables}
    labels = {label for name, label in labels_of("params", types).items() if name in state.keyed}
    return labels | recorded.intersection(labels_of("model_state", state.model_state).values())


def _known_rows(
    name: Any,
    vocabulary: Any,
    state: TrainState,
    labels: list[str],
    started: set[str],
    is_loss: bool,
) -> Rows:
    """A loss may bring new tables. Any other function must keep to those that have been trained."""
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


def _state_tables(model_state: Any, tables: Collection[str]) -> list[Any]:
    return [x for label, x in keys.labelled(None, model_state).items() if label in tables]
