"""A checkpoint's files: their formats, and replacing them atomically on a disk or in a bucket."""

from ._index import ArrayEntry, CheckpointIndex, DamagedCheckpointError, exists, read_index
from ._locate import locate
from ._location import Location
from ._reader import CheckpointReader
from ._transfers import fetched, uploading
from ._urls import Url
from ._workers import read_together, write_together
from ._zarr import Writer
