"""Giving a pulled value, whole or by rows, the form of a template."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import KVStoreError, PyTree
from jaxkv.distributed.reducers import moved, place_of, sharding_of
from jaxkv.sparse import RowSparse, as_ids, pad_out_of_range

from ._arguments import check_shape, holds_id_arrays, is_list
from ._base import Key


def check_templates(key: Key, stored: Any, out: PyTree, ignore_sparse: bool) -> None:
    """Refuses an `out`, which is a template or a list of them or None, that does not fit a key."""
    for template in out if is_list(out) else [out]:
        if template is None or (ignore_sparse and isinstance(template, RowSparse)):
            continue
        if not (hasattr(template, "shape") and hasattr(template, "dtype")):
            raise KVStoreError(
                f"`out` for the key {key!r} must be an array, a RowSparse or a ShapeDtypeStruct, "
                f"or a list of them, but got {type(template).__name__}."
            )
        check_shape(key, template, stored, "out")


def filled_in(out: PyTree, value: jax.Array, ignore_sparse: bool) -> PyTree:
    """What a checked `out` would hold after a pull of `value`."""
    if is_list(out):
        return [filled_in(template, value, ignore_sparse) for template in out]
    if not isinstance(out, RowSparse):
        return _like(out, value)
    if ignore_sparse:
        return out
    return _like(out, RowSparse(np.arange(len(value)), value, value.shape))


def pull_rows(
    key: Key, stored: Any, row_ids: Any, out: PyTree, read: Callable[[Any, Any], list[RowSparse]]
) -> PyTree:
    """Returns the rows of one array of ids, or of each in a list, in the form of `out`.

    `read` is given the arrays of distinct ids and their templates, and `stored` gives only a type.
    """

    def rows(id_arrays: list[Any], templates: Any) -> list[RowSparse]:
        return list(map(_like, templates, read(id_arrays, templates)))

    if stored.ndim == 0:
        raise KVStoreError(f"The key {key!r} holds a scalar, which has no rows. Use `pull`.")
    for template in out if is_list(out) else [out]:
        if not isinstance(template, RowSparse | None):
            raise KVStoreError(
                f"`row_sparse_pull` returns a RowSparse, but `out` for the key {key!r} is "
                f"{type(template).__name__}. Leave `out` out, or use `pull` for a dense array."
            )
    check_templates(key, stored, out, ignore_sparse=False)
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


def _like(template: Any, value: Any) -> Any:
    """`value` with the type of `template`, and on its device where both are concrete."""
    if template is None:
        return value
    if value.dtype != template.dtype:
        value = value.astype(jax.dtypes.canonicalize_dtype(template.dtype))
    # The number of entries is not the template's, so rows cannot be split as it is.
    target = place_of(template) if isinstance(value, RowSparse) else sharding_of(template)
    return value if target is None or sharding_of(value) is None else moved(value, target)
