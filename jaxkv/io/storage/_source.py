"""A saved array, as a restore reads it."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxkv.distributed import Box, Read, boxes


@dataclasses.dataclass(frozen=True)
class Source:
    """It reads only what is asked for, and verifies that.

    Attributes:
        piece: The shape of the boxes that are quickest to read.
        read: Yields the values of some boxes, each of consecutive elements.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    piece: tuple[int, ...]
    read: Read

    def pieces(self) -> list[Box]:
        return boxes.pieces(self.shape, self.piece)

    def chunks(self) -> Iterator[np.ndarray]:
        """The array a few whole rows at a time."""
        if not self.shape or 0 in self.shape:
            return iter([self.whole()])
        rows = boxes.pieces(self.shape, (self.piece[0], *self.shape[1:]))
        return boxes.recut(self.read(self.pieces()), rows)

    def whole(self) -> np.ndarray:
        array, pieces = np.empty(self.shape, self.dtype), self.pieces()
        for box, values in zip(pieces, self.read(pieces), strict=True):
            array[boxes.index_of(box)] = values
        return array
