"""From a batch as a user brings it to a tree of arrays."""

import contextlib
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from numbers import Number
from typing import Any

import jax
import numpy as np

from jaxkv.core import PyTree, flatten_with_path
from jaxkv.kernels.reference import Texts
from jaxkv.sparse import refuse_masked, refuse_wide_integers

from ._column import Column
from ._containers import as_numpy, is_column, is_dense, opened, read_column
from ._keys import Keys

KeyPath = tuple[Any, ...]

MISSING_ID_ADVICE = (
    "Give the column a vocabulary, or fill in -1 and read with `jaxkv.lookup`, for which that is "
    "padding; `table[-1]` is the last row."
)
_ARRAYS = np.ndarray, Keys, jax.Array


def read_batch(
    batch: PyTree,
    id_columns: Container[Hashable] = (),
    read_ids: Callable[[Any, Any], Any] | None = None,
) -> PyTree:
    """A batch with dicts for its tables, and with arrays of NumPy or JAX for their columns.

    Args:
        batch: A tree of columns and tables. If it needs no change, it is returned itself.
        id_columns: The names, at any depth, of the columns that hold raw ids.
        read_ids: Takes such a name and its column, and gives what replaces that.
    """
    paths: dict[Any, KeyPath] = {}

    def read(path: KeyPath, value: Any) -> Any:
        if read_ids is None or (name := column_name(path)) not in id_columns:
            return _as_array(value, path)
        if paths.setdefault(name, path) != path:
            raise ValueError(
                f"the name {name!r} also stands at {_spelt(paths[name])}, so it is not clear "
                "which column its vocabulary is for. Rename one, and list both if they share it."
            )
        return read_ids(name, value)

    return _mapped(read, batch, (), id_columns)


def stand_in_batch(batch: PyTree, id_columns: Container[Hashable]) -> PyTree:
    """As `read_batch`, for code that only traces. Row 0 stands for whatever must be a raw id."""

    def read(path: KeyPath, value: Any) -> Any:
        is_listed = column_name(path) in id_columns
        if isinstance(value, Keys):
            return np.zeros(value.shape[:-1], np.int32)
        if isinstance(value, jax.Array) or not (is_listed or is_column(value)):
            return value
        column = read_column(value)
        is_text = isinstance(column.values, Texts)
        if is_listed or is_text or column.values.dtype.kind in "iuO":  # type: ignore[union-attr]
            with contextlib.suppress(TypeError, ValueError):
                if not is_listed and column.is_given is None:
                    return _as_array(value, path)
            return np.zeros(column.shape, np.int32)
        return _as_array(value, path)

    return _mapped(read, batch, (), id_columns)


def column_name(path: KeyPath) -> Any:
    """The key or field under which a column stands, or None."""
    last = path[-1] if path else None
    if isinstance(last, jax.tree_util.DictKey):
        return last.key
    return last.name if isinstance(last, jax.tree_util.GetAttrKey) else None


def named_error(error: Exception, subject: str) -> Exception:
    """Returns an error from reading a column, with the column's name put before its message."""
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{subject}: {error}")


@contextlib.contextmanager
def explaining_gaps(batch: PyTree) -> Iterator[None]:
    """Adds a note to a `TypeError` if missing values have made floats of a column of the batch."""
    try:
        yield
    except TypeError as error:
        for path, leaf in jax.tree.leaves_with_path(batch):
            if isinstance(leaf, np.ndarray) and leaf.dtype == np.float64 and np.isnan(leaf).any():
                error.add_note(
                    f"{_spelt(path)} has missing values, so it came as floats with NaN. Are they "
                    f"ids? {MISSING_ID_ADVICE}"
                )
        raise


def _mapped(
    read: Callable[[KeyPath, Any], Any], tree: PyTree, root: KeyPath, ids: Container[Hashable]
) -> PyTree:
    def is_leaf(path: KeyPath, node: object) -> bool:
        if column_name((*root, *path)) in ids:
            return not isinstance(node, Mapping)
        return isinstance(node, Keys) or (type(node) is list and _holds_values(node))

    pairs, structure = flatten_with_path(tree, is_leaf, is_leaf_takes_path=True)
    leaves = [_read_leaf(read, leaf, (*root, *path), ids) for path, leaf in pairs]
    is_same = all(new is old for new, (_, old) in zip(leaves, pairs, strict=True))
    return tree if is_same else structure.unflatten(leaves)


def _read_leaf(
    read: Callable[[KeyPath, Any], Any], leaf: Any, path: KeyPath, ids: Container[Hashable]
) -> Any:
    try:
        leaf = leaf if isinstance(leaf, _ARRAYS) else opened(leaf)
        if not isinstance(leaf, dict):
            return read(path, leaf)
    except (TypeError, ValueError) as error:
        is_named = str(error).startswith(_spelt(path))
        raise (error if is_named else named_error(error, f"In {_spelt(path)}")) from None
    return _mapped(read, leaf, path, ids)


def _holds_values(items: list[object]) -> bool:
    """Whether a list is a column, of numbers or strings at any depth, and not a tree of arrays."""
    pending = [iter(items)]
    has_items = False
    while pending:
        for item in pending[-1]:
            has_items = True
            if isinstance(item, list):
                pending.append(iter(item))
                break
            if item is not None:
                return isinstance(item, Number | str | bytes | np.generic)
        else:
            pending.pop()
    return has_items


def _as_array(value: Any, path: KeyPath) -> Any:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct | Keys):
        return value
    name = _spelt(path)
    refuse_masked(value, name)
    # A copy, since the caller may refill it before the step has run.
    array = np.array(as_numpy(value) if is_dense(value) else _filled(read_column(value)))
    if array.dtype.kind in "iu":
        refuse_wide_integers(array, name)
    elif array.dtype.kind in "OSUTMm":
        first = array.flat[0] if array.dtype == object and array.size else None
        raise _not_numbers(f"dtype {array.dtype}" if first is None else f"a {type(first).__name__}")
    return array


def _filled(column: Column) -> np.ndarray:
    """A column as an array. Gaps become NaN, as in pandas, whatever the container."""
    values = column.values
    if isinstance(values, Texts):
        raise _not_numbers("text")
    if values.dtype == object and all(isinstance(x, Number) for x in values):
        values = np.array(values.tolist())
    if column.is_given is None or values.dtype.kind not in "biuf":
        return column.filled(values, None)
    if values.dtype.kind != "f" and not column.is_missing:
        raise ValueError(
            "its lists of integers have different lengths. If they are ids, give the column a "
            "vocabulary, or pad them with -1. If they are weights, make them floats."
        )
    return column.filled(values if values.dtype.kind == "f" else values.astype(float), np.nan)


def _not_numbers(what: str) -> TypeError:
    return TypeError(
        f"it has {what}, which JAX cannot hold. Map ids to rows with `vocabularies` or "
        "`jaxkv.hash_ids`, and convert or leave out any other such column."
    )


def _spelt(path: KeyPath) -> str:
    return f"batch{jax.tree_util.keystr(path)}"
