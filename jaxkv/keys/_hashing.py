"""Mapping strings and 64-bit integers to rows or to keys, on the host.

Trained tables depend on these results, so the algorithm must never change.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxkv import kernels
from jaxkv.batches import INTEGERS, TEXT, Column, Keys, is_integer_type, named_error, read_column
from jaxkv.kernels.reference import GOLDEN_RATIO, PADDING_KEY, Texts, mix64

from ._padding import NO_ID, Padding

_PADDING = np.uint64(int(PADDING_KEY[0]) | int(PADDING_KEY[1]) << 32)
_SEED = 0xE220A8397B1DCDAF  # What the salt 0 gives.
_EXACT_IN_FLOAT64 = 2.0**53


def hash_ids(
    values: Any, num_rows: int, salt: int = 0, *, padding: Any = NO_ID, length: int | None = None
) -> np.ndarray:
    """Maps strings and 64-bit integers to rows of a table, on the host.

    A value's row depends only on the value, `num_rows` and `salt`: not on the container, the
    integer width, the rest of the batch, the process or the release. Different values may share
    a row. The hash is not cryptographic.

    All arithmetic is modulo 2**64, so -2 and 2**64 - 2 are the same id. With `mix` the finaliser
    of SplitMix64 and `G = 0x9E3779B97F4A7C15`:

        key(k) = mix(mix(salt + G) + k * G)
        digest(integer) = mix(integer ^ key(0))
        digest(text) = key(0) + sum(mix(word[k] ^ key(k)) for k = 1, 2, ... if word[k] != 0)
        row = mix(digest) % num_rows

    The words of a text are its bytes (UTF-8 for `str`), eight at a time, little-endian and padded
    with zeros. So `"a"` and `b"a"` are the same id, `"7"` and `7` are not, and trailing NULs,
    which NumPy's string arrays drop, make no difference.

    Args:
        values: A `str`, `bytes` or integer, or any column of them that a batch may have. Lists of
            different lengths are padded with -1. Whole numbers below 2**53 in float64, as pandas
            gives integers with gaps, are those integers.
        num_rows: The number of rows in the table, from 1 to 2**31 - 1.
        salt: An integer from 0 to 2**64 - 1. Each salt gives an unrelated mapping.
        padding: A value, or several, that become -1. None stands for every missing value: None,
            NaN and null. The default is -1 and None, and with `()` every value is an id.
        length: The length to pad lists to, so that every batch has one shape.

    Returns:
        An int32 NumPy array with the shape of `values` and entries in `[0, num_rows)`, or -1
        for padding, which `lookup` and `embedding_bag` skip.

    Raises:
        TypeError: If `values` is traced or holds other floats, booleans or missing values that are
            not padding, or if an option is not an integer.
        ValueError: If an id needs more than 64 bits, a list is longer than `length`, or an option
            is out of range.

    Examples:
        >>> hash_ids(["apple", "pear", "apple"], 1000).tolist()
        [457, 754, 457]
        >>> int(hash_ids(2**40, 1000))
        765
        >>> hash_ids([["apple", None], ["pear"]], 1000, length=3).tolist()
        [[457, -1, -1], [754, -1, -1]]
    """
    _check_option("num_rows", num_rows, low=1, bits=31)
    _check_option("salt", salt, low=0, bits=64)
    seed = mix64(np.array([salt], np.uint64) + GOLDEN_RATIO)
    try:
        ids = _read(values, padding, length, int(seed[0]))
    except (TypeError, ValueError) as error:
        raise named_error(error, "In hash_ids") from None
    digests = np.where(ids.is_text, ids.numbers, mix64(ids.numbers ^ mix64(seed)))
    rows = (mix64(digests) % np.uint64(num_rows)).astype(np.int32)
    rows[ids.is_padding] = -1
    return ids.column.filled(rows, -1)


def to_keys(values: Any, *, padding: Any = NO_ID, length: int | None = None) -> Keys:
    """Turns strings and 64-bit integers into the keys that a `Vocabulary` takes, on the host.

    An integer's key is its 64 bits, so -2 and 2**64 - 2 are one id. A text's is its digest in
    `hash_ids` with no salt, which is the same in every release. Among a billion texts, the chance
    of any collision is 3%.

    Args:
        values: As for `hash_ids`. Lists of different lengths are padded.
        padding: A value, or several, that get no row, as for `hash_ids`.
        length: The length to pad lists to, so that every batch has one shape.

    Returns:
        A key for each value. Padding has one fixed key, and an id that would get it is refused.

    Examples:
        >>> to_keys([7, 2**32 + 5]).tolist()
        [[7, 0], [5, 1]]
    """
    try:
        return keys_of_column(values, padding, length)
    except (TypeError, ValueError) as error:
        raise named_error(error, "In to_keys") from None


def keys_of_column(values: Any, padding: Any, length: int | None = None) -> Keys:
    """`to_keys`, whose errors do not say what was read."""
    if isinstance(values, Keys) and length is None:
        return values
    column, keys, is_text, is_padding = _read(values, padding, length, _SEED)
    if _PADDING in keys:
        raise ValueError(
            f"an id has the key {_PADDING}, which stands for padding. If these are keys already, "
            "wrap their uint32 halves in `jaxkv.Keys`. If not, give that id another value."
        )
    if is_padding is not False:
        keys[is_padding] = _PADDING
    if isinstance(is_text, bool):
        has_ids = len(keys) and (is_padding is False or not np.all(is_padding))
        kinds = {TEXT if is_text else INTEGERS} if has_ids else set()
    else:
        kinds = {TEXT if flag else INTEGERS for flag in np.unique(is_text[keys != _PADDING])}
    halves = column.filled(keys.astype("<u8", copy=False), _PADDING)[..., None].view("<u4")
    return Keys(halves, frozenset(kinds))


def key_numbers(halves: np.ndarray) -> np.ndarray:
    """The array of some `Keys` as one `uint64` for each."""
    return np.ascontiguousarray(halves).view(np.uint64)[..., 0]


def checked_padding(padding: Any) -> Padding:
    """The `Padding` for the value, or the several values, that a user gives as `padding`."""
    if isinstance(padding, Padding):
        return padding
    marks = read_column(list(padding) if isinstance(padding, set | frozenset) else padding)
    keys = _numbers(marks.values, _SEED)[0]
    return Padding(tuple(sorted(set(keys.tolist()))), marks.is_missing, False)


class _Ids(NamedTuple):
    """Each value's 64 bits or digest. A flag is a single boolean if it is the same for all."""

    column: Column
    numbers: np.ndarray
    is_text: bool | np.ndarray
    is_padding: bool | np.ndarray


def _read(values: Any, padding: Any, length: int | None, seed: int) -> _Ids:
    if isinstance(values, Keys):
        raise TypeError("these are keys already. Pass the raw ids.")
    padding, column = checked_padding(padding), read_column(values)
    if column.is_missing and not padding.has_missing:
        raise TypeError(
            "it has missing values (None, NaN or null), and `padding` lacks None, which stands for "
            "them. Add None to it, or fill them in."
        )
    numbers, is_text, is_minus_one = _numbers(column.values, seed)
    is_padding = padding.has_minus_one and is_minus_one
    if padding.keys:
        keys = numbers if seed == _SEED else _numbers(column.values, _SEED)[0]
        is_padding |= np.isin(keys, np.array(padding.keys, np.uint64))
    if is_padding is not False and not is_padding.any():
        is_padding = False
    return _Ids(column if length is None else _padded(column, length), numbers, is_text, is_padding)


def _numbers(values: np.ndarray | Texts, seed: int) -> tuple[np.ndarray, Any, Any]:
    """Returns each value's 64 bits or digest, a flag for the texts and a flag for the -1s."""
    if isinstance(values, Texts):
        return kernels.digest_texts(values, seed), True, False
    if values.dtype == object:
        return _of_objects(values, seed)
    if values.dtype == np.float64 or not values.size:
        values = _whole(values.astype(np.float64))
    if values.dtype.kind not in "iu":
        raise _not_ids(f"{values.dtype} values")
    return values.astype(np.uint64), False, values.dtype.kind == "i" and values == -1


def _whole(values: np.ndarray) -> np.ndarray:
    is_exact = (np.abs(values) < _EXACT_IN_FLOAT64) & (values == np.floor(values))
    if not is_exact.all():
        raise _not_ids(f"the float {values[~is_exact][0]}")
    return values.astype(np.int64)


def _of_objects(values: np.ndarray, seed: int) -> tuple[np.ndarray, Any, Any]:
    """As `_numbers`, for objects of several types, or integers that no one dtype can hold."""
    results: Any = np.zeros(len(values), np.uint64), *np.zeros((2, len(values)), bool)
    kinds = np.fromiter(map(id, map(type, values)), np.uintp, len(values))
    for is_own in (kinds == kind for kind in np.unique(kinds)):
        items = values[is_own]
        if is_integer_type(type(items[0])):
            found = _as_uint64(items), False, items == -1
        elif isinstance(items[0], str | bytes | float | np.floating):
            found = _numbers(read_column(items.tolist()).values, seed)
        else:
            raise _not_ids(f"{items[0]!r} of type {type(items[0]).__name__}")
        for result, own in zip(results, found, strict=True):
            result[is_own] = own
    return results


def _as_uint64(integers: np.ndarray) -> np.ndarray:
    exact = np.fromiter(map(int, integers), object, len(integers))
    for extreme in (exact.min(), exact.max()):
        if not -(2**63) <= extreme < 2**64:
            raise ValueError(
                f"an integer id has at most 64 bits, but got {extreme}. Convert wider ids to text."
            )
    return (exact & (2**64 - 1)).astype(np.uint64)


def _not_ids(what: str) -> TypeError:
    return TypeError(
        f"raw ids are str, bytes and integers, or lists of them, but got {what}. Only float64 "
        "holds whole numbers exactly, and only below 2**53. Read ids as integers (in pandas, "
        "dtype='Int64') or as text."
    )


def _padded(column: Column, length: int) -> Column:
    _check_option("length", length, low=0, bits=31)
    is_given = column.mask()
    # A column whose lists are all missing must keep the shape that other batches have.
    if is_given.ndim == 1 and is_given.size and not is_given.any():
        is_given = is_given[:, None]
    if not is_given.ndim or is_given[..., length:].any():
        found = f"a list of {is_given.shape[-1]}" if is_given.ndim else "a single value"
        raise ValueError(
            f"lists are padded to length={length}, but got {found}. Raise `length`, or cut the "
            "lists to the ids that you want to keep."
        )
    gaps = [(0, 0)] * (is_given.ndim - 1) + [(0, max(length - is_given.shape[-1], 0))]
    is_given = np.pad(is_given[..., :length], gaps)
    return column._replace(shape=is_given.shape, is_given=is_given)


def _check_option(name: str, value: int, low: int, bits: int) -> None:
    expected = f"Expected {name} to be an integer from {low} to 2**{bits} - 1, got {value!r}."
    if not is_integer_type(type(value)):
        raise TypeError(f"{expected} Pass a Python or NumPy integer.")
    if not low <= int(value) < 2**bits:
        raise ValueError(expected)
