"""Leaving out the rows of a vocabulary's table that no id owns.

A trainer starts them blank, so one that differs has been trained, as by drawn negatives, and is
kept. In a loop of one's own they hold first weights that `reset` replaces, and so become zeros.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxkv.io.model_file import Layout
from jaxkv.keys import Vocabulary, record_of, size_on_host

from ._arrays import Chunk, differing, pieces_of, stream_for


def trimmed(
    leaf: Any, layout: Layout, owners: Sequence[Vocabulary], may_zero: bool
) -> tuple[Layout, bool]:
    """An array's layout without its unused rows, and whether they are to be `zeroed`.

    Args:
        owners: The vocabularies whose table it is.
        may_zero: Whether it is a parameter of a loop of one's own.
    """
    if not owners or layout.row_axes != 1 or 0 in layout.shape:
        return layout, False
    kept = _rows_to_keep(leaf, layout, size := max(map(size_on_host, owners)))
    # A trainer may have blanked it before, and a longer table has rows for something else.
    may_zero &= all(not record_of(x).tables and x.num_rows == layout.num_rows for x in owners)
    if is_zeroed := may_zero and 0 < size < kept:
        kept = size
    return dataclasses.replace(layout, kept=kept if kept < layout.num_rows - 2 else None), is_zeroed


def zeroed(chunks: Iterable[Chunk], layout: Layout) -> Iterator[Chunk]:
    """The chunks, with zeros in the row that stands for those left out."""
    for rows, values in chunks:
        if (blank := layout.num_rows - 2) in rows:
            values = values.copy()
            values[blank - rows.start] = 0
        yield rows, values


def _rows_to_keep(leaf: Any, layout: Layout, size: int) -> int:
    """From which row on, `size` or later, a table has copies of its last row but one."""
    stream, stop, blank = stream_for(leaf), layout.num_rows - 1, None
    for rows, box in reversed(pieces_of(layout)):
        if own := range(max(rows.start, size), min(rows.stop, stop)):
            [values] = stream.read([box])
            values = values[own.start - rows.start : own.stop - rows.start]
            blank = values[-1:].copy() if blank is None else blank
            if len(others := differing(values, blank)):
                return own.start + int(others[-1]) + 1
    return size
