"""Reading and filling split or packed tables by their ids, one piece at a time."""

import math
from typing import Any

import jax
import numpy as np

from jaxkv.distributed.streams import Box, Buffer, DeviceStream, Holding, boxes
from jaxkv.tables import RowLayout

from ._packing import Packing


class ShardStream(DeviceStream):
    """The stored array of a `Shards`, read and filled in the order of the table's ids."""

    def __init__(
        self, stored: Any, shape: tuple[int, ...], layout: RowLayout, packing: Packing | None
    ) -> None:
        super().__init__(stored, shape)
        self._layout, self._packing = layout, packing

    def holdings(self, device: jax.Device | None, stored: Box) -> list[Holding]:
        size = max(self.stored.shape[0] // self._layout.num_shards, 1)
        rest = boxes.whole(self.shape[1:])
        return [
            Holding(device, (self._layout.ids_of(start // size), *rest), start - stored[0].start)
            for start in stored[0][::size]
        ]

    def get(self, buffer: Buffer, holding: Holding, box: Box) -> np.ndarray:
        if self._packing is None:
            return super().get(buffer, holding, box)
        lines, elements = _place(self._packing, holding, box)
        rows = _rows_in(self._packing, buffer[lines])
        return rows.reshape(-1)[elements].reshape(boxes.shape_of(box))

    def put(self, buffer: Buffer, holding: Holding, box: Box, values: np.ndarray) -> None:
        if self._packing is None:
            return super().put(buffer, holding, box, values)
        lines, elements = _place(self._packing, holding, box)
        block = np.array(buffer[lines])  # Its first and last lines may hold other rows too.
        rows = _rows_in(self._packing, block)
        flat = rows.reshape(-1)
        flat[elements] = values.reshape(-1)
        rows[:] = flat.reshape(rows.shape)
        buffer[lines] = block


def _place(packing: Packing, holding: Holding, box: Box) -> tuple[Box, slice]:
    """The lines that hold some consecutive elements, and their place among those lines' rows."""
    first = int(np.ravel_multi_index([axis.start for axis in box], packing.shard_shape))
    count, per_line = math.prod(boxes.shape_of(box)), packing.width * packing.slots.num_shards
    start, stop = first // per_line, -(-(first + count) // per_line)
    lines = boxes.of_rows(holding.start + start, holding.start + stop, packing.lines_shape(1))
    return lines, slice(first % per_line, first % per_line + count)


def _rows_in(packing: Packing, lines: np.ndarray) -> np.ndarray:
    return lines.reshape(-1, packing.slot_width)[:, : packing.width]
