"""Reading the arrays of a checkpoint of any format."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxkv.core import Shape
from jaxkv.distributed.streams import ArrayStream, Box, boxes

from . import _format_1, _zarr
from ._index import DamagedCheckpointError, Index


class Reader:
    """With `goes_on`, what cannot be read is zeros, since other workers wait for these rows.

    Attributes:
        failure: The first error that was put off so.
    """

    def __init__(self, path: Path, index: Index, goes_on: bool) -> None:
        self.index, self._goes_on = index, goes_on
        self.failure: Exception | None = None
        self._arrays = (_format_1.Stream if index.version == 1 else _zarr.Arrays)(path, index)

    def stream(self, name: str) -> ArrayStream:
        return _SavedArray(self, name)

    def read(self, name: str, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        done = 0
        try:
            for values in () if self.failure else self._arrays.read(name, pieces):
                done += 1
                yield values
        except (DamagedCheckpointError, OSError) as error:
            if not self._goes_on:
                raise
            self.failure = error
        for box in itertools.islice(pieces, done, None):
            yield np.zeros(boxes.shape_of(box), self.index.arrays[name].stored_dtype)


class _SavedArray(ArrayStream):
    """An array of a checkpoint. Only the pieces that are asked for are read and verified."""

    is_slow = True

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader, self._name, self._entry = reader, name, reader.index.arrays[name]
        self.shape, self.dtype = self._entry.shape, self._entry.stored_dtype

    @property
    def piece_shape(self) -> Shape:
        return self._entry.piece or super().piece_shape

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        return self._reader.read(self._name, pieces)
