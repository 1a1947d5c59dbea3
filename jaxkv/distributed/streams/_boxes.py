"""Rectangular parts of an array, and the pieces in which a large one travels."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxkv.distributed import chunk_bytes

Box = tuple[range, ...]
"""The indices along each axis. Only the box that a device holds may have steps."""


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def of_rows(start: int, stop: int, shape: Sequence[int]) -> Box:
    return range(start, stop), *whole(shape[1:])


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def index_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in box)


def piece_shape(shape: Sequence[int], itemsize: int, workers: int = 1) -> tuple[int, ...]:
    """Cuts an array evenly into ranges of rows. A row that is too large is cut in the same way.

    Unless the array is small, each of several `workers` can take as many pieces.
    """
    size = math.prod(shape) * itemsize
    if not size or not shape:
        return tuple(max(length, 1) for length in shape)
    if (most_rows := chunk_bytes() // (size // shape[0])) == 0:
        return 1, *piece_shape(shape[1:], itemsize)
    count = -(-shape[0] // most_rows)
    if 64 * size > chunk_bytes():
        count += -count % workers
    return -(-shape[0] // count), *shape[1:]


def pieces(shape: Sequence[int], piece: Sequence[int]) -> list[Box]:
    """All pieces of an array, in the order of its elements."""
    axes = (
        [range(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, piece, strict=True)
    )
    return list(itertools.product(*axes))


def share(boxes: Sequence[Box], rank: int, workers: int) -> Sequence[Box]:
    """One worker's share of the pieces, which are consecutive. Rank 0 has the first."""
    return boxes[-(-len(boxes) * rank // workers) : -(-len(boxes) * (rank + 1) // workers)]


def overlap(box: Box, held: Box) -> tuple[Box, Box] | None:
    """Where the elements that two boxes share are in the first, and in the second."""
    in_box, in_held = [], []
    for axis, own in zip(box, held, strict=True):
        start, stop = (
            len(range(own.start, min(own.stop, x), own.step)) for x in (axis.start, axis.stop)
        )
        if start == stop:
            return None
        in_box.append(range(own[start] - axis.start, own[stop - 1] - axis.start + 1, own.step))
        in_held.append(range(start, stop))
    return tuple(in_box), tuple(in_held)


def recut(chunks: Iterable[np.ndarray], boxes: Iterable[Box]) -> Iterator[np.ndarray]:
    """Cuts consecutive chunks of an array into other pieces. It reads the chunks to their end."""
    chunks, rest = iter(chunks), np.zeros(0)
    for box in boxes:
        parts, missing = [], math.prod(shape_of(box))
        while missing:
            while not len(rest):
                rest = next(chunks).reshape(-1)
            parts.append(rest[:missing])
            rest, missing = rest[missing:], missing - len(parts[-1])
        yield (np.concatenate(parts) if len(parts) > 1 else parts[0]).reshape(shape_of(box))
    for _ in chunks:
        pass
