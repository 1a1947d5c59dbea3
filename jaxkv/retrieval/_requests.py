"""From a user's ids to positions among the rows that are searched, and back."""

import contextlib
from collections.abc import Iterable, Iterator, KeysView, Mapping, Set, Sized
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkv.batches import INTEGERS, Column, Keys, named_error, read_column
from jaxkv.core import check_count
from jaxkv.core.tracing import is_tracing
from jaxkv.distributed import Alone, ProcessGroup
from jaxkv.kernels.reference import PADDING_KEY
from jaxkv.keys import Record, column_keys, key_numbers

from ._search import Search, block_size
from ._tables import Ids, Rows

_PADDING = key_numbers(PADDING_KEY)
_LISTS_AT_ONCE = 64


def top_k(
    table: Rows,
    ids: Ids | None,
    queries: Any,
    k: int,
    candidates: Any,
    exclude: Any,
    group: ProcessGroup | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """As `ExportedModel.top_k`. The workers of `group` read together, each for its own request."""
    if is_tracing():
        raise TypeError("Call `top_k` outside `jit`. It compiles its own programs.")
    check_count("k", k, least=1)
    made: list[_Request] = []

    def prepare() -> list[int]:
        made.append(own := _Request(table, ids, queries, candidates, exclude))
        return [own.count, len(own.queries)]

    asked = {"the table": table.label, "candidates": "none" if candidates is None else "given"}
    sizes = (group or Alone()).together("top_k", prepare, asked).values()
    [request], (most_rows, most_queries) = made, map(max, zip(*sizes, strict=True))
    size = block_size(most_rows, most_queries, table.type.shape[1])

    def scan() -> tuple[np.ndarray, np.ndarray]:
        search = Search(request.queries, min(k, request.count), request.excluded, table.decode)
        for start in range(0, most_rows, size):
            block = table.read(request.rows_at(start, size))
            search.add(block, range(start, min(start + size, request.count)))
        return search.result(table.label)

    positions, scores = table.guard(scan)  # Only this may repeat: a user's iterator is read once.
    padding = (0, 0), (0, k - scores.shape[1])
    positions = np.pad(positions, padding, constant_values=-1)
    return request.ids_at(positions), np.pad(scores, padding, constant_values=-np.inf)


class _Request:
    """What one call asks for. A *position* counts the rows that are searched, in their order.

    Attributes:
        count: How many rows are searched.
        excluded: The numbers of some queries, and for each a position that it must not get.
    """

    def __init__(
        self, table: Rows, ids: Ids | None, queries: Any, candidates: Any, exclude: Any
    ) -> None:
        self._table, self._ids, self.queries = table, ids, _checked_queries(queries, table)
        self._rows: np.ndarray | None = None
        self.count = min(ids.size, table.type.shape[0]) if ids else table.type.shape[0]
        if candidates is not None:
            self._choose_among(candidates)
        elif ids and ids.size and ids.record.kind != INTEGERS:
            known = "are text" if ids.record.kinds else "are not recorded to be integers"
            raise ValueError(
                f"The ids of {table.label!r} {known}, and a key does not give its text back. Pass "
                "the ids to choose among as `candidates`."
            )
        self.excluded = (np.zeros(0, int),) * 2 if exclude is None else self._pairs(exclude)

    def rows_at(self, start: int, size: int) -> range | np.ndarray:
        """The rows of `size` positions. Those past the last repeat it."""
        if self._rows is None and start + size <= self.count:
            return range(start, start + size)
        positions = np.arange(start, start + size).clip(max=max(self.count - 1, 0))
        has_own = self._rows is not None and self.count
        return (self._rows[positions] if has_own else positions).astype(np.int32)  # type: ignore[index]

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        if self._rows is not None:
            return self._values[positions]
        if self._ids is not None:
            is_found = positions >= 0
            positions[is_found] = self._ids.keys_at(positions[is_found]).view(np.int64)
        return positions

    def _choose_among(self, candidates: Any) -> None:
        if isinstance(candidates, Keys):
            raise TypeError("`candidates` takes the raw ids that top_k is to give, not their keys.")
        with _naming("candidates"):
            given = read_column(candidates := _listed(candidates))
        keys = self._keys(given, "candidates")
        if keys.ndim != 2:
            raise ValueError(
                f"`candidates` is one vector of ids for all queries, but has the shape "
                f"{keys.shape[:-1]}. To score other items for each query, use `apply`."
            )
        rows, firsts = np.unique(self._rows_of(numbers := key_numbers(keys.array)), True)
        self._sorted_rows, firsts = rows[rows >= 0], firsts[rows >= 0]
        order = np.argsort(firsts)
        self._rows, self._positions = self._sorted_rows[order], order.argsort()
        self.count = len(order)
        if (keys.kinds or self._record.kinds) - {INTEGERS}:
            self._values = _ending_in(np.asarray(candidates, object)[firsts[order]], None)
        else:
            self._values = _as_given(numbers[firsts[order]], given)

    def _pairs(self, exclude: Any) -> tuple[np.ndarray, np.ndarray]:
        queries, numbers = [np.zeros(0, int)], [np.zeros(0, np.uint64)]
        exclude = _listed(exclude)
        is_sequence = isinstance(exclude, Sized) and not isinstance(exclude, Mapping)
        if not is_sequence or len(exclude) != len(self.queries):
            raise self._not_lists()
        # Lists are padded to the longest as they are read, so only a few are read at once.
        for start in range(0, len(exclude), _LISTS_AT_ONCE):
            lists = exclude[start : start + _LISTS_AT_ONCE]
            if isinstance(lists, list | tuple) or getattr(lists, "dtype", None) == np.object_:
                lists = [_listed(own) for own in lists]
            if (own := key_numbers(self._keys(lists, "exclude").array)).ndim != 2:
                raise self._not_lists()
            queries.append(start + np.nonzero(own != _PADDING)[0])
            numbers.append(own[own != _PADDING])
        found = self._rows_of(np.concatenate(numbers))
        if self._rows is not None:
            at = self._sorted_rows.searchsorted(found)
            is_candidate = _ending_in(self._sorted_rows, -1)[at] == found
            found = np.where(is_candidate, _ending_in(self._positions, -1)[at], -1)
        return np.concatenate(queries)[found >= 0], found[found >= 0].astype(np.int64)

    def _not_lists(self) -> ValueError:
        return ValueError(
            f"`exclude` takes a list of ids for each of the {len(self.queries)} queries. To leave "
            "the same ones out of all, pass `[ids] * len(queries)`."
        )

    @property
    def _record(self) -> Record:
        return self._ids.record if self._ids else Record()

    def _keys(self, values: Any, name: str) -> Keys:
        with _naming(name):
            keys = column_keys(values, self._record)
        if self._ids is None and keys.kinds - {INTEGERS}:
            raise TypeError(
                f"`{name}` holds text, but {self._table.label!r} has no vocabulary, so its ids are "
                "row numbers. If it is hashed, pass what `jaxkv.hash_ids` gives."
            )
        return keys

    def _rows_of(self, keys: np.ndarray) -> np.ndarray:
        rows = self._ids.rows_of(keys) if self._ids else keys.view(np.int64)
        return np.where((rows >= 0) & (rows < self._table.type.shape[0]), rows, -1)


@contextlib.contextmanager
def _naming(argument: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise named_error(error, f"In `{argument}`") from None


def _ending_in(values: np.ndarray, last: object) -> np.ndarray:
    return np.concatenate([values, np.array([last], values.dtype)])


def _as_given(keys: np.ndarray, given: Column) -> np.ndarray:
    """Integer ids from their keys, followed by -1. Only the given ones tell -2 from 2**64 - 2."""
    if (dtype := getattr(given.values, "dtype", None)) == np.object_:
        by_key = {int(value) % 2**64: value for value in given.values.tolist()}  # type: ignore[union-attr]
        return np.array([*map(by_key.get, keys.tolist()), -1], object)
    return _ending_in(keys.view(np.int64), -1).view(np.uint64 if dtype == np.uint64 else np.int64)


def _listed(ids: Any) -> Any:
    """A list of what cannot be indexed. A set has no order that lasts, so it is given one."""
    if isinstance(ids, Set) and not isinstance(ids, KeysView):
        return sorted(ids, key=repr)
    return list(ids) if isinstance(ids, Iterable) and not hasattr(ids, "__getitem__") else ids


def _checked_queries(queries: Any, table: Rows) -> np.ndarray:
    array, width = np.asarray(queries), table.type.shape[1]
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"
    if not is_real or array.ndim != 2 or array.shape[1] != width:
        found = "a dict" if isinstance(queries, Mapping) else f"{array.dtype}{list(array.shape)}"
        raise ValueError(
            f"The queries for {table.label!r} must be numbers of the shape (n, {width}), but are "
            f"{found}. Make them with `apply`, and give a single one as `query[None]`."
        )
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    if len(bad := np.flatnonzero(~np.isfinite(array).all(1))):
        raise ValueError(f"Query {bad[0]} has a number that is not finite, so it ranks nothing.")
    return array
