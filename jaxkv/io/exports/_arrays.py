"""Reading the arrays that are exported, a few rows at a time."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkv.core import Shape, as_bytes
from jaxkv.distributed.streams import ArrayStream, Box, RowStream, boxes, stream_of, to_host
from jaxkv.io.model_file import Layout
from jaxkv.sparse import TableView

Chunk = tuple[range, np.ndarray]
"""Some consecutive rows, and their values."""


def type_of(leaf: Any) -> tuple[Shape, np.dtype]:
    like = leaf.type if isinstance(leaf, TableView) else leaf
    dtype = like.dtype.newbyteorder("=") if isinstance(like, np.ndarray) else like.dtype
    return tuple(like.shape), dtype


def pieces_of(layout: Layout) -> list[tuple[range, Box]]:
    """Cuts an array into runs of whole rows. The cuts follow its shape alone, to reuse programs."""
    shape, row_shape, start, found = layout.shape, layout.row_shape, 0, []
    if 0 in shape:
        return []
    piece = boxes.piece_shape(
        shape[: layout.row_axes], layout.dtype.itemsize * math.prod(row_shape)
    )
    for box in boxes.pieces(shape, (*piece, *row_shape)):
        count = math.prod(boxes.shape_of(box[: layout.row_axes]))
        found.append((range(start, start := start + count), box))
    return found


def stored_chunks(leaf: Any, layout: Layout) -> Iterator[Chunk]:
    """Yields the rows that the layout stores, in order."""
    pieces = [piece for piece in pieces_of(layout) if layout.stored_among(piece[0])]
    chunks = stream_for(leaf).read([box for _, box in pieces])
    for (rows, _), values in zip(pieces, chunks, strict=True):
        values = np.reshape(values, (len(rows), *layout.row_shape))
        for run in layout.stored_among(rows):
            yield run, values[run.start - rows.start : run.stop - rows.start]


def differing(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The numbers of the rows that differ in any bit. There may be one other for all."""
    word = f"u{math.gcd(rows[:1].nbytes, 8)}"
    ours, theirs = (as_bytes(x).view(word).reshape(len(x), -1) for x in (rows, others))
    is_different = np.zeros(len(rows), bool)
    is_different[np.flatnonzero(ours != theirs) // ours.shape[1]] = True  # `any` is far slower.
    return np.flatnonzero(is_different)


def stream_for(leaf: Any) -> ArrayStream:
    if not isinstance(leaf, TableView):
        return stream_of(leaf)
    return RowStream(leaf.type, lambda rows: to_host(leaf.rows(jnp.arange(rows.start, rows.stop))))
