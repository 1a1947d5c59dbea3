"""Keeping each query's best rows while blocks of a table pass by.

The device scores a block, and gives the peak of each group of a few rows. Only a group whose peak
beats a query's k-th best so far comes to the host, and after the first blocks few do.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import AnyArray

_GROUP = 32
_MOST_QUERIES = 256
_ON_HOST = {"cpu"}  # The platforms whose arrays NumPy reads without a copy.
_MOST_NUMBERS = 2**21  # In a block, and in its scores.


def block_size(num_rows: int, num_queries: int, width: int) -> int:
    """The rows to read at once. There are few sizes, since each is compiled."""
    most = _MOST_NUMBERS // max(_tile_size(num_queries), width)
    return min(_rounded_up(num_rows, _GROUP), max(most // _GROUP, 1) * _GROUP)


class Search:
    """Finds the `k` best positions for each query, but for the pairs that are `excluded`."""

    def __init__(
        self,
        queries: np.ndarray,
        k: int,
        excluded: Sequence[np.ndarray],
        decode: Callable[[Sequence[jax.Array]], jax.Array],
    ) -> None:
        self._decode, self._has_nan, (numbers, positions) = decode, False, excluded
        self._positions = np.full((len(queries), k), -1, np.int64)
        self._scores = np.full((len(queries), k), -np.inf, np.float32)
        self._started: collections.deque[Any] = collections.deque()
        # Fresh memory for each block's scores would take half as long again.
        self._spare: list[jax.Array] = []
        self._tiles, size = [], _tile_size(len(queries))
        for start in range(0, len(queries), size):
            tile, own = (
                slice(start, start + size),
                slice(*numbers.searchsorted([start, start + size])),
            )
            padded = np.pad(queries[tile], [(0, size - len(queries[tile])), (0, 0)])
            pairs = np.unique(positions[own] * _MOST_QUERIES + (numbers[own] - start))
            self._tiles.append(_Tile(padded, self._positions[tile], self._scores[tile], pairs))

    def add(self, block: Sequence[AnyArray], positions: range) -> None:
        """Takes the rows at some `positions`, followed by any number of copies of the last."""
        block = jax.device_put(block) if len(self._tiles) > 1 else block
        for tile in self._tiles if positions else ():
            shape = len(tile.queries), len(block[0]) // _GROUP, _GROUP
            spare = self._spare.pop() if self._spare else jnp.zeros(shape, jnp.float32)
            self._started.append(
                (tile, positions, *_scored(self._decode, block, tile.queries, spare))
            )
            self._finish(leaving=1)  # The device scores a block while the host picks from the last.

    def _finish(self, leaving: int) -> None:
        while len(self._started) > leaving:
            tile, positions, scores, peaks = self._started.popleft()
            peaks = np.asarray(peaks)[: len(tile.scores), : -(-len(positions) // _GROUP)]
            self._has_nan |= bool(np.isnan(peaks).any())
            tile.add(scores, peaks, positions)
            self._spare.append(scores)

    def result(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        self._finish(leaving=0)
        if self._has_nan:
            raise ValueError(f"A score is NaN, since {label!r} has a number that is not finite.")
        return self._positions, self._scores


class _Tile:
    """The queries that are scored at once, and their best so far, which it changes in place.

    Args:
        excluded: Sorted, `position * _MOST_QUERIES + query` for each pair that is left out.
    """

    def __init__(
        self, queries: np.ndarray, positions: np.ndarray, scores: np.ndarray, excluded: np.ndarray
    ) -> None:
        self.queries, self.positions, self.scores = queries, positions, scores
        self._excluded = excluded

    def add(self, scores: jax.Array, peaks: np.ndarray, positions: range) -> None:
        ends = np.array([positions.start, positions.stop]) * _MOST_QUERIES
        excluded = self._excluded[slice(*self._excluded.searchsorted(ends))]
        floors = self.scores[:, -1]  # A later row must beat this, since it loses a tie.
        if np.count_nonzero(is_high := peaks > floors[:, None]) > 2 * self.scores.size:
            floors = np.maximum(floors, self._floors_within(peaks, excluded))
            is_high = peaks > floors[:, None]
        if not len(groups := np.flatnonzero(is_high)):
            return
        queries, groups = np.divmod(groups, peaks.shape[1])
        values = _fetched(scores, queries * scores.shape[1] + groups)
        hits, within = np.divmod(found := np.flatnonzero(values > floors[queries, None]), _GROUP)
        queries, own = queries[hits], positions.start + groups[hits] * _GROUP + within
        is_kept = own < positions.stop
        if len(excluded):
            pairs = own * _MOST_QUERIES + queries
            is_kept &= excluded.take(excluded.searchsorted(pairs), mode="clip") != pairs
        self._merge(queries[is_kept], own[is_kept], values.reshape(-1)[found[is_kept]])

    def _floors_within(self, peaks: np.ndarray, excluded: np.ndarray) -> np.ndarray:
        """For each query, a score that at least `k` allowed rows of this block beat."""
        needed = self.scores.shape[1] + np.bincount(excluded % _MOST_QUERIES, minlength=len(peaks))
        ranked = np.sort(np.pad(peaks, [(0, 0), (1, 0)], constant_values=-np.inf), axis=1)
        bounds = ranked[np.arange(len(peaks)), np.maximum(ranked.shape[1] - needed, 0)]
        return np.nextafter(bounds, np.float32(-np.inf))

    def _merge(self, queries: np.ndarray, positions: np.ndarray, scores: np.ndarray) -> None:
        """Takes further rows, which are in order of their query and then of their position."""
        counts, k = np.bincount(queries), self.scores.shape[1]
        counts = counts[changed := np.flatnonzero(counts)]
        is_new = np.arange(counts.max(initial=0)) < counts[:, None]
        joined = []
        for best, new, gap in (self.scores, scores, -np.inf), (self.positions, positions, -1):
            joined.append(own := np.full((len(changed), k + is_new.shape[1]), gap, best.dtype))
            own[:, :k] = best[changed]
            own[:, k:][is_new] = new
        order = np.argsort(-joined[0], axis=1, kind="stable")[:, :k]
        for best, own in zip((self.scores, self.positions), joined, strict=True):
            best[changed] = np.take_along_axis(own, order, axis=1)


def _tile_size(num_queries: int) -> int:
    return min(_rounded_up(num_queries, 1), _MOST_QUERIES)


def _rounded_up(count: int, least: int) -> int:
    """`least` times a power of 4."""
    while least < count:
        least *= 4
    return least


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3, keep_unused=True)
def _scored(
    decode: Any, block: Sequence[jax.Array], queries: jax.Array, spare: jax.Array
) -> tuple[Any, Any]:
    rows = decode(block).astype(jnp.float32)
    # The other way round, XLA takes several times as long for a single query on a CPU.
    scores = jnp.matmul(rows, queries.T, precision="highest").T.reshape(spare.shape)
    return scores, scores.max(axis=2)


def _fetched(scores: jax.Array, groups: np.ndarray) -> np.ndarray:
    """The scores of some groups, which are counted through all queries."""
    if next(iter(scores.devices())).platform in _ON_HOST:
        return np.asarray(scores).reshape(-1, _GROUP).take(groups, axis=0)
    padded = np.zeros(_rounded_up(len(groups), 1024), np.int32)
    padded[: len(groups)] = groups
    return np.asarray(_taken(scores, padded))[: len(groups)]


@jax.jit
def _taken(scores: jax.Array, groups: jax.Array) -> jax.Array:
    return scores.reshape(-1, _GROUP).at[groups].get(mode="promise_in_bounds")
