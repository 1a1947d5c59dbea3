"""The kinds of array that an export takes, and reading each a few rows at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.distributed import Scattered, boxes, chunk_bounds, to_host
from jaxkv.io.checkpoint import ChunkedLeaf
from jaxkv.sparse import TableView


@dataclasses.dataclass(frozen=True)
class ReadByRows:
    """An array whose rows must be asked for. `read` takes a range of them, or None for a scalar."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[Any], Any]


def is_array(leaf: Any) -> bool:
    kinds = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct
    return isinstance(leaf, kinds | ChunkedLeaf | TableView | ReadByRows)


def type_of(leaf: Any) -> tuple[tuple[int, ...], Any]:
    like = leaf.type if isinstance(leaf, TableView) else leaf
    dtype = like.dtype.newbyteorder("=") if isinstance(like, np.ndarray) else like.dtype
    return tuple(like.shape), dtype


def chunks_of(leaf: Any) -> Iterator[np.ndarray]:
    """Consecutive elements. The last axis of a table is never cut."""
    shape, dtype = type_of(leaf)
    if isinstance(leaf, TableView):
        view = leaf
        leaf = ReadByRows(shape, dtype, lambda rows: view.rows(jnp.arange(rows.start, rows.stop)))
    if isinstance(leaf, ReadByRows):
        ranges: Any = (range(*x) for x in chunk_bounds(leaf) if x[1]) if shape else [None]
        return (to_host(leaf.read(rows)) for rows in ranges)
    scattered = leaf.scattered() if isinstance(leaf, ChunkedLeaf) else Scattered(leaf)
    if scattered is None:
        return leaf.chunks()  # type: ignore[no-any-return]
    if not shape:
        return iter([to_host(leaf)])
    if len(shape) == 1:
        return scattered.chunks()
    piece = boxes.piece_shape(shape[:-1], dtype.itemsize * shape[-1])
    return scattered.read(boxes.pieces(shape, (*piece, max(shape[-1], 1))))
