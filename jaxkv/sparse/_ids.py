"""Checks on row ids, and their one internal form: int32, with padding equal to the row count."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv.core import PyTree
from jaxkv.core.tracing import is_traced

MAX_ROWS = np.iinfo(np.int32).max


def refuse_wide_integers(values: np.ndarray, name: str) -> None:
    """Refuses host integers that JAX would silently wrap."""
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(values.dtype))
    if values.size == 0 or limits.dtype == values.dtype:
        return
    for extreme in (int(values.min()), int(values.max())):
        if not limits.min <= extreme <= limits.max:
            raise _too_wide(name, extreme, limits.dtype)


def refuse_masked(values: object, name: str) -> None:
    """Refuses a NumPy array with masked entries, whose hidden values would be used."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{name} is a masked array, and JAX would use the values under its mask. Pass "
            "`.filled(value)`, and `np.ma.getmaskarray(...)` beside it if the loss needs the mask."
        )


def refuse_wide_host_arrays(tree: PyTree, name: str) -> None:
    """Applies `refuse_wide_integers` to every NumPy or pandas array of integers in `tree`."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, jax.Array) and getattr(_dtype(leaf), "kind", "") in ("i", "u"):
            values = np.asarray(leaf)
            if values.dtype.kind in "iu":
                refuse_wide_integers(values, name + jax.tree_util.keystr(path))


def as_ids(ids: ArrayLike | Sequence[Any], name: str = "ids") -> jax.Array | np.ndarray:
    """Returns `ids` as an array of integers that are at least 32 bits wide."""
    if isinstance(ids, jax.Array) or is_traced(ids):
        ids = jnp.asarray(ids)
    else:
        ids = _host_array(ids, name)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be integers, but got dtype {ids.dtype}. Cast whole numbers with "
            "`.astype('int32')`, or map strings to rows with `jaxkv.hash_ids`."
        )
    if isinstance(ids, np.ndarray):
        refuse_wide_integers(ids, name)
    # A narrow type would wrap the row count that it is compared with.
    return ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids


def checked_row_count(num_rows: int) -> int:
    """Refuses a table whose ids would not fit in int32."""
    if num_rows > MAX_ROWS:
        raise ValueError(
            f"A table may have at most {MAX_ROWS} rows, but got {num_rows}. Split it into several."
        )
    return num_rows


def pad_out_of_range(ids: jax.Array | np.ndarray, num_rows: int) -> jax.Array:
    """Returns int32 ids in which everything outside `[0, num_rows)` is `num_rows`."""
    ids, num_rows = jnp.asarray(ids), checked_row_count(num_rows)
    return jnp.where((ids >= 0) & (ids < num_rows), ids, num_rows).astype(jnp.int32)


def _dtype(leaf: Any) -> Any:
    return getattr(leaf, "dtype", None)


def _host_array(ids: Any, name: str) -> np.ndarray:
    refuse_masked(ids, name)
    array = np.asarray(ids)
    if array.size == 0 and _dtype(ids) is None:  # NumPy reads `[]` as floats.
        return array.astype(np.int32)
    if array.dtype == object and all(type(value) is int for value in array.flat):
        try:
            return array.astype(np.int64)
        except OverflowError:
            raise _too_wide(name, max(array.flat, key=abs), np.dtype(np.int64)) from None
    return array


def _too_wide(name: str, value: int, dtype: np.dtype) -> ValueError:
    return ValueError(
        f"{name} holds {value}, which does not fit in {dtype}, so JAX would silently wrap it. "
        "Map wide ids to rows with `jaxkv.hash_ids(values, num_rows)`; convert or leave out "
        "other wide integers."
    )
