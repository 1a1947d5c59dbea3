"""An array under another shape, as when a stack of tables is kept as one table."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxkv.core import Shape

from . import _boxes as boxes
from ._boxes import Box
from ._stream import ArrayStream


class Reshaped(ArrayStream):
    """The elements of a stream, in their order, under another shape.

    Filling it fills that stream, so the result has the shape of `array`.
    """

    def __init__(self, array: ArrayStream, shape: Shape) -> None:
        self._array, self.shape, self.dtype = array, tuple(shape), array.dtype

    @property
    def is_slow(self) -> bool:  # type: ignore[override]
        return self._array.is_slow

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        return boxes.recut(self._array.read(self._own_pieces(pieces)), pieces)

    def read_share(self, shares: Sequence[Sequence[Box]], rank: int) -> Iterator[np.ndarray]:
        own = self._array.read_share([self._own_pieces(share) for share in shares], rank)
        return boxes.recut(own, shares[rank])

    def filled(self, source: ArrayStream) -> Any:
        row = self._array.shape[1:]
        rows = math.prod(source.shape) // math.prod(row) if 0 not in row else self._array.shape[0]
        return self._array.filled(Reshaped(source, (rows, *row)))

    def _own_pieces(self, pieces: Sequence[Box]) -> list[Box]:
        """The pieces of the underlying array that hold the same elements."""
        return [part for piece in pieces for part in self._parts(piece)]

    def _parts(self, piece: Box) -> list[Box]:
        if not (size := math.prod(boxes.shape_of(piece))):
            return []
        start = int(np.ravel_multi_index([axis.start for axis in piece], self.shape))
        return _covering(start, start + size, self._array.shape)


def _covering(start: int, stop: int, shape: Shape) -> list[Box]:
    """The fewest pieces that hold a range of an array's elements."""
    if not shape:
        return [()]
    size = math.prod(shape[1:])
    first, last = -(-start // size), stop // size  # The whole rows are between these.
    edges = [start, stop] if first > last else [start, first * size, last * size, stop]
    parts: list[Box] = []
    for begin, end in itertools.pairwise(edges):
        row = begin // size
        if begin < end and begin % size == end % size == 0:
            parts.append(boxes.of_rows(row, end // size, shape))
        elif begin < end:
            inside = _covering(begin - row * size, end - row * size, shape[1:])
            parts += [(range(row, row + 1), *own) for own in inside]
    return parts
