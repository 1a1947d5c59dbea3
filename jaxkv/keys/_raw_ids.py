"""Raw ids as a user holds them: in lists of any lengths, and with missing values among them."""

import itertools
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

_LISTS = list, tuple, np.ndarray, jax.Array


class RawIds(NamedTuple):
    """The `values` that belong at the places of an array where `is_given` holds, in order."""

    values: np.ndarray
    is_given: np.ndarray


def raw_ids(values: Any, allows_missing: bool, length: int | None) -> RawIds:
    """Pads ragged lists, and the last axis to `length`. Missing values may count as padding."""
    if isinstance(values, list | tuple) and values and all(map(_is_list, values)):
        values = [own.tolist() if np.ma.isMaskedArray(own) else own for own in values]
    try:
        # NumPy's inference would turn [1, "a"] into strings and [-1, 2**63] into floats.
        array = np.asarray(values, dtype=None if hasattr(values, "__array__") else object)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            "Raw ids are read on the host, but got a traced value. Call hash_ids or to_keys before "
            "jit, where 64-bit ids are still whole, and pass in what it returns."
        ) from None
    ids = RawIds(array.ravel(), np.ones(array.shape, bool))
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        if not allows_missing:
            raise unhashable("masked entries")
        ids = _without(ids, np.ma.getmaskarray(values).ravel())
    elif allows_missing and hasattr(values, "isna") and ids.values.dtype.kind == "f":
        # pandas gives a column of integers with gaps as floats, unless it is asked for objects.
        ids = ids._replace(values=np.asarray(values.astype(object)).ravel())
    while True:
        if allows_missing:
            ids = _without(ids, _are_missing(ids.values))
        if not (ids.values.dtype == object and ids.values.size and _is_list(ids.values[0])):
            # A column whose lists are all missing must keep the shape that other batches have.
            is_column = ids.is_given.ndim == 1 and (ids.is_given.size or hasattr(values, "isna"))
            if length is not None and is_column and not ids.is_given.any():
                ids = ids._replace(is_given=ids.is_given[:, None])
            return ids if length is None else _padded(ids, length)
        ids = _unnested(ids)


def _without(ids: RawIds, is_padding: np.ndarray) -> RawIds:
    """Turns some of the values into padding."""
    is_given = ids.is_given.copy()
    is_given[ids.is_given] = ~is_padding
    return RawIds(ids.values[~is_padding], is_given)


def unhashable(what: str) -> TypeError:
    return TypeError(
        f"Raw ids are str, bytes and integers, or lists of them, but got {what}. Pass padding=None "
        "to hash_ids or to_keys to make padding of missing values (None, NaN), and read integer "
        "ids as integers (in pandas, 'Int64'): a float has already lost a large id's low digits."
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, _LISTS) and getattr(value, "ndim", 1) > 0


def _are_missing(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "OT":
        return values != values  # type: ignore[no-any-return]
    absent = getattr(sys.modules.get("pandas"), "NA", None)  # None exists before its import.
    flags = (x is None or x is absent or (not _is_list(x) and x != x) for x in values.tolist())
    return np.fromiter(flags, bool, len(values))


def _unnested(ids: RawIds) -> RawIds:
    """Makes a new last axis of values that are lists."""
    if not all(map(_is_list, ids.values)):
        raise unhashable("lists beside single values")
    lists = [own if isinstance(own, list | tuple) else own.tolist() for own in ids.values]
    lengths = np.zeros(ids.is_given.shape, np.intp)
    lengths[ids.is_given] = list(map(len, lists))
    values = np.fromiter(itertools.chain.from_iterable(lists), object, lengths.sum())
    return RawIds(values, np.arange(lengths.max()) < lengths[..., None])


def _padded(ids: RawIds, length: int) -> RawIds:
    is_given = ids.is_given
    if not is_given.ndim or is_given[..., length:].any():
        found = f"a list of {is_given.shape[-1]}" if is_given.ndim else "a single value"
        raise ValueError(
            f"Lists are padded to length={length}, but got {found}. Raise `length`, or cut the "
            "lists to the ids that you want to keep."
        )
    gaps = [(0, 0)] * (is_given.ndim - 1) + [(0, max(length - is_given.shape[-1], 0))]
    return ids._replace(is_given=np.pad(is_given[..., :length], gaps))
