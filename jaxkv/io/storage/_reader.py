"""Reading the arrays of a checkpoint of any format."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxkv.distributed import Box, boxes

from . import _format_1, _zarr
from ._index import DamagedCheckpointError, Index
from ._source import Source


class Reader:
    """With `goes_on`, what cannot be read is zeros, since other workers wait for these rows.

    Attributes:
        failure: The first error that was put off so.
    """

    def __init__(self, path: Path, index: Index, goes_on: bool) -> None:
        self.index, self._goes_on = index, goes_on
        self.failure: Exception | None = None
        self._arrays = (_format_1.Stream if index.version == 1 else _zarr.Arrays)(path, index)

    def source(self, name: str) -> Source:
        entry = self.index.arrays[name]
        piece = entry.piece or boxes.piece_shape(entry.shape, entry.stored_dtype.itemsize)
        return Source(entry.shape, entry.stored_dtype, piece, functools.partial(self._read, name))

    def _read(self, name: str, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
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
