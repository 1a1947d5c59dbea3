"""The interface of an array that travels in pieces, and its two simplest kinds."""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from jaxkv.core import Shape, Shaped

from . import _boxes as boxes
from ._boxes import Box


class ArrayStream(abc.ABC):
    """An array that may not fit on one host, and so is read and filled one piece at a time.

    A *piece* is a box whose elements are consecutive in the array: some whole rows, or a part of
    one row. If several workers hold the array together, they must all make the same calls, and
    must run each iterator to its end.

    Attributes:
        shape: The array's shape, which need not be the shape that it is stored in.
        dtype: The array's dtype.
        is_slow: Whether reading costs more than sending between workers. If so, workers who fill
            an array from this one each read a share of it, and exchange what they have read.
    """

    __slots__ = ()

    shape: Shape
    dtype: Any
    is_slow: ClassVar[bool] = False

    @abc.abstractmethod
    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        """Yields the values of each piece. Later changes to the array do not affect them."""

    def filled(self, source: "ArrayStream") -> Any:
        """Returns a new array that is kept as this one is, with the values of `source`.

        If `source` has fewer rows, the remaining ones are copied from this array.
        """
        raise TypeError(f"A {type(self).__name__} can only be read, so nothing can fill it.")

    def shares(self, pieces: Sequence[Box], workers: int) -> list[Sequence[Box]]:
        """Deals pieces out to workers, so that each piece goes to one and few have to travel."""
        return [boxes.share(pieces, rank, workers) for rank in range(workers)]

    def read_share(self, shares: Sequence[Sequence[Box]], rank: int) -> Iterator[np.ndarray]:
        """Yields the values of this worker's pieces, while each other worker reads its own."""
        return self.read(shares[rank])

    @property
    def piece_shape(self) -> Shape:
        """The shape of the pieces that are quickest to read."""
        return boxes.piece_shape(self.shape, np.dtype(self.dtype).itemsize)

    def pieces(self) -> list[Box]:
        """Cuts the whole array into pieces of that shape."""
        return boxes.pieces(self.shape, self.piece_shape)

    def whole_rows(self) -> Iterator[np.ndarray]:
        """Yields the array a few whole rows at a time. An empty one or a scalar comes at once."""
        if not self.shape or 0 in self.shape:
            return iter([self.to_host()])
        rows = boxes.pieces(self.shape, (self.piece_shape[0], *self.shape[1:]))
        return boxes.recut(self.read(self.pieces()), rows)

    def to_host(self) -> np.ndarray:
        """Returns the whole array."""
        array, pieces = np.empty(self.shape, self.dtype), self.pieces()
        for box, values in zip(pieces, self.read(pieces), strict=True):
            array[boxes.index_of(box)] = values
        return array


class HostStream(ArrayStream):
    """A NumPy array. It is read in the host's own byte order."""

    def __init__(self, array: ArrayLike) -> None:
        self._array = np.asarray(array)
        self.shape, self.dtype = self._array.shape, self._array.dtype.newbyteorder("=")

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        return (np.array(self._array[boxes.index_of(box)], self.dtype) for box in pieces)


class RowStream(ArrayStream):
    """An array whose rows a function fetches or computes.

    Args:
        like: The array's shape and dtype.
        read_rows: Returns a range of whole rows. For a scalar, it is given None.
        most_rows: A limit on the rows of a piece, for a function that needs much memory for each.
    """

    def __init__(
        self, like: Shaped, read_rows: Callable[[Any], ArrayLike], most_rows: int | None = None
    ) -> None:
        self.shape, self.dtype = tuple(like.shape), like.dtype
        self._read_rows, self._most_rows = read_rows, most_rows

    @property
    def piece_shape(self) -> Shape:
        piece = super().piece_shape
        return (min(piece[0], self._most_rows), *piece[1:]) if self._most_rows else piece

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        # A row that is larger than a piece is fetched once for all of its pieces.
        for rows, parts in itertools.groupby(pieces, lambda box: box[0] if box else None):
            values = np.asarray(self._read_rows(rows), self.dtype)
            for box in parts:
                yield values[:, *boxes.index_of(box[1:])] if box else values
