"""What is written of a vocabulary: all its keys in order, or those that have changed."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxkv.distributed import chunk_bytes

_SAMPLES_PER_PASS = 256

KeysByRow = Callable[[], Iterable[np.ndarray]]
"""Gives the `uint64` keys of the rows in use, in the rows' order and a few at a time."""


def sorted_keys(by_row: KeysByRow, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the keys in order, with their rows. Each pass over them sorts one range of keys."""
    passes, bounds = -(-size // (chunk_bytes() // 2)), np.zeros(0, np.uint64)
    if passes > 1:
        stride = max(size // (passes * _SAMPLES_PER_PASS), 1)
        sample = np.sort(np.concatenate([x[::stride].copy() for x in by_row()]))
        bounds = sample[np.arange(1, passes) * len(sample) // passes]
    for number in range(passes):
        keys, rows, start = [], [], 0
        for chunk in by_row():
            places = np.flatnonzero(bounds.searchsorted(chunk, "right") == number)
            keys.append(chunk[places])
            rows.append((start + places).astype(np.int32))
            start += len(chunk)
        order = np.argsort(joined := np.concatenate(keys))
        yield joined[order], np.concatenate(rows)[order]


def changed_keys(before: np.ndarray, chunks: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """The keys that have another row than they had, with those rows, and the keys that lost one."""
    start = 0
    keys, rows = [np.zeros(0, np.uint64)], [np.zeros(0, np.int32)]
    for chunk in chunks:
        is_new, own = np.ones(len(chunk), bool), before[start : start + len(chunk)]
        is_new[: len(own)] = chunk[: len(own)] != own
        keys.append(chunk[is_new])
        rows.append((start + np.flatnonzero(is_new)).astype(np.int32))
        start += len(chunk)
    came, taken = np.concatenate(keys), np.concatenate(rows)
    gone = np.sort(np.append(before[taken[taken < len(before)]], before[start:]))
    order = np.argsort(came)
    return {"keys": came[order], "rows": taken[order], "gone": gone}
