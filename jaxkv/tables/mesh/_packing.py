"""Narrow rows side by side, in *lines* as long as a TPU's vectors.

A TPU's compiler stores a table of any other width by column, or pads each row to a line, and it
copies a table that is stored by column at every step. It keeps lines as they are.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core.tracing import Equation, jaxprs
from jaxkv.kernels import Lines
from jaxkv.kernels.reference import scatter_add
from jaxkv.sparse import as_array, merge, put_rows, take_rows
from jaxkv.tables import RowLayout, WritableView

LINE = 128


@dataclasses.dataclass(frozen=True)
class Packing:
    """How each shard's rows lie in lines. The methods take NumPy and JAX arrays alike.

    Attributes:
        shard_shape: The shape of one shard. Each starts on a new line.
    """

    shard_shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return math.prod(self.shard_shape[1:])

    @property
    def slot_width(self) -> int:
        """The width with padding: one that divides a line, or a number of whole lines."""
        width = self.width
        return 2 ** (width - 1).bit_length() if width < LINE else -(-width // LINE) * LINE

    @property
    def slots(self) -> RowLayout:
        """How rows map to the slots of lines: round-robin, as a table's rows map to shards."""
        return RowLayout(self.shard_shape[0], max(LINE // self.slot_width, 1))

    def lines_shape(self, num_shards: int) -> tuple[int, int]:
        return num_shards * self.slots.shard_rows, self.slots.num_shards * self.slot_width

    def pack(self, rows: Any) -> Any:
        """The lines of whole shards."""
        size = self.slots.num_rows
        shards = rows.reshape(len(rows) // self.shard_shape[0], size, self.width)
        gaps = (0, 0), (0, self.slots.stored_rows - size), (0, self.slot_width - self.width)
        return rows.__array_namespace__().pad(shards, gaps).reshape(self.lines_shape(len(shards)))

    def unpack(self, lines: Any) -> Any:
        """The inverse of `pack`."""
        shards = lines.reshape(-1, self.slots.stored_rows, self.slot_width)
        return shards[:, : self.slots.num_rows, : self.width].reshape(-1, *self.shard_shape[1:])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(WritableView):
    """An array of one or more shards, held in lines. Rows are read and written by whole lines."""

    lines: jax.Array
    packing: Packing = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        size, *row = self.packing.shard_shape
        return (len(self.lines) // self.packing.slots.shard_rows * size, *row)

    @property
    def dtype(self) -> np.dtype:
        return self.lines.dtype

    def like(self, value: Any) -> Any:
        return in_form(self.packing, value)

    def in_lines(self) -> Lines | None:
        """None for several shards, each of which starts on a new line."""
        is_one_shard = self.shape == self.packing.shard_shape
        return Lines(self.lines, self.shape, self.packing.slot_width) if is_one_shard else None

    def mapped(self, equation: Equation, operands: Sequence[Any]) -> list[Any]:
        lines = [
            self.like(x).lines if isinstance(x, WritableView) or jnp.ndim(x) else x
            for x in operands
        ]
        return [self.holding(result) for result in jaxprs.bind(equation, lines)]

    def whole(self) -> jax.Array:
        return self.packing.unpack(self.lines)

    def holding(self, lines: jax.Array) -> Self:
        return dataclasses.replace(self, lines=lines)

    def rows(self, ids: jax.Array) -> jax.Array:
        places, slots = self._locate(jnp.clip(ids, 0, self.shape[0] - 1))
        rows, half = take_rows(self.lines, places), self.packing.slots.num_shards // 2
        while half:  # Halving, since a TPU would pad a new axis over the slots to a line.
            left, right = jnp.split(rows, 2, axis=1)
            rows, half = jnp.where((slots & half)[:, None] > 0, right, left), half // 2
        return rows[:, : self.packing.width].reshape(len(ids), *self.shape[1:])

    def rows_of_stack(self, ids: jax.Array) -> jax.Array:
        """Single rows of a stack whose whole fields were packed, by `field * rows + row`."""
        rows, *row = self.shape[1:]
        fields, within = jnp.divmod(jnp.clip(ids, 0, self.shape[0] * rows - 1), rows)
        (places, slots), width = self._locate(fields), math.prod(row)
        starts = slots * self.packing.slot_width + within * width
        columns = starts[:, None] + jnp.arange(width, dtype=starts.dtype)[None]
        return self.lines[places[:, None], columns].reshape(len(ids), *row)

    def add(self, ids: jax.Array, rows: jax.Array) -> Self:
        places, slots = self._locate(ids)
        # Adding 0.0 would change a neighbour's -0.0.
        return self.holding(scatter_add(self.lines, places, self._spread(rows, slots, -0.0)))

    def put(self, ids: jax.Array, rows: jax.Array) -> Self:
        """Writes rows. Those that share a line are first combined bitwise into one line."""
        (places, slots), dtype = self._locate(ids), self.lines.dtype
        if self.packing.slots.num_shards == 1:
            return self.holding(put_rows(self.lines, places, self._spread(rows, slots, 0)))
        plan = merge(places, len(self.lines))

        def joined(bits: jax.Array) -> jax.Array:
            zeros = jnp.zeros((len(plan.ids), self.lines.shape[1]), bits.dtype)
            return zeros.at[plan.segments].max(self._spread(bits, slots, 0), mode="drop")

        bits = lax.bitcast_convert_type(rows, jnp.dtype(f"uint{8 * dtype.itemsize}"))
        new, is_new = lax.bitcast_convert_type(joined(bits), dtype), joined(jnp.ones_like(bits))
        lines = jnp.where(is_new > 0, new, take_rows(self.lines, plan.ids))
        return self.holding(put_rows(self.lines, plan.ids, lines))

    def _locate(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The line of each row, or padding if it is out of range; and its slot there."""
        layout = self.packing.slots
        shards, rows = jnp.divmod(ids.astype(jnp.int32), layout.num_rows)
        slots, lines = layout.locate(rows)
        is_row = (ids >= 0) & (ids < self.shape[0])
        return jnp.where(is_row, shards * layout.shard_rows + lines, len(self.lines)), slots

    def _spread(self, rows: jax.Array, slots: jax.Array, filler: float) -> jax.Array:
        """A line for each row, with `filler` in the other slots."""
        packing, blank = self.packing, jnp.asarray(filler, rows.dtype)
        rows = rows.reshape(len(rows), packing.width)
        rows = jnp.pad(rows, [(0, 0), (0, packing.slot_width - packing.width)])
        for bit in range(packing.slots.num_shards.bit_length() - 1):
            is_right = (slots >> bit & 1)[:, None] > 0
            halves = jnp.where(is_right, blank, rows), jnp.where(is_right, rows, blank)
            rows = jnp.concatenate(halves, axis=1)
        return rows


def in_form(packing: Packing | None, value: Any) -> Any:
    """An array or a `Packed`, with this packing or with none."""
    if packing is None:
        return as_array(value)
    if isinstance(value, Packed) and value.packing == packing:
        return value
    return Packed(packing.pack(jnp.asarray(as_array(value))), packing)
