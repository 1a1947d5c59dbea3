"""Reading columns from Arrow's buffers, through the interface that pyarrow and polars share.

A batch is often a slice of a large table, whose buffers and dictionaries it shares. So each
function reads only some *places* of an array: a range, or a vector of them.

Children are reached through nanoarrow's arrays. Those of its views do not keep their memory alive.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkv.kernels.reference import Texts

from ._column import Column, joined

Places = slice | np.ndarray

# By the format strings of Arrow's C data interface.
_NUMBERS = dict(zip("cCsSiIlLefg", "i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split(), strict=True))  # noqa: SIM905
_TEXT_OFFSETS = {"u": "i4", "z": "i4", "U": "i8", "Z": "i8"}
_LIST_OFFSETS = {"+l": "i4", "+L": "i8"}
_LIST_VIEW_OFFSETS = {"+vl": "i4", "+vL": "i8"}
_VIEW_BYTES, _MOST_INLINE = 16, 12


@dataclasses.dataclass(frozen=True)
class Chunks:
    """An Arrow column or table: its schema, and each chunk's array with the positions to read."""

    schema: Any
    arrays: Sequence[tuple[Any, Places]]

    @property
    def is_table(self) -> bool:
        return self.schema.format == "+s"


def is_arrow(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")


def chunks_of(value: Any) -> Chunks:
    import nanoarrow

    try:
        if hasattr(value, "__arrow_c_array__"):  # Quicker than a stream of one.
            arrays = [nanoarrow.c_array(value)]
            schema = arrays[0].schema
        else:
            stream = nanoarrow.c_array_stream(value)
            schema = stream.get_schema()
            arrays = list(stream) or [nanoarrow.c_array([], schema)]
        return Chunks(schema, [(x, slice(0, x.length)) for x in arrays])
    except RuntimeError as error:
        raise TypeError(
            f"this {type(value).__name__} has a type that Arrow cannot read ({error}). Cast it to "
            "numbers of up to 64 bits or to text, or leave it out."
        ) from error


def fields_of(table: Chunks) -> list[tuple[str, Chunks]]:
    """A table's columns with their names."""
    arrays = [(array, _shifted(places, array.offset)) for array, places in table.arrays]
    if any(x.null_count and _presence(x.view(), places) is not None for x, places in arrays):
        raise ValueError("it has records that are null as a whole. Make a column of each field.")
    return [
        (schema.name, Chunks(schema, [(array.child(i), places) for array, places in arrays]))
        for i, schema in enumerate(table.schema.children)
    ]


def column_of(chunks: Chunks) -> Column:
    return joined([_read(chunks.schema, *array) for array in chunks.arrays])


def _read(schema: Any, array: Any, places: Places) -> Column:
    if schema.format == "n":
        return Column.flat(np.zeros(0)).among(np.zeros(len(_listed(places)), bool))
    view, places = array.view(), _shifted(places, array.offset)
    if (is_present := _presence(view, places)) is None:
        return _present(schema, array, view, places)
    return _present(schema, array, view, _listed(places)[is_present]).among(is_present)


def _presence(view: Any, places: Places) -> np.ndarray | None:
    """Which places are not null, or None if all are."""
    is_present = _bits(view, 0, places) if view.null_count else None
    return None if is_present is None or is_present.all() else is_present


def _present(schema: Any, array: Any, view: Any, places: Places) -> Column:
    """Reads the values at `places`, which are not null and count from the start of the buffers."""
    kind = schema.format
    if kind in _NUMBERS:
        numbers = _buffer(view, 1, _NUMBERS[kind])[places]
        if schema.dictionary is None:
            return Column.flat(numbers)
        return _read(schema.dictionary, array.dictionary, numbers.astype(np.intp))
    if kind == "b":
        return Column.flat(_bits(view, 1, places))
    if kind in _TEXT_OFFSETS:
        spans = _spans(_buffer(view, 1, _TEXT_OFFSETS[kind]), places)
        return Column.flat(Texts([_buffer(view, 2)], *spans))
    if kind in ("vu", "vz"):
        return Column.flat(_viewed_texts(view, places))
    if kind.startswith("w:"):
        return Column.flat(Texts([_buffer(view, 1)], *_even_spans(int(kind[2:]), places)))
    if kind in _LIST_OFFSETS:
        starts, lengths = _spans(_buffer(view, 1, _LIST_OFFSETS[kind]), places)
    elif kind in _LIST_VIEW_OFFSETS:
        starts, lengths = (_buffer(view, i, _LIST_VIEW_OFFSETS[kind])[places] for i in (1, 2))
    elif kind.startswith("+w:"):
        starts, lengths = _even_spans(int(kind[3:]), places)
    else:
        import nanoarrow

        raise TypeError(
            f"it has the Arrow type {nanoarrow.Schema(schema).type.name.lower()}. Cast it to "
            "numbers or text, or leave it out."
        )
    ends = np.cumsum(lengths)
    inner = np.repeat(starts - (ends - lengths), lengths) + np.arange(lengths.sum())
    return _read(schema.child(0), array.child(0), inner).in_lists(lengths)


def _viewed_texts(view: Any, places: Places) -> Texts:
    """Reads string views: a length, then a short text, or else a prefix, a buffer and a start."""
    buffers = [_buffer(view, i) for i in range(1, view.n_buffers - 1)]
    fields = buffers[0].view(np.int32).reshape(-1, 4)[places]
    lengths, inline = fields[:, 0], _listed(places) * _VIEW_BYTES + 4
    if not (is_long := lengths > _MOST_INLINE).any():
        return Texts(buffers[:1], inline, lengths)
    starts, homes = np.where(is_long, fields[:, 3], inline), (fields[:, 2] + 1) * is_long
    return Texts(buffers, starts, lengths, homes)


def _spans(offsets: np.ndarray, places: Places) -> tuple[np.ndarray, np.ndarray]:
    starts = offsets[:-1][places]
    return starts, offsets[1:][places] - starts


def _even_spans(length: int, places: Places) -> tuple[np.ndarray, np.ndarray]:
    starts = _listed(places) * length
    return starts, np.full(len(starts), length)


def _buffer(view: Any, index: int, dtype: str = "u1") -> np.ndarray:
    return np.frombuffer(view.buffer(index), dtype)


def _bits(view: Any, index: int, places: Places) -> np.ndarray:
    data = _buffer(view, index)
    if not isinstance(places, slice):
        return (data[places >> 3] >> (places & 7) & 1).astype(bool)
    first, skipped = divmod(places.start, 8)
    bits = np.unpackbits(data[first : -(-places.stop // 8)], bitorder="little")
    return bits[skipped : skipped + places.stop - places.start].view(bool)


def _shifted(places: Places, offset: int) -> Places:
    if isinstance(places, slice):
        return slice(places.start + offset, places.stop + offset)
    return places + offset


def _listed(places: Places) -> np.ndarray:
    return np.arange(places.start, places.stop) if isinstance(places, slice) else places
