"""Giving a batch's keys their rows before a step, and keeping that only if the step is taken."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxkv import keys
from jaxkv.batches import Keys
from jaxkv.core import PyTree, labels_of
from jaxkv.distributed import constrained, on_each_device, replicated
from jaxkv.keys import Assignment, Backup, NewRows, Vocabularies, Vocabulary
from jaxkv.tables import DeviceTable


class Admission(NamedTuple):
    """For each vocabulary, what the batch changes and what it overwrote. None if it has no keys."""

    assignments: list[Assignment | None]
    backups: list[Backup]


def with_found_rows(vocabularies: Vocabularies, batch: PyTree, mesh: Mesh) -> PyTree:
    """The batch with the rows that its keys have already."""
    pairs = zip(vocabularies.members, map(Keys, _all_keys(vocabularies, batch, mesh)), strict=True)
    return vocabularies.with_rows(batch, [_everywhere(Vocabulary.find, mesh)(*x) for x in pairs])


def with_planned_rows(
    vocabularies: Vocabularies, batch: PyTree, mesh: Mesh
) -> tuple[PyTree, list[Assignment | None]]:
    """The batch with the rows that its keys will have, and each vocabulary's plan for them."""
    given = {i: own for i, own in enumerate(_all_keys(vocabularies, batch, mesh)) if len(own)}
    members = [vocabularies.members[i] for i in given]
    made = iter(_everywhere(keys.planned, mesh)(members, list(given.values())))
    plans = [next(made) if i in given else None for i in range(len(vocabularies.members))]
    rows = [plan.rows.rows if plan else jnp.zeros(0, jnp.int32) for plan in plans]
    return vocabularies.with_rows(batch, rows), plans


def admitted(
    table: DeviceTable,
    vocabularies: Vocabularies,
    plans: list[Assignment | None],
) -> tuple[Any, Admission]:
    """The table in which each vocabulary's new rows have started afresh."""
    makers, new = _starts(vocabularies, plans, "params", table.types)
    table, backup = keys.with_new_rows(table, _joined(makers), _joined(new))
    return table, Admission(plans, [{name: backup[name] for name in own} for own in new])


def with_new_state(
    model_state: PyTree, vocabularies: Vocabularies, plans: list[Assignment | None]
) -> PyTree:
    """The model state in whose tables each vocabulary's new rows have started afresh."""
    makers, new = _starts(vocabularies, plans, "model_state", model_state)
    return keys.with_new_state(model_state, _joined(makers), _joined(new))


def taken_back(table: DeviceTable, admission: Admission, is_taken: Any) -> Any:
    """The table with what its new rows held before, unless the step `is_taken`."""
    pairs = zip(*admission, strict=True)
    new = _joined(dict.fromkeys(backup, _new_rows(plan)) for plan, backup in pairs if plan)
    return keys.with_old_rows(table, _joined(admission.backups), new, is_taken)


def committed(
    vocabularies: Vocabularies, admission: Admission, is_taken: jax.Array, mesh: Mesh
) -> tuple[Vocabularies, dict[str, jax.Array]]:
    """The vocabularies after the step, and their metrics."""
    changed = [
        x for x, plan in zip(vocabularies.members, admission.assignments, strict=True) if plan
    ]
    plans = list(filter(None, admission.assignments))
    made = iter(_everywhere(keys.committed, mesh)(changed, plans, is_taken))
    members, metrics = [], {}
    for name, own, plan in zip(
        vocabularies.names, vocabularies.members, admission.assignments, strict=True
    ):
        tally = jnp.zeros(len(keys.TALLY), jnp.int32)
        if plan:
            own, tally = next(made), jnp.where(is_taken, plan.rows.tally, 0)
        members.append(own)
        metrics[f"{name}/rows_in_use"] = own.size
        metrics |= {f"{name}/{kind}": count for kind, count in zip(keys.TALLY, tally, strict=True)}
    return vocabularies.holding(members), metrics


def _starts(
    vocabularies: Vocabularies, plans: list[Assignment | None], root: str, tree: PyTree
) -> tuple[list[dict[str, Any]], list[dict[str, NewRows]]]:
    """For each vocabulary, by the names of its tables, what makes new rows and which those are."""
    pairs = zip(vocabularies.members, plans, strict=True)
    makers = [_makers(vocabulary, root, tree) if plan else {} for vocabulary, plan in pairs]
    each = zip(makers, plans, strict=True)
    return makers, [dict.fromkeys(own, _new_rows(plan)) if plan else {} for own, plan in each]


def _joined(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for own in parts for name, value in own.items()}


def _makers(vocabulary: Vocabulary, root: str, tree: PyTree) -> dict[str, Any]:
    record, likenesses = keys.record_of(vocabulary), keys.likenesses_of(vocabulary)
    return {
        name: keys.initializer_of(vocabulary.initializer, label, root != "params")
        or likenesses.get(label, keys.small_normal)
        for name, label in labels_of(root, tree).items()
        if label in record.tables and label not in record.frozen
    }


def _new_rows(plan: Assignment) -> NewRows:
    return NewRows.of(plan.keys, plan.rows.rows, plan.rows.fresh, plan.rows.tally[0])


def _all_keys(vocabularies: Vocabularies, batch: PyTree, mesh: Mesh) -> list[jax.Array]:
    """Each vocabulary's keys. Columns are gathered first, or XLA would split a key's two words."""
    return vocabularies.keys_in(constrained(vocabularies.columns_in(batch), replicated(mesh)))


def _everywhere(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Runs a function on each device, with all keys, so that all give a key the same row."""
    spec = replicated(mesh).spec
    return function if mesh.size == 1 else on_each_device(function, mesh, spec, spec)
