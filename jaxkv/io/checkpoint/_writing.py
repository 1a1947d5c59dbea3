"""Cutting each leaf into pieces, and sharing those among the workers that save it."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxkv.distributed import ProcessGroup
from jaxkv.distributed.streams import Box, SavedLeaf, boxes
from jaxkv.io.storage import ArrayEntry, CheckpointIndex, Location, Writer, write_together

from ._leaves import entry_of
from ._trees import Leaves


def write(
    location: Location, tree: Leaves, group: ProcessGroup, notes: Callable[[], Mapping[str, Any]]
) -> None:
    """Replaces the checkpoint at `location`."""
    index = CheckpointIndex("", {}, {})

    def write_all(writer: Writer) -> None:
        for number, (name, leaf) in enumerate(tree.saved.items()):
            # Where the workers' copies may differ, rank 0's is saved, and never a mixture.
            workers = group.size if name in tree.shared else 1
            index.arrays[name], pieces = _cut(name, leaf, group.rank, workers)
            for box, values in pieces:
                writer.write(number, index.arrays[name], box, values)
        index.notes.update(notes())

    needed = (leaf for leaf in tree.saved.values() if not leaf.optional)
    size = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in needed)
    signature = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in tree.saved.items()}
    write_together(location, group, signature, size, index, write_all)


def _cut(
    name: str, leaf: SavedLeaf, rank: int, workers: int
) -> tuple[ArrayEntry, Iterator[tuple[Box, np.ndarray]]]:
    """A leaf's entry in the index, and this worker's pieces. Each worker must run through them."""
    stream = leaf.stream()
    shape = tuple(stream.shape)
    if not (leaf.any_shape or shape == tuple(leaf.shape)) or stream.dtype != leaf.dtype:
        raise ValueError(
            f"{name} declares {np.dtype(leaf.dtype)} of shape {leaf.shape}, but gave "
            f"{stream.dtype} of shape {shape} to save, which it could not restore."
        )
    piece = boxes.piece_shape(shape, np.dtype(leaf.dtype).itemsize, workers)
    # A leaf that the workers do not share is all rank 0's, and the others have nothing to write.
    shares = stream.shares(boxes.pieces(shape, piece), workers) + [[]] * (rank + 1 - workers)
    own = zip(shares[rank], stream.read_share(shares, rank), strict=True)
    return entry_of(leaf, shape, piece), own
