"""Starting the rows of new keys afresh, and taking that back if the step is skipped."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree, by_name
from jaxkv.kernels import NewRows
from jaxkv.optim.state import Backup
from jaxkv.tables import DeviceTable, LocalTable, Policy

from ._first_rows import Initializer, Likeness, first_row

Makers = Mapping[str, Initializer | Likeness]
"""For each table by name, what makes its new rows."""

News = Mapping[str, NewRows]
"""For each table by name, the rows that its vocabulary has just given out."""


def with_new_rows(table: DeviceTable, makers: Makers, new: News) -> tuple[DeviceTable, Backup]:
    """Resets the new rows of the tables named. The backup costs nothing unless it is used."""
    types = by_name(table.types)
    draws = {x: functools.partial(first_row, maker, x, types[x]) for x, maker in makers.items()}
    return table.with_new_rows(new, draws) if new else (table, {})


def with_old_rows(table: DeviceTable, backup: Backup, new: News, is_taken: jax.Array) -> Any:
    """Undoes `with_new_rows`, unless the step `is_taken`."""
    new = {name: x._replace(number=jnp.where(is_taken, 0, x.number)) for name, x in new.items()}
    return table.with_old_rows(new, backup) if new else table


def with_new_state(model_state: PyTree, makers: Makers, new: News) -> PyTree:
    """Resets the new rows of those arrays of a model state that are named."""
    if not new:
        return model_state
    return with_new_rows(LocalTable(model_state, None, Policy()), makers, new)[0].arrays()[0]
