"""The kinds of array that an export takes, and reading each a few rows at a time."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import Shape
from jaxkv.distributed.streams import ArrayStream, RowStream, boxes, stream_of, to_host
from jaxkv.sparse import TableView


def is_array(leaf: object) -> bool:
    kinds = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct
    return isinstance(leaf, kinds | ArrayStream | TableView)


def type_of(leaf: Any) -> tuple[Shape, np.dtype]:
    like = leaf.type if isinstance(leaf, TableView) else leaf
    dtype = like.dtype.newbyteorder("=") if isinstance(like, np.ndarray) else like.dtype
    return tuple(like.shape), dtype


def chunks_of(leaf: Any) -> Iterator[np.ndarray]:
    """Yields an array's elements in order. A table's last axis is quantized as one, so is uncut."""
    stream = _rows_of(leaf) if isinstance(leaf, TableView) else stream_of(leaf)
    shape = stream.shape
    if len(shape) < 2:
        return stream.read(stream.pieces())
    piece = boxes.piece_shape(shape[:-1], stream.dtype.itemsize * shape[-1])
    return stream.read(boxes.pieces(shape, (*piece, max(shape[-1], 1))))


def _rows_of(view: TableView) -> ArrayStream:
    return RowStream(view.type, lambda rows: to_host(view.rows(jnp.arange(rows.start, rows.stop))))
