"""Reading the arrays of a checkpoint of any format."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkv.core import Shape
from jaxkv.distributed.streams import ArrayStream, Box, boxes

from . import _format_1, _zarr
from ._index import CheckpointIndex, DamagedCheckpointError
from ._location import Location


class CheckpointReader:
    """Reads the arrays of one checkpoint.

    With `defers_errors`, what cannot be read comes as zeros, since other workers are waiting to be
    sent those rows. The caller must then look at `failure`.

    Attributes:
        failure: The first error that was deferred.
    """

    def __init__(self, location: Location, index: CheckpointIndex, defers_errors: bool) -> None:
        self.index, self._defers_errors = index, defers_errors
        self.failure: Exception | None = None
        self._arrays = (
            _format_1.Format1Arrays(location.address, index)
            if index.version == 1
            else _zarr.Arrays(location, index)
        )

    def stream(self, name: str) -> ArrayStream:
        return _SavedArray(self, name)

    def read(self, name: str, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        done = 0
        try:
            for values in () if self.failure else self._arrays.read(name, pieces):
                done += 1
                yield values
        except (DamagedCheckpointError, OSError) as error:
            if not self._defers_errors:
                raise
            self.failure = error
        for box in itertools.islice(pieces, done, None):
            yield np.zeros(boxes.shape_of(box), self.index.arrays[name].stored_dtype)


class _SavedArray(ArrayStream):
    """An array of a checkpoint. Only the pieces that are asked for are read and verified."""

    is_slow = True

    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self._reader, self._name, self._entry = reader, name, reader.index.arrays[name]
        self.shape, self.dtype = self._entry.shape, self._entry.stored_dtype

    @property
    def piece_shape(self) -> Shape:
        return self._entry.piece or super().piece_shape

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        return self._reader.read(self._name, pieces)
