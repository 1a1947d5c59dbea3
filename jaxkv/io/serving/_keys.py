"""A loaded model's vocabulary: an export's sorted keys, and those that deltas have changed."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxkv.distributed import chunk_bytes
from jaxkv.io.model_file import MappedFile
from jaxkv.keys import Record

from ._sorted_map import SortedMap


class StoredVocabulary:
    """One vocabulary of a loaded model. It never changes: a delta gives another.

    Attributes:
        num_rows: The rows of its tables.
        tables: As the `Vocabulary` was given them.
        size: The number of rows in use.
    """

    def __init__(self, file: MappedFile, described: Mapping[str, Any]) -> None:
        self._file, (self._keys, self._rows) = file, described["tensors"]
        self._shape = file.unverified(self._keys).shape
        # For a key that deltas have changed: 2 * (its row + 1), and 1 more if the file has it too.
        self._changed = SortedMap(np.zeros(0, np.uint64), np.zeros(0, np.int64))
        self._describe({"size": self._shape[0], **described})

    def _describe(self, described: Mapping[str, Any]) -> None:
        self.described = {name: x for name, x in described.items() if name != "tensors"}
        self.num_rows, self.tables = described["num_rows"], described.get("tables")
        self.size = described["size"]

    def updated(self, delta: MappedFile, described: Mapping[str, Any]) -> "StoredVocabulary":
        keys, rows, gone = map(delta.whole, described["tensors"])
        new = copy.copy(self)
        new._describe(described)
        if new.described == self.described and not len(keys):
            return self
        vars(new).pop("_record", None)
        # One that the file lacks is forgotten when it goes, or they would pile up.
        is_in_file = self._changed.get(gone) % 2 == 1
        changed = self._changed.without(gone[~is_in_file])
        changed = changed.with_entries(gone[is_in_file], np.ones(is_in_file.sum(), np.int64))
        new._changed = changed.with_entries(
            keys, 2 * (rows + np.int64(1)) + (changed.get(keys) == 1)
        )
        return new

    @functools.cached_property
    def _record(self) -> Record:
        if "record" in self.described:
            return Record.from_described(self.described["record"])
        # 81e6be5 wrote this. What it could not record, such as pinned rows, is taken on trust.
        has_minus_one = self.rows_of(np.array([2**64 - 1], np.uint64))[0] >= 0
        return Record(is_pinned=True).migrated(has_minus_one)

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """The int32 row of each `uint64` key, or -1."""
        rows = self._rows_in_file(keys)
        if len(self._changed):
            which, found = self._changed.found(keys)
            rows.put(which, (found >> 1) - 1)
        return rows

    def entries(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields keys with their rows. A row's key is the last one given for it."""
        for start in range(0, self._shape[0], step := chunk_bytes() // 8):
            own = slice(start, min(start + step, self._shape[0]))
            keys, rows = (self._file.rows(x, own, self._shape) for x in (self._keys, self._rows))
            is_in_use = slice(None) if self.size >= self._shape[0] else rows < self.size
            yield keys[is_in_use], rows[is_in_use]
        rows = (self._changed.values >> 1) - 1
        yield self._changed.keys[rows >= 0], rows[rows >= 0]

    def keys_by_row(self) -> np.ndarray:
        by_row = np.empty(self.size, np.uint64)
        for keys, rows in self.entries():
            by_row[rows] = keys
        return by_row

    def _rows_in_file(self, wanted: np.ndarray) -> np.ndarray:
        if not self._shape[0]:
            return np.full(wanted.shape, -1, np.int32)
        # A search may pass through damaged keys. It is right if the two that it ends between are.
        after = self._file.unverified(self._keys).searchsorted(wanted)
        places = np.clip([after - 1, after], 0, self._shape[0] - 1)
        is_found = self._file.rows(self._keys, places, self._shape)[1] == wanted
        return np.where(is_found, self._file.rows(self._rows, places[1:], self._shape)[0], -1)
