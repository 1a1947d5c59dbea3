"""Starting the rows of new keys afresh, and taking that back if the step is skipped.

Most batches have few new keys, and how many is not known while tracing. So the work is a loop over
short chunks of them, which costs nothing if there are none.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import kernels
from jaxkv.core import PyTree, by_name, map_with_name, ordering
from jaxkv.sparse import MAX_ROWS, put_rows
from jaxkv.tables import DeviceTable

from ._first_rows import Initializer, Likeness, first_rows

_LEAST_CHUNK, _MOST_CHUNKS = 128, 32

Backup = dict[str, list[jax.Array]]
"""For each table, what its new rows held before: the weights, and then their optimizer state."""

Makers = Mapping[str, Initializer | Likeness]
"""For each table by name, what makes its new rows."""


class NewRows(NamedTuple):
    """A batch's keys and rows. The first `number` positions in `fresh` are those of new keys."""

    keys: jax.Array
    rows: jax.Array
    fresh: jax.Array
    number: jax.Array

    @property
    def chunk_size(self) -> int:
        return min(len(self.rows), max(_LEAST_CHUNK, len(self.rows) // _MOST_CHUNKS))

    @property
    def capacity(self) -> int:
        return -(-len(self.rows) // self.chunk_size) * self.chunk_size

    def in_chunks(self, function: Callable[..., Any], carry: PyTree) -> PyTree:
        """Folds `function(start, keys, ids, carry)` over the chunks, whose ids end in padding."""

        def turn(chunk: jax.Array, carry: PyTree) -> PyTree:
            start = chunk * self.chunk_size
            places = start + lax.iota(jnp.int32, self.chunk_size)
            own = self.fresh.at[places].get(mode="clip")
            ids = jnp.where(places < self.number, self.rows.at[own].get(mode="clip"), MAX_ROWS)
            return function(start, self.keys.at[own].get(mode="clip"), ids, carry)

        return lax.fori_loop(jnp.int32(0), -(-self.number // self.chunk_size), turn, carry)


def with_new_rows(table: DeviceTable, makers: Makers, new: NewRows) -> tuple[DeviceTable, Backup]:
    """Resets the new rows of the tables named. The backup costs nothing unless it is used."""
    types, names = by_name(table.types), list(makers)
    if not names:
        return table, {}

    def reset(start: jax.Array, keys: jax.Array, ids: jax.Array, carry: PyTree) -> PyTree:
        table, backup = carry[0], dict(carry[1])
        for name in names:
            old = table.stored_rows(name, ids)
            pairs = zip(backup[name], old, strict=True)
            backup[name] = [lax.dynamic_update_slice_in_dim(*x, start, 0) for x in pairs]
            later = ordering.after(ids, *old)
            table = table.reset(name, later, first_rows(makers[name], keys, name, types[name]))
        return table, backup

    ids = jax.ShapeDtypeStruct((new.capacity,), jnp.int32)
    like = jax.eval_shape(lambda x, ids: {k: x.stored_rows(k, ids) for k in names}, table, ids)
    return new.in_chunks(reset, (table, kernels.blanks(like, new.rows)))


def with_old_rows(table: DeviceTable, backup: Backup, new: NewRows, is_taken: jax.Array) -> Any:
    """Undoes `with_new_rows`, unless the step `is_taken`."""

    def reinstate(
        start: jax.Array, _: jax.Array, ids: jax.Array, table: DeviceTable
    ) -> DeviceTable:
        for name, arrays in backup.items():
            old = [lax.dynamic_slice_in_dim(x, start, new.chunk_size) for x in arrays]
            table = table.with_stored_rows(name, ids, old)
        return table

    return new._replace(number=jnp.where(is_taken, 0, new.number)).in_chunks(reinstate, table)


def with_new_state(model_state: PyTree, makers: Makers, new: NewRows) -> PyTree:
    """Resets the new rows of those arrays of a model state that `makers` names."""

    def reset(_: jax.Array, keys: jax.Array, ids: jax.Array, state: PyTree) -> PyTree:
        def one(name: str, array: jax.Array) -> jax.Array:
            if name not in makers:
                return array
            return put_rows(array, ids, first_rows(makers[name], keys, name, array))

        return map_with_name(one, state)

    return new.in_chunks(reset, model_state) if makers else model_state
