"""How a directory's keys lie in one vector of int32 *words*.

First comes a *head* for each bucket of hashes, and then an *entry* of five words for each row. A
head, and an entry's `NEXT`, hold the position of an entry, or 0 at the end of a chain. Chains never
overflow, and a key is next to its scores, so finding and counting it takes two reads of memory.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv.core import mix32

LOW, HIGH, NEXT, SEEN, COUNT = range(FIELDS := 5)
MOST_ROWS = 2**28  # So that positions fit in int32.
MOST = 2**31 - 1
PADDING_KEY = np.array([0x7F4A7C15, 0xD1B54A32], np.uint32)
SAMPLES_PER_KEY, LEAST_SAMPLES = 5, 1024
FORGET = -1
"""As a count in a plan, makes a key as good as unseen, and so the first to be evicted."""


class Plan(NamedTuple):
    """What a batch would change. Each vector has a number for each of its keys.

    Attributes:
        rows: The key's row, or -1.
        is_new: Whether the key gets that row in this batch.
        counts: Where a key first occurs, how often it has been seen, with this batch. Elsewhere 0.
        fresh: The positions where the keys that get a row first occur, padded with the key count.
        tally: How many distinct keys are admitted, evicted and refused.
    """

    rows: jax.Array
    is_new: jax.Array
    counts: jax.Array
    fresh: jax.Array
    tally: jax.Array


@dataclasses.dataclass(frozen=True)
class Slots:
    """Computes positions in the words of a directory with `capacity` rows.

    The methods take NumPy and JAX arrays alike.
    """

    capacity: int

    @property
    def buckets(self) -> int:
        return 2 ** (2 * self.capacity - 1).bit_length()

    @property
    def num_words(self) -> int:
        return self.buckets + FIELDS * self.capacity

    @property
    def numbers(self) -> tuple[int, ...]:
        """The settings that are passed to the directory's kernels."""
        return self.capacity, self.buckets, *PADDING_KEY.tolist(), SAMPLES_PER_KEY, LEAST_SAMPLES

    def head_of(self, low: Any, high: Any) -> Any:
        hashes = mix32(
            low.astype(np.uint32) ^ mix32(high.astype(np.uint32) + np.uint32(0x9E3779B9))
        )
        return (hashes & np.uint32(self.buckets - 1)).astype(np.int32)

    def entry_of(self, rows: Any) -> Any:
        return self.buckets + FIELDS * rows

    def row_of(self, entries: Any) -> Any:
        return (entries - self.buckets) // FIELDS

    def most_samples(self, num_keys: int) -> int:
        return min(self.capacity, SAMPLES_PER_KEY * num_keys + LEAST_SAMPLES)
