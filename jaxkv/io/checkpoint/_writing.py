"""Cutting each leaf into pieces, and sharing those among the workers that save it."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxkv.distributed import Box, ProcessGroup, boxes
from jaxkv.io.storage import Entry, Index, Writer, write_together

from ._leaves import entry_of
from ._protocol import ChunkedLeaf, HostLeaf
from ._trees import Leaves


def write(
    path: Path, tree: Leaves, group: ProcessGroup, notes: Callable[[], Mapping[str, Any]]
) -> None:
    """Replaces the checkpoint at `path`."""
    index = Index("", {}, {})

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
    write_together(path, group, signature, size, index, write_all)


def _cut(
    name: str, leaf: HostLeaf, rank: int, workers: int
) -> tuple[Entry, Iterator[tuple[Box, np.ndarray]]]:
    """A leaf's entry in the index, and this worker's pieces. Each worker must run through them."""
    shape, scattered = tuple(leaf.shape), leaf.scattered()
    if scattered is None and not isinstance(leaf, ChunkedLeaf):
        array = leaf.to_host()
        is_declared = leaf.any_shape or array.shape == shape
        if not is_declared or array.dtype.newbyteorder("=") != leaf.dtype:
            raise ValueError(
                f"{name} declares {np.dtype(leaf.dtype)} of shape {leaf.shape}, but its to_host "
                f"returned {array.dtype} of shape {array.shape}, which it could not restore."
            )
        shape = array.shape
    piece = boxes.piece_shape(shape, np.dtype(leaf.dtype).itemsize, workers)
    entry, pieces = entry_of(leaf, shape, piece), boxes.pieces(shape, piece)
    if scattered is not None:
        return entry, scattered.shares(pieces, rank, workers)
    own = boxes.share(pieces, rank, workers)
    if isinstance(leaf, ChunkedLeaf):
        every, wanted = zip(pieces, boxes.recut(leaf.chunks(), pieces), strict=True), set(own)
        return entry, (pair for pair in every if pair[0] in wanted)
    # Copies, since the array may be a view of memory that the next step reuses.
    return entry, ((box, np.array(array[boxes.index_of(box)], array.dtype)) for box in own)
