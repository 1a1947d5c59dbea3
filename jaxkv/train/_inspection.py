"""What a trainer checks of a function and a batch before it runs them, and what that starts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxkv import keys
from jaxkv.common import flatten, is_float, labels_of, types_of
from jaxkv.distributed import constrained, replicated
from jaxkv.keys import Checked, Vocabularies
from jaxkv.tables.mesh import MeshTable
from jaxkv.tables.offload import OffloadedTable
from jaxkv.tracing import ProgramCache

from ._objective import Objective
from ._planner import Planner
from ._program import Program
from ._state import TrainState
from ._workers import Workers
from .vocabularies import Start, blanked, found_on_host, left_alone, measured, with_found_rows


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
            vocabularies, keyed = self._with_kinds(state.vocabularies, given), state.keyed
            if checked.is_news:
                vocabularies, keyed = self._with_tables(state, vocabularies, checked, batch)
            if vocabularies is not state.vocabularies:
                state.become(state.replace(vocabularies=vocabularies, keyed=keyed))
                self._checked(None, state, batch, checked._replace(is_news=False))
        self._check_values(checked, state, given, batch)

    def before_call(self, fn: Any, state: TrainState, given: Any, batch: Any) -> None:
        self._check_values(
            self._checked(jax.tree_util.Partial(fn), state, batch), state, given, batch
        )

    def as_after_start(self, state: TrainState, batch: Any) -> TrainState:
        """An abstract state in the form that `before_step` would give it."""
        checked = self._checked(None, state, batch) if state.vocabularies else None
        if not (checked and checked.is_news):
            return state
        vocabularies, keyed = self._with_tables(state, state.vocabularies, checked, batch)
        return state.replace(vocabularies=vocabularies, keyed=keyed)

    def after_growth(self, state: TrainState) -> None:
        """A restored table's new rows are copies of its unknown row, until they are made blank."""
        own, pairs = (
            state.vocabularies,
            zip(state.vocabularies.members, state.vocabularies.records, strict=True),
        )
        grown = [record.cleared_rows not in (None, x.num_rows) for x, record in pairs]
        if any(grown) and state.keyed:
            fresh = [_unfrozen(x) * flag for x, flag in zip(own.records, grown, strict=True)]
            members = self._start(state).begun(list(own.members), fresh)
            state.become(state.replace(vocabularies=own.holding(members)))

    def _checked(self, fn: Any, state: TrainState, batch: Any, known: Any = None) -> Checked | None:
        """With no `fn`, that of the loss. None if there is nothing to check."""
        leaves, structure = flatten(batch)
        if not state.vocabularies and not any(map(is_float, leaves)):
            return None
        kind: Any = structure, state.skeleton, jax.tree.structure(fn), state.keyed
        if state.vocabularies:
            kind += (jax.tree.structure(state.vocabularies),)
            leaves += jax.tree.leaves(state.opened().stored_params)
        types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
        return self._known.get(kind, types, lambda: known or self._traced(fn, state, batch), None)  # type: ignore[no-any-return]

    def _traced(self, fn: Any, state: TrainState, batch: Any) -> Checked:
        table, progress = self._planner.unpacked(state)
        own, batch = state.vocabularies, types_of(batch)
        if own:
            columns = own.columns_in(batch).items()
            rows = {name: jax.ShapeDtypeStruct(x.shape[:-1], "int32") for name, x in columns}
            batch = own.with_columns(batch, rows)
        if fn is None:
            function, *arguments = self._objective.unbound(progress, batch, self._in_parts)
        else:
            function = lambda params, _, __, batch: (fn(state.skeleton.fill(params), batch), None)  # noqa: E731
            arguments = [None, None, batch]
        labels = list(keys.labelled(table.types, state.model_state))
        started = self._started(state, table.types)
        facts = []
        for name, vocabulary in zip(own.names, own.members, strict=True) if own else ():
            record = keys.record_of(vocabulary)
            keys.check_labels(f"the vocabulary {name!r}", vocabulary.tables or (), labels)
            tables = [x for x in record.tables if x in (labels if fn else started)]
            rows = keys.rows_of(name, vocabulary.num_rows, vocabulary.tables, record, tables=tables)
            if fn is not None:
                is_complete = rows.is_complete or (bool(tables) and started >= {*tables})
                states = functools.partial(_state_tables, state.model_state, rows.tables)
                is_used = not tables and keys.is_used(vocabulary)
                rows = rows._replace(is_complete=is_complete, is_used=is_used, states=states)
            facts.append(rows)
        checked = keys.checked_function(
            function, (table.types, *arguments), own, facts, state.keyed
        )
        pairs = zip(checked.uses.tables, own.records if own else (), strict=True)
        is_news = any(not x or {*x} != {*y.tables} or not started >= {*x} for x, y in pairs)
        return checked._replace(is_news=is_news)

    def _started(self, state: TrainState, types: Any) -> set[str]:
        """The labels of the arrays that this state's steps may have treated as tables."""
        labels = {
            label for name, label in labels_of("params", types).items() if name in state.keyed
        }
        tables = (
            (x for record in state.vocabularies.records for x in record.tables)
            if state.vocabularies
            else ()
        )
        return labels | {*tables} & {*labels_of("model_state", state.model_state).values()}

    def _with_kinds(self, vocabularies: Vocabularies, batch: Any) -> Vocabularies:
        if all(record.kind for record in vocabularies.records):
            return vocabularies
        own = [sorted(x.kinds) for x in vocabularies.columns_in(batch).values()]
        everyones = self._workers.lockstep.together("step", lambda: own).values()
        members = list(vocabularies.members)
        for column, *lists in zip(vocabularies.numbers, *everyones, strict=True):
            number, kinds = vocabularies.numbers[column], frozenset().union(*lists)
            vocabulary, subject = members[number], f"The column {column!r}"
            record = keys.record_of(vocabulary)
            record.check_kinds(kinds, subject)
            is_used = functools.partial(keys.is_used, vocabulary)
            if (seen := record.having_seen(kinds, subject, is_used)) is not record:
                members[number] = keys.recorded(vocabulary, seen)
        is_same = all(new is old for new, old in zip(members, vocabularies.members, strict=True))
        return vocabularies if is_same else vocabularies.holding(members)

    def _with_tables(
        self, state: TrainState, vocabularies: Vocabularies, checked: Checked, batch: Any
    ) -> tuple[Vocabularies, frozenset[str]]:
        types = self._planner.unpacked(state)[0].types
        started, members, fresh = self._started(state, types), [], []
        frozen = {*checked.frozen, *left_alone(self._planner.optimizer, types)}
        for name, vocabulary, tables, count in zip(
            vocabularies.names,
            vocabularies.members,
            checked.uses.tables,
            vocabularies.count_in(batch),
            strict=True,
        ):
            record = keys.record_of(vocabulary)
            own = [x for x in tables if x in (record.frozen if x in started else frozen)]
            _check_tables(name, vocabulary, tables, own, count)
            record = dataclasses.replace(record, tables=tuple(tables), frozen=tuple(own))
            members.append(keys.recorded(vocabulary, record))
            fresh.append([label for label in _unfrozen(record) if label not in started])
        found = {label for tables in checked.uses.tables for label in tables}
        keyed = {name for name, label in labels_of("params", types).items() if label in found}
        return vocabularies.holding(self._start(state).begun(members, fresh)), state.keyed | keyed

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


def _unfrozen(record: keys.Record) -> list[str]:
    return [label for label in record.tables if label not in record.frozen]


def _state_tables(model_state: Any, tables: list[str]) -> list[Any]:
    return [x for label, x in keys.labelled(None, model_state).items() if label in tables]


def _check_tables(
    name: Any, vocabulary: Any, tables: list[str], frozen: list[str], count: int
) -> None:
    is_pinned = keys.record_of(vocabulary).is_pinned
    if count and not tables and not is_pinned and vocabulary.tables is None:
        raise ValueError(
            f"The loss looks up no parameter with the rows of the column {name!r}. Read a table as "
            f"`table[batch[{name!r}]]`, name the tables with `tables=`, or leave that vocabulary out."
        )
    if frozen and not is_pinned:
        raise ValueError(
            f"{frozen[0]!r} is read at the rows of the vocabulary {name!r}, but is frozen, and ids get "
            "their rows by chance. Say which id each of its rows is for, with "
            "`Vocabulary.from_keys(ids, evict=None)`."
        )
    if tables:
        keys.check_initializers(f"the vocabulary {name!r}", vocabulary, tables)
