"""Reading a key's value, whole or by rows, in the form of a template."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.optim._current import current
from jaxkv.sparse._ids import as_ids, pad_out_of_range
from jaxkv.sparse._row_sparse import RowSparse
from jaxkv.sparse._rows import per_row
from jaxkv.sparse._view import as_array, rows_of
from jaxkv.store._arguments import check_shape, holds_id_arrays, is_list
from jaxkv.store._base import Key, KVStoreError
from jaxkv.store._transfer import moved, place_of, rows_at, sharding_of

_copy = jax.jit(jnp.copy)


def pull_whole(key: Key, stored: jax.Array, out: Any, ignore_sparse: bool, copy: bool) -> Any:
    """Returns what `out`, a template or a list of them or None, would hold after a pull."""
    value = _copy(stored) if copy else stored

    def fill(template: Any) -> Any:
        if template is None:
            return value
        if isinstance(template, RowSparse) and ignore_sparse:
            return template
        _check_template(key, template, stored)
        if isinstance(template, RowSparse):
            return _like(template, RowSparse(np.arange(len(value)), value, value.shape))
        return _like(template, value)

    return [fill(template) for template in out] if is_list(out) else fill(out)


def pull_rows(
    key: Key, stored: Any, row_ids: Any, out: Any, read: Callable[[Any, Any], list[RowSparse]]
) -> Any:
    """Returns the rows of one array of ids, or of each in a list, in the form of `out`.

    `read` is given the arrays of distinct ids and their templates, and `stored` gives only a type.
    """

    def rows(id_arrays: list[Any], templates: Any) -> list[RowSparse]:
        return list(map(_like, templates, read(id_arrays, templates)))

    if stored.ndim == 0:
        raise KVStoreError(f"The key {key!r} holds a scalar, which has no rows. Use `pull`.")
    for template in out if is_list(out) else [out]:
        if template is not None:
            if not isinstance(template, RowSparse):
                raise KVStoreError(
                    f"`row_sparse_pull` returns a RowSparse, but `out` for the key {key!r} is "
                    f"{type(template).__name__}. Leave `out` out, or use `pull` for a dense array."
                )
            _check_template(key, template, stored)
    if holds_id_arrays(row_ids, nested_lists_count=is_list(out)):
        templates = out if is_list(out) else [out] * len(row_ids)
        if len(templates) != len(row_ids):
            raise KVStoreError(
                f"Got {len(row_ids)} arrays of row ids for {len(templates)} outputs of the key "
                f"{key!r}. Give one array for all, or one for each."
            )
        return rows([_distinct(key, stored, ids) for ids in row_ids], templates)
    ids = _distinct(key, stored, row_ids)
    return rows([ids] * len(out), out) if is_list(out) else rows([ids], [out])[0]


def _distinct(key: Key, stored: Any, row_ids: Any) -> jax.Array | np.ndarray:
    """The distinct ids in order, padded to the number given."""
    # Concrete ids come to the host to be checked, where sorting is also much faster than in XLA.
    if isinstance(row_ids, jax.Array) and not isinstance(row_ids, jax.core.Tracer):
        row_ids = np.asarray(row_ids)
    try:
        ids = as_ids(row_ids, "row_ids")
    except (TypeError, ValueError) as error:
        raise KVStoreError(str(error)) from None
    num_rows = stored.shape[0]
    if isinstance(ids, jax.core.Tracer):
        ids = pad_out_of_range(ids, num_rows).reshape(-1)
        return jnp.unique(ids, size=ids.size, fill_value=num_rows)
    ordered = np.sort(np.asarray(ids), axis=None)
    if ordered.size and ordered[-1] > num_rows:
        raise KVStoreError(
            f"row_ids holds {ordered[-1]}, but the key {key!r} has {num_rows} rows. Keep ids below "
            "that, for example with `jaxkv.hash_ids`, and mark padding with -1."
        )
    is_wanted = ordered >= 0
    is_wanted[1:] &= ordered[1:] != ordered[:-1]
    unique = ordered[is_wanted]
    padded = np.full(ordered.size, num_rows, np.int32)
    padded[: unique.size] = unique
    return padded


def read_rows(
    key: Key, stored: jax.Array, lagging_state: Any, id_arrays: list[Any], templates: Any
) -> list[RowSparse]:
    """Reads for all the outputs in one call, and then sends off those that belong elsewhere."""
    places = [place_of(template) for template in templates]
    stays = tuple(place is None or place == place_of(stored) for place in places)
    name = None if lagging_state is None else key  # So that keys of one shape share a program.
    results = []
    for ids, read, place in zip(
        id_arrays, _read(stored, lagging_state, id_arrays, name, stays), places, strict=True
    ):
        if not isinstance(read, RowSparse):
            is_traced = sharding_of(read) is None
            read = (
                RowSparse(ids, read, stored.shape)
                if is_traced
                else rows_at(ids, read, stored.shape, place)
            )
        results.append(read)
    return results


@functools.partial(jax.jit, static_argnums=0)
def caught_up(key: Key, stored: jax.Array, lagging_state: Any) -> jax.Array:
    """The whole value of a key whose optimizer catches up."""
    return as_array(current({key: stored}, lagging_state)[key])


def _read_values(table: Any, ids: jax.Array) -> jax.Array:
    rows = rows_of(table, ids)
    return jnp.where(per_row(ids < table.shape[0], rows), rows, jnp.zeros((), rows.dtype))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _read(
    stored: jax.Array, state: Any, id_arrays: list[jax.Array], key: Any, stays: tuple[bool, ...]
) -> list[Any]:
    """A RowSparse for each output that stays here, and only the values for the others."""
    table = stored if state is None else current({key: stored}, state)[key]
    values = [_read_values(table, ids) for ids in id_arrays]
    return [
        RowSparse(ids, rows, stored.shape) if stay else rows
        for ids, rows, stay in zip(id_arrays, values, stays, strict=True)
    ]


def _check_template(key: Key, template: Any, stored: jax.Array) -> None:
    if not (hasattr(template, "shape") and hasattr(template, "dtype")):
        raise KVStoreError(
            f"`out` for the key {key!r} must be an array, a RowSparse or a ShapeDtypeStruct, or a "
            f"list of them, but got {type(template).__name__}."
        )
    check_shape(key, template, stored, "out")


def _like(template: Any, value: Any) -> Any:
    """`value` with the type of `template`, and on its device where both are concrete."""
    if template is None:
        return value
    if value.dtype != template.dtype:
        value = value.astype(jax.dtypes.canonicalize_dtype(template.dtype))
    # The number of entries is not the template's, so rows cannot be split as it is.
    target = place_of(template) if isinstance(value, RowSparse) else sharding_of(template)
    return value if target is None or sharding_of(value) is None else moved(value, target)
