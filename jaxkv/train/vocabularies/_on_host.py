"""Raw ids for offloaded tables, whose vocabularies and new rows are the host's work."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxkv.keys import Vocabularies
from jaxkv.tables import LocalTable
from jaxkv.tables.offload import OffloadedTable, host_mesh

from ._admission import admitted, committed, taken_back, with_found_rows, with_planned_rows


def found_on_host(vocabularies: Vocabularies, batch: Any) -> Any:
    """The batch with the rows that its keys have already."""
    rows = _find(vocabularies, jax.device_get(vocabularies.columns_in(batch)))
    return vocabularies.with_columns(batch, jax.device_get(rows))


def admit_on_host(
    table: OffloadedTable, vocabularies: Vocabularies, batch: Any, tables: Sequence[Sequence[str]]
) -> tuple[Any, Any]:
    """Starts new rows afresh. Returns the batch with its rows, and what `settle_on_host` needs."""
    names = tuple(map(tuple, tables))
    rows, admission = table.changed(_Admit(names), vocabularies, vocabularies.columns_in(batch))
    for own, plan in zip(names, admission.assignments, strict=True):
        if plan and table.feeding.prefetch:
            new = np.asarray(plan.rows.rows)[np.asarray(plan.rows.is_new) > 0]
            table.mark_stale(dict.fromkeys(own, np.unique(new)))
    return vocabularies.with_columns(batch, jax.device_get(rows)), admission


def take_back_on_host(table: OffloadedTable, admission: Any) -> None:
    table.forget_prefetch()
    table.changed(_take_back, admission)


def settle_on_host(
    table: OffloadedTable, vocabularies: Vocabularies, admission: Any, is_taken: bool
) -> tuple[Vocabularies, dict[str, Any]]:
    """The next vocabularies, and their metrics."""
    if not is_taken:
        take_back_on_host(table, admission)
    return _commit(vocabularies, admission._replace(backups=None), np.bool_(is_taken))  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class _Admit:
    tables: tuple[tuple[str, ...], ...]

    def __call__(self, table: LocalTable, vocabularies: Vocabularies, columns: Any) -> Any:
        rows, plans = with_planned_rows(vocabularies, columns, host_mesh())
        table, admission = admitted(table, vocabularies, plans, self.tables)
        return table, (rows, admission)


def _take_back(table: LocalTable, admission: Any) -> tuple[LocalTable, None]:
    return taken_back(table, admission, False), None


_find = jax.jit(lambda own, columns: with_found_rows(own, columns, host_mesh()))
_commit = jax.jit(
    lambda own, plans, flag: committed(own, plans, flag, host_mesh()), donate_argnums=0
)
