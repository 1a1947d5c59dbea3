"""A checkpoint's files: their formats, and replacing them atomically on any file system."""

from ._directory import check_replaceable, has_checkpoint
from ._index import ArrayEntry, CheckpointIndex, DamagedCheckpointError, exists, read_index
from ._reader import CheckpointReader
from ._transfers import fetched, uploading
from ._workers import read_together, write_together
from ._zarr import Writer, local_path
