"""Reading a key's value, whole or by rows, in the form of a template."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.sparse._ids import as_ids, pad_out_of_range
from jaxkv.sparse._row_sparse import RowSparse
from jaxkv.sparse._rows import per_row, take_rows
from jaxkv.store._arguments import check_shape, is_list
from jaxkv.store._base import Key, KVStoreError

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


def pull_rows(key: Key, stored: jax.Array, row_ids: Any, out: Any) -> Any:
    """Returns the rows of one array of ids, or of each in a list, in the form of `out`."""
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
        pairs = zip(templates, row_ids, strict=True)
        return [_like(template, _rows(key, stored, ids)) for template, ids in pairs]
    rows = _rows(key, stored, row_ids)
    return [_like(template, rows) for template in out] if is_list(out) else _like(out, rows)


def holds_id_arrays(row_ids: Any, nested_lists_count: bool) -> bool:
    """Whether `row_ids` is a list of several arrays of ids, and not itself the ids."""
    return (
        is_list(row_ids)
        and len(row_ids) > 0
        and all(nested_lists_count if is_list(ids) else np.ndim(ids) > 0 for ids in row_ids)
    )


def _rows(key: Key, stored: jax.Array, row_ids: Any) -> RowSparse:
    try:
        ids = as_ids(row_ids, "row_ids")
    except (TypeError, ValueError) as error:
        raise KVStoreError(str(error)) from None
    num_rows = len(stored)
    if isinstance(ids, jax.core.Tracer):
        ids = pad_out_of_range(ids, num_rows).reshape(-1)
        return _read_rows(stored, jnp.unique(ids, size=ids.size, fill_value=num_rows))
    # The ids come to the host to be checked, where sorting them is also much faster than in XLA.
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
    return _read_rows(stored, padded)


@jax.jit
def _read_rows(stored: jax.Array, ids: jax.Array) -> RowSparse:
    rows = take_rows(stored, ids)
    rows = jnp.where(per_row(ids < len(stored), rows), rows, jnp.zeros((), rows.dtype))
    return RowSparse(ids, rows, stored.shape)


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
    source, target = _sharding(value), _sharding(template)
    if source is None or target is None or source == target:
        return value
    if isinstance(value, RowSparse) and isinstance(target, jax.NamedSharding):
        target = target.update(spec=jax.P())  # The number of entries is not the template's.
    return jax.device_put(value, target)


def _sharding(value: Any) -> jax.sharding.Sharding | None:
    array = value.values if isinstance(value, RowSparse) else value
    return None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
