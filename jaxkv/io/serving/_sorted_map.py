"""An immutable map between integers, for what deltas have changed."""

import numpy as np

from jaxkv.kernels.reference import GOLDEN_RATIO

_MOST_SPARSE = 16  # A plain vector serves keys that are at most this far apart on average.
_MORE_MARK_BITS = 3


class SortedMap:
    """Maps sorted, distinct keys to values. Neither is negative.

    Its size follows the number of keys. A mark for each one's hash rules out most other keys. The
    search for the rest starts from their high bits, and so takes a few steps instead of twenty.
    """

    def __init__(self, keys: np.ndarray, values: np.ndarray) -> None:
        self.keys, self.values, self._direct = keys, values, None
        span = int(keys[-1]) + 1 if len(keys) else 0
        if span <= _MOST_SPARSE * len(keys):
            self._direct = np.full(span + 1, -1, values.dtype)
            self._direct[keys] = values
            return
        self._shift = min(span.bit_length() - len(keys).bit_length(), 8 * keys.itemsize - 1)
        counts = np.bincount((keys >> self._shift).astype(np.intp))
        self._starts, self._steps = counts.cumsum() - counts, int(counts.max() - 1).bit_length()
        self._marks = np.zeros(2 ** (len(keys).bit_length() + _MORE_MARK_BITS), bool)
        self._marks[self._marks_of(keys)] = True

    def __len__(self) -> int:
        return len(self.keys)

    def get(self, wanted: np.ndarray) -> np.ndarray:
        """The value of each wanted key, or -1."""
        if self._direct is not None:
            is_wide = wanted.dtype == np.uint64  # As an index, a large one would be negative.
            places = np.minimum(wanted, len(self._direct)).view(np.int64) if is_wide else wanted
            return self._direct.take(places, mode="clip")
        values, (which, found) = np.full(wanted.size, -1, self.values.dtype), self.found(wanted)
        values[which] = found
        return values.reshape(wanted.shape)

    def found(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the wanted keys it has, counted through all axes, and their values."""
        wanted = wanted.reshape(-1)
        if self._direct is not None:
            which = np.flatnonzero((values := self.get(wanted)) >= 0)
            return which, values[which]
        wanted = wanted[which := np.flatnonzero(self._marks.take(self._marks_of(wanted)))]
        places = self._starts.take((wanted >> self._shift).astype(np.intp), mode="clip")
        for step in reversed(range(self._steps)):
            places += (self.keys[2**step - 1 :].take(places, mode="clip") < wanted) << step
        is_found = self.keys.take(places, mode="clip") == wanted
        return which[is_found], self.values.take(places[is_found])

    def _marks_of(self, keys: np.ndarray) -> np.ndarray:
        hashes = keys.astype(np.uint64, copy=False) * GOLDEN_RATIO
        hashes >>= 65 - len(self._marks).bit_length()
        return hashes.view(np.int64)

    def with_entries(self, keys: np.ndarray, values: np.ndarray) -> "SortedMap":
        """The map with some more sorted keys, whose values replace any that they had."""
        if not len(keys):
            return self
        places, is_new = self.keys.searchsorted(keys), self.get(keys) < 0
        own = self.values.copy()
        own[places[~is_new]] = values[~is_new]
        places = places[is_new]
        return SortedMap(
            np.insert(self.keys, places, keys[is_new]), np.insert(own, places, values[is_new])
        )

    def without(self, keys: np.ndarray) -> "SortedMap":
        if not len(places := self.keys.searchsorted(keys[self.get(keys) >= 0])):
            return self
        return SortedMap(np.delete(self.keys, places), np.delete(self.values, places))
