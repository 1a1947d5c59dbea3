"""The 64-bit digest of a text, on the host. Trained tables depend on it: never change it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_WORD_BYTES = 8
_MASK_OF_FIRST_BYTES = np.array([256**count - 1 for count in range(_WORD_BYTES + 1)], np.uint64)


@dataclasses.dataclass(frozen=True)
class Texts:
    """Strings in their original buffers. Text `i` is `lengths[i]` bytes from `starts[i]`.

    Attributes:
        homes: The number of each text's buffer, or None if there is only one.
    """

    buffers: Sequence[np.ndarray]
    starts: np.ndarray
    lengths: np.ndarray
    homes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.starts)

    @classmethod
    def of(cls, items: Sequence[Any]) -> Self:
        """Packs a list of `str`, or a list of `bytes`, into one buffer."""
        is_bytes = isinstance(items[0], bytes)
        joined = b"\0".join(items) if is_bytes else _encoded("\0".join(items))
        data = np.frombuffer(joined + b"\0", np.uint8)
        if len(ends := np.flatnonzero(data == 0)) > len(items):  # Some have a NUL of their own.
            ends = np.cumsum([len(x if is_bytes else _encoded(x)) + 1 for x in items]) - 1
        starts = np.concatenate([[0], ends[:-1] + 1])
        return cls([data], starts, ends - starts)

    @classmethod
    def of_equal_length(cls, data: np.ndarray, count: int, length: int) -> Self:
        return cls([data], np.arange(count) * length, np.full(count, length))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        buffers: list[np.ndarray] = []
        homes = []
        for part in parts:
            own = np.zeros(len(part), int) if part.homes is None else part.homes
            homes.append(own + len(buffers))
            buffers += part.buffers
        starts, lengths = [x.starts for x in parts], [x.lengths for x in parts]
        return cls(buffers, *map(np.concatenate, (starts, lengths, homes)))


def mix64(x: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def digest_texts(texts: Texts, seed: int) -> np.ndarray:
    buffers, homes, starts, lengths = texts.buffers, texts.homes, texts.starts, texts.lengths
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


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
