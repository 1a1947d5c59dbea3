"""The 64-bit digest of a text, on the host. Trained tables depend on it: never change it."""

from collections.abc import Sequence

import numpy as np

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_WORD_BYTES = 8
_MASK_OF_FIRST_BYTES = np.array([256**count - 1 for count in range(_WORD_BYTES + 1)], np.uint64)


def mix64(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def digest_texts(
    buffers: Sequence[np.ndarray],
    homes: np.ndarray | None,
    starts: np.ndarray,
    lengths: np.ndarray,
    seed: int,
) -> np.ndarray:
    """The digest of `buffers[homes[i]][starts[i]:][:lengths[i]]` for each `i`."""
    if homes is None:
        return _digests(buffers[0], starts, lengths, seed)
    digests = np.empty(len(starts), np.uint64)
    for home in np.unique(homes):
        own = homes == home
        digests[own] = _digests(buffers[home], starts[own], lengths[own], seed)
    return digests


def _digests(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray, seed: int) -> np.ndarray:
    """The words of all texts lie end to end, so one long text does not pad the others."""
    counts = -(-lengths // _WORD_BYTES)
    bounds = np.concatenate([[0], np.cumsum(counts)])
    owners = np.repeat(np.arange(len(counts)), counts)
    positions = np.arange(bounds[-1]) - bounds[owners]
    offsets = starts[owners] + _WORD_BYTES * positions

    # A buffer may be a whole dataset's, so it is not copied. Its last words are read from before.
    data = np.pad(data, (0, _WORD_BYTES)) if len(data) < _WORD_BYTES else data
    word_at = np.ndarray(len(data) - _WORD_BYTES + 1, "<u8", buffer=data, strides=(1,))
    earlier = np.minimum(offsets, len(word_at) - 1)
    sizes = np.minimum(lengths[owners] - _WORD_BYTES * positions, _WORD_BYTES)
    words = word_at[earlier] >> (8 * (offsets - earlier)).astype(np.uint64)
    words &= _MASK_OF_FIRST_BYTES[sizes]

    steps = np.arange(int(counts.max(initial=0)) + 1, dtype=np.uint64)
    keys = mix64(np.uint64(seed) + steps * GOLDEN_RATIO)
    running_sum = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(mix64(words ^ keys[positions + 1]) * (words != 0), out=running_sum[1:])
    return keys[:1] + np.diff(running_sum[bounds])
