"""Endless batches of 64-bit ids with Zipf frequencies. Needs only NumPy."""

from collections.abc import Iterator

import numpy as np

from benchmarks.workloads import ZIPF_EXPONENT

KNOWN = "known"
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
_MORE_KEYS = 100


class RawStream:
    """The `KNOWN` stream has just the keys that fit in `rows`, and any other 100 times as many."""

    def __init__(self, rows: int, batch_size: int, kind: str) -> None:
        self._capacity, self._batch_size = rows - 1, batch_size
        self._num_keys = self._capacity * (1 if kind == KNOWN else _MORE_KEYS)
        self._rng = np.random.default_rng(0)

    def commonest(self, size: int = 2**16) -> Iterator[np.ndarray]:
        """The ids that fill a vocabulary, the rarest first."""
        ranks = np.arange(self._capacity)[::-1]
        return (_ids(ranks[start : start + size]) for start in range(0, len(ranks), size))

    def take(self, steps: int) -> np.ndarray:
        """The next batches, which never come round again."""
        power, uniform = 1 - ZIPF_EXPONENT, self._rng.random((steps, self._batch_size))
        ranks = (1 + uniform * ((self._num_keys + 1) ** power - 1)) ** (1 / power) - 1
        return _ids(np.minimum(ranks.astype(np.int64), self._num_keys - 1))


def _ids(ranks: np.ndarray) -> np.ndarray:
    return (ranks.astype(np.uint64) * _SCRAMBLE >> np.uint64(1)).astype(np.int64)
