"""Raw ids for offloaded tables, whose vocabularies and new rows are the host's work."""

from typing import Any

import jax
import numpy as np

from jaxkv.core import PyTree, labels_of, types_of
from jaxkv.keys import Vocabularies
from jaxkv.tables import LocalTable
from jaxkv.tables.offload import OffloadedTable, host_mesh

from ._admission import (
    Admission,
    admitted,
    committed,
    taken_back,
    with_found_rows,
    with_new_state,
    with_planned_rows,
)


def found_on_host(vocabularies: Vocabularies, batch: PyTree) -> PyTree:
    """The batch with the rows that its keys have already."""
    rows = _find(vocabularies, jax.device_get(vocabularies.columns_in(batch)))
    return vocabularies.with_columns(batch, jax.device_get(rows))


def admit_on_host(
    table: OffloadedTable, vocabularies: Vocabularies, batch: PyTree
) -> tuple[Any, Any]:
    """Starts new rows afresh. Returns the batch with its rows, and what `settle_on_host` needs."""
    rows, plans = _plan(vocabularies, jax.device_get(vocabularies.columns_in(batch)))
    new = _new_rows(table, vocabularies, plans)
    admission = Admission(plans, [{} for _ in plans])
    if new:
        admission = table.call(admitted, vocabularies, plans, rows=new)
        if table.feeding.prefetch:
            table.mark_stale(new)
    return vocabularies.with_columns(batch, jax.device_get(rows)), admission


def lower_on_host(vocabularies: Vocabularies, batch: PyTree) -> PyTree:
    """Lowers the vocabularies' programs for `explain_kernels`. Returns the types of the rows."""
    rows, plans = _plan.lower(vocabularies, types_of(vocabularies.columns_in(batch))).out_info
    _commit.lower(vocabularies, Admission(plans, None), np.True_)  # type: ignore[arg-type]
    return vocabularies.with_columns(batch, types_of(rows))


def new_state_on_host(model_state: PyTree, vocabularies: Vocabularies, admission: Any) -> PyTree:
    """The model state with its new rows started afresh. The given one stays valid."""
    labels = set(labels_of("model_state", model_state).values())
    if all(labels.isdisjoint(record.tables) for record in vocabularies.records):
        return model_state
    new = _with_new_state(jax.device_get(model_state), vocabularies, admission.assignments)
    return jax.device_put(new, jax.tree.map(lambda x: x.sharding, model_state))


def take_back_on_host(table: OffloadedTable, vocabularies: Vocabularies, admission: Any) -> None:
    if new := _new_rows(table, vocabularies, admission.assignments):
        table.forget_prefetch()
        table.call(_take_back, admission, rows=new)


def settle_on_host(
    table: OffloadedTable, vocabularies: Vocabularies, admission: Any, is_taken: bool
) -> tuple[Vocabularies, dict[str, PyTree]]:
    """The next vocabularies, and their metrics."""
    if not is_taken:
        take_back_on_host(table, vocabularies, admission)
    return _commit(vocabularies, admission._replace(backups=None), np.bool_(is_taken))


def _new_rows(table: OffloadedTable, vocabularies: Vocabularies, plans: Any) -> dict[str, Any]:
    """By the name of each table that has any, the rows that new keys get."""
    found: dict[str, Any] = {}
    for record, plan in zip(vocabularies.records, plans, strict=True):
        if plan and (count := np.asarray(plan.rows.tally)[0]):
            new = np.sort(np.asarray(plan.rows.rows)[np.asarray(plan.rows.fresh)[:count]])
            labels = labels_of("params", table.types).items()
            found |= {name: new for name, label in labels if label in record.tables}
    return found


def _take_back(table: LocalTable, admission: Any) -> tuple[LocalTable, None]:
    return taken_back(table, admission, False), None


_with_new_state = jax.jit(with_new_state)
_plan = jax.jit(lambda own, columns: with_planned_rows(own, columns, host_mesh()))
_find = jax.jit(lambda own, columns: with_found_rows(own, columns, host_mesh()))
_commit = jax.jit(
    lambda own, plans, flag: committed(own, plans, flag, host_mesh()), donate_argnums=0
)
