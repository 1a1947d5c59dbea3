"""A trainer's up-to-date weights, in a form that an export reads a few rows at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import PyTree, Shaped, by_name, map_with_name
from jaxkv.distributed.streams import RowStream, to_host
from jaxkv.tables import Table


def streamed_weights(table: Table, apply: Callable[[Any, Any], Any]) -> PyTree:
    """`apply(fn, batch)` calls a function of the parameters. Rows catch up as they are read."""
    if (stored := table.stored_weights()) is not None:
        return stored

    def read(name: str, rows: range | None) -> Any:
        if not table.in_program:
            ids = None if rows is None else np.arange(rows.start, rows.stop, dtype=np.int32)
            return table.pull(name, ids)
        return apply(_Rows(name, rows and len(rows)), np.int32(rows.start if rows else 0))

    def streamed(name: str, like: Shaped) -> RowStream:
        return RowStream(like, lambda rows: to_host(read(name, rows)))

    return map_with_name(streamed, table.types)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """A function that reads `count` rows of a parameter. Equal instances share a program."""

    name: str
    count: Any

    def __call__(self, params: PyTree, start: jax.Array) -> Any:
        array = by_name(params)[self.name]
        return array if self.count is None else array[start + jnp.arange(self.count)]
