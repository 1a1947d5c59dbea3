"""A vocabulary in an export: its keys in order, and the row of each."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxkv.batches import Keys, named_error
from jaxkv.distributed import chunk_bytes
from jaxkv.keys import Record, Vocabulary, column_keys, keys_of

from ._safetensors import MappedFile

_SAMPLES_PER_PASS = 256


def sorted_keys(vocabulary: Vocabulary, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the keys in order, with their rows. Each pass over them sorts one range of keys."""
    passes, bounds = -(-size // (chunk_bytes() // 2)), np.zeros(0, np.uint64)
    if passes > 1:
        stride = max(size // (passes * _SAMPLES_PER_PASS), 1)
        sample = np.sort(
            np.concatenate([_numbers(x)[::stride].copy() for x in keys_of(vocabulary)])
        )
        bounds = sample[np.arange(1, passes) * len(sample) // passes]
    for number in range(passes):
        keys, rows, start = [], [], 0
        for chunk in map(_numbers, keys_of(vocabulary)):
            places = np.flatnonzero(bounds.searchsorted(chunk, "right") == number)
            keys.append(chunk[places])
            rows.append((start + places).astype(np.int32))
            start += len(chunk)
        order = np.argsort(joined := np.concatenate(keys))
        yield joined[order], np.concatenate(rows)[order]


class ExportedVocabulary:
    """A vocabulary in a mapped file. It finds the rows of its keys, and admits no new ones.

    Attributes:
        num_rows: The rows of its tables.
        tables: As the `Vocabulary` was given them.
    """

    def __init__(self, file: MappedFile, described: Mapping[str, Any]) -> None:
        self._file, self._described = file, described
        self.num_rows, self.tables = described["num_rows"], described.get("tables")
        self._keys, self._rows = described["tensors"]
        self._shape = file.unverified(self._keys).shape
        self.is_empty = not self._shape[0]

    @functools.cached_property
    def _record(self) -> Record:
        if "record" in self._described:
            return Record.from_described(self._described["record"])
        # 81e6be5 wrote this. What it could not record, such as pinned rows, is taken on trust.
        has_minus_one = self._found(np.array([2**64 - 1], np.uint64))[0] >= 0
        return Record(is_pinned=True).migrated(has_minus_one)

    def find(self, ids: Any) -> np.ndarray:
        """The int32 row of each raw id or key, or -1."""
        self._file.look_for_changes()
        try:
            keys = column_keys(ids, self._record)
        except (TypeError, ValueError) as error:
            raise named_error(error, "In the ids to find") from None
        return self._found(_numbers(keys.array))

    def _found(self, wanted: np.ndarray) -> np.ndarray:
        if not self._shape[0]:
            return np.full(wanted.shape, -1, np.int32)
        # A search may pass through damaged keys. It is right if the two that it ends between are.
        after = self._file.unverified(self._keys).searchsorted(wanted)
        places = np.clip([after - 1, after], 0, self._shape[0] - 1)
        is_found = self._file.rows(self._keys, places, self._shape)[1] == wanted
        return np.where(is_found, self._file.rows(self._rows, places[1:], self._shape)[0], -1)

    def items(self) -> tuple[Keys, np.ndarray]:
        """As `Vocabulary.items`."""
        self._file.look_for_changes()
        every = slice(0, self._shape[0])
        keys, rows = (self._file.rows(x, every, self._shape) for x in (self._keys, self._rows))
        order = np.argsort(rows)
        return Keys(keys[order].view(np.uint32).reshape(-1, 2), self._record.kinds), rows[order]


def _numbers(keys: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(keys).view(np.uint64)[..., 0]
