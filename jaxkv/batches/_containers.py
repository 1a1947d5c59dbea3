"""Reading users' containers: lists, pandas, Arrow and so on. No such library is imported here."""

import collections
import contextlib
import itertools
import struct
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxkv.kernels.reference import Texts

from . import _arrow
from ._column import Column


def opened(value: Any) -> Any:
    """Turns a data frame or an Arrow table into a dict of columns. Other values pass through."""
    if type(value) is _arrow.Chunks:
        if not value.is_table:
            return value
        fields = _arrow.fields_of(value)
    elif isinstance(value, _class("pandas", "DataFrame")):
        fields = list(value.items())
    elif _arrow.is_arrow(value) and not _is_pandas(value):
        return opened(_arrow.chunks_of(value))
    else:
        return dict(value) if isinstance(value, Mapping) else value
    if len(columns := dict(fields)) < len(fields):
        counts = collections.Counter(name for name, _ in fields)
        raise ValueError(
            f"the column names {[name for name in counts if counts[name] > 1]} repeat, so it "
            "cannot become a dict of columns. Rename or drop the repeats."
        )
    return columns


def read_column(value: Any) -> Column:
    """Reads an array, a series, lists of any lengths, or a single value. NaN is a gap."""
    if type(value) in (np.ndarray, Column):
        return value if type(value) is Column else _of_array(value)
    if isinstance(value := opened(value), dict):
        raise TypeError(f"expected one column, but got a table of {list(value)}. Pick one.")
    if isinstance(value, _arrow.Chunks):
        return _without_nan(_arrow.column_of(value))
    if _is_pandas(value):
        return _of_pandas(getattr(value, "array", value))
    if isinstance(value, np.ma.MaskedArray):
        is_present = ~np.ma.getmaskarray(value)
        return _of_array(value.data[is_present]).among(is_present)
    if hasattr(value, "__array__"):
        return _of_array(as_numpy(value))
    return _of_objects(value) if _is_list(type(value)) else _of_objects([value]).reshaped(())


def is_column(value: object) -> bool:
    """Whether what `opened` gave is a container, and not a single value."""
    return isinstance(value, list | _arrow.Chunks) or _is_array(type(value))


def is_dense(value: Any) -> bool:
    """Whether a value is an array that can mark a gap only with a NaN."""
    is_tensor = isinstance(value, _class("torch", "Tensor"))
    return is_tensor or (isinstance(value, np.ndarray | np.generic) and value.dtype != object)


def as_numpy(value: Any) -> np.ndarray:
    if isinstance(value, _class("torch", "Tensor")):
        is_foreign = value.dtype == sys.modules["torch"].bfloat16
        array = (value.float() if is_foreign else value).numpy(force=True)
        return array.astype(jax.numpy.bfloat16) if is_foreign else array
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            "raw ids are read on the host, but got a traced value. Call hash_ids or to_keys before "
            "jit, where 64-bit ids are still whole, and pass in what it returns."
        ) from None


def _class(module: str, name: str) -> Any:
    """A class for `isinstance`, or `()` if its module is not imported and so has no instances."""
    return getattr(sys.modules.get(module), name, ())


def _is_pandas(value: object) -> bool:
    kinds = _class("pandas", "Series"), _class("pandas", "Index")
    return isinstance(value, (*kinds, _class("pandas.api.extensions", "ExtensionArray")))


def _of_pandas(array: Any) -> Column:
    arrays = sys.modules["pandas"].arrays
    if isinstance(array, arrays.ArrowExtensionArray):
        return read_column(array.__arrow_array__())
    if isinstance(array, arrays.NumpyExtensionArray):
        return _of_array(np.asarray(array))
    is_present = ~np.asarray(array.isna())
    if isinstance(array, arrays.Categorical):
        return read_column(array.categories.take(array.codes[is_present])).among(is_present)
    # With its gaps, an integer column would become floats.
    return _of_array(np.asarray(array[is_present])).among(is_present)


def _of_array(array: np.ndarray) -> Column:
    flat, kind = array.ravel(), array.dtype.kind
    if kind == "U" and flat.size:
        codes = flat.astype(flat.dtype.newbyteorder("="), copy=False).view(np.uint32)
        if codes.max(initial=0) < 128:  # ASCII. The NULs that fill each text count for nothing.
            texts = Texts.of_equal_length(codes.astype(np.uint8), flat.size, flat.itemsize // 4)
            return Column(texts, array.shape)
    if kind == "S":
        texts = Texts.of_equal_length(flat.view(np.uint8), flat.size, flat.itemsize)
        return Column(texts, array.shape)
    if kind in "OUT":
        return _of_objects(flat.tolist()).reshaped(array.shape)
    return _without_nan(Column(flat, array.shape))


def _without_nan(column: Column) -> Column:
    values = column.values
    if isinstance(values, Texts) or values.dtype.kind != "f" or not (nan := np.isnan(values)).any():
        return column
    return Column(values[~nan], column.shape, column.filled(~nan, False), True)


def _of_objects(items: Sequence[Any]) -> Column:
    """Reads a list. NumPy would turn [1, "a"] into strings, and [-1, 2**63] into floats."""
    if not items:
        return Column.flat(np.zeros(0))
    if (values := _of_one_kind(items)) is not None:
        return Column.flat(values)
    kinds = set(map(type, items))
    if all(issubclass(x, bytes) for x in kinds):
        return Column.flat(Texts.of(items))
    if all(is_integer_type(x) for x in kinds):
        try:
            return Column.flat(np.array(items, np.int64))
        except OverflowError:
            return Column.flat(np.fromiter(map(int, items), object, len(items)))
    if len(kinds) == 1 and issubclass(next(iter(kinds)), float | bool | np.floating | np.bool_):
        return _of_array(np.array(items))
    absent = {type(None), type(_class("pandas", "NA")), type(np.ma.masked)} - {tuple}
    floats = {kind for kind in kinds if issubclass(kind, float | np.floating)}
    if kinds & absent or floats:
        flags = [type(x) not in absent and (type(x) not in floats or x == x) for x in items]
        if not all(flags):
            return _of_objects(list(itertools.compress(items, flags))).among(np.array(flags))
    if arrays := {kind for kind in kinds if _is_array(kind)}:
        return _of_arrays(items, arrays)
    if not any(map(_is_list, kinds)):
        return Column.flat(np.fromiter(items, object, len(items)))
    if not all(map(_is_list, kinds)):
        raise TypeError("it has lists beside single values. Make each of them a list.")
    lengths = np.fromiter(map(len, items), np.intp, len(items))
    return _of_objects(list(itertools.chain.from_iterable(items))).in_lists(lengths)


def _of_one_kind(items: Sequence[Any]) -> np.ndarray | Texts | None:
    """Reads all strings or all integers without a pass over types. Returns None for any other."""
    with contextlib.suppress(TypeError, OverflowError, struct.error):
        if isinstance(items[0], str):
            return Texts.of(items)
        if type(items[0]) is int:
            # Python converts to `ssize_t` quicker than to `long long`.
            values = np.frombuffer(struct.pack(f"{len(items)}n", *items), np.intp)
            small = np.flatnonzero(values.view(np.uintp) < 2).tolist()  # They may be booleans.
            return None if bool in {type(items[i]) for i in small} else values
    return None


def _of_arrays(items: Sequence[Any], kinds: set[type]) -> Column:
    """Reads a list of which some items are arrays, such as a ragged list of tensors."""
    arrays = [x if type(x) not in kinds else _as_item(x) for x in items]
    types = {(x.dtype, x.ndim) if type(x) is np.ndarray else None for x in arrays}
    if len(types) == 1 and (only := types.pop()) and only[1] == 1:
        lengths = np.fromiter(map(len, arrays), np.intp, len(arrays))
        return _of_array(np.concatenate(arrays)).in_lists(lengths)
    # Each keeps its own type, so that a float32 does not pass for one of Python's floats.
    return _of_objects([list(x) if isinstance(x, np.ndarray) else x for x in arrays])


def _as_item(array: Any) -> Any:
    if _is_pandas(array) or _arrow.is_arrow(array):  # NumPy would hide or misread their gaps.
        return array.to_pylist() if hasattr(array, "to_pylist") else list(array)
    array = array if isinstance(array, np.ndarray) else as_numpy(array)
    return array if array.ndim else array[()]


def is_integer_type(kind: type) -> bool:
    return issubclass(kind, Integral) and not issubclass(kind, bool | np.timedelta64)


def _is_array(kind: type) -> bool:
    return hasattr(kind, "__array__") and not issubclass(kind, np.generic)


def _is_list(kind: type) -> bool:
    return issubclass(kind, list | tuple | range)
