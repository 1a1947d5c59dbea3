"""Restoring into a template whose tables have more rows than the saved ones."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv.core import Shape
from jaxkv.distributed.streams import ArrayStream, Box
from jaxkv.io.storage import ArrayEntry
from jaxkv.optim.step import Pending

from ._keyed import Grown, How, keyed
from ._trees import Leaves

Grow = How | Mapping[str | int, How]

_NAMES_SHOWN = 8
WHICH_TO_USE = (
    'To grow a hashed table, give it a whole multiple of its rows and pass grow="repeat". '
    'grow="append" is only for ids that are row numbers: it would move most hashed ids to other '
    "rows. grow=True is for a vocabulary's tables."
)


@dataclasses.dataclass(frozen=True)
class Growth:
    """An array that has more rows, along `axis`, in the template than in the checkpoint.

    Attributes:
        is_keyed: Whether it goes by a vocabulary's rows, or None if that cannot be told.
        is_count: Whether it counts each row's pending gradients, which a new row has none of.
    """

    how: How
    axis: int
    saved_rows: int
    rows: int
    is_keyed: bool | None
    is_count: bool

    @property
    def keeps_last(self) -> bool:
        """Whether the last row stays last, as a vocabulary's row for unknown keys must."""
        return bool(self.is_keyed) and self.axis == 0

    @property
    def is_undecided(self) -> bool:
        return not self.how or (self.how is True and self.is_keyed is False)

    def obstacle(self, is_abstract: bool) -> str | None:
        """Says why the array cannot grow in this way, if it cannot."""
        if self.is_keyed and self.how in (False, "repeat"):
            return "it goes by a vocabulary's rows, so pass grow=True for it"
        if self.is_undecided:
            return 'it is no vocabulary\'s table, so say grow="append" or grow="repeat" for it'
        if self.is_keyed is None and self.how != "repeat":
            return (
                "several tables have a vocabulary's rows; name those that are its own in the "
                "template's `Vocabulary(..., tables=)`, and give each table its own `grow`, as in "
                '`{"ids": True, "other": "append"}`'
            )
        if self.keeps_last:
            return None
        if self.how != "repeat":
            no_values = "a ShapeDtypeStruct has no new rows to give; pass an array"
            return no_values if is_abstract else None
        if not self.saved_rows:
            return 'there are no saved rows to repeat; pass grow="append"'
        if self.rows % self.saved_rows == 0:
            return None
        enough = -(-self.rows // self.saved_rows) * self.saved_rows
        return (
            f'grow="repeat" needs a whole multiple of {self.saved_rows} rows, such as {enough}: at '
            "any other size, hashed ids move to other rows"
        )

    def applied(self, saved: ArrayStream) -> ArrayStream:
        """Returns all the rows that come from the checkpoint. Any others are the template's."""
        return _GrownStream(saved, self) if self.keeps_last or self.how == "repeat" else saved


class _GrownStream(ArrayStream):
    """A saved array whose rows repeat, or whose last row does until keys get the new rows."""

    is_slow = True

    def __init__(self, saved: ArrayStream, growth: Growth) -> None:
        self._saved, self._growth, self.dtype = saved, growth, saved.dtype
        self.shape = (*saved.shape[: growth.axis], growth.rows, *saved.shape[growth.axis + 1 :])

    @property
    def piece_shape(self) -> Shape:
        """That of the saved pieces, unless the saved array is so small as to be a single one."""
        return self._saved.piece_shape if len(self._saved.pieces()) > 1 else super().piece_shape

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        return map(self._values, pieces)

    def _values(self, box: Box) -> np.ndarray:
        growth = self._growth
        axis, count = growth.axis, growth.saved_rows
        rows = np.arange(box[axis].start, box[axis].stop)
        origins = np.minimum(rows, count - 1) if growth.keeps_last else rows % count
        first, last = int(origins[0]), int(origins[-1])
        if len(rows) >= count and not growth.keeps_last:
            spans, places = [range(count)], origins
        else:
            spans = (
                [range(first, count), range(last + 1)] if last < first else [range(first, last + 1)]
            )
            places = (origins - first) % count
        parts = self._saved.read([(*box[:axis], span, *box[axis + 1 :]) for span in spans])
        values = np.concatenate(list(parts), axis).take(places, axis)
        if growth.keeps_last and growth.is_count:
            values[(rows >= count - 1) & (rows < growth.rows - 1)] = 0
        return values


def checked(grow: Grow) -> Grow:
    """`grow` as "append", "repeat", True, False or a dict of these."""
    if isinstance(grow, Mapping):
        return {key: _checked(how) for key, how in grow.items()}
    return _checked(grow)


def plan(entries: Mapping[str, ArrayEntry], tree: Leaves, grow: Grow) -> dict[str, Growth]:
    """What `grow` says of each leaf that differs from the saved array by having more rows."""
    leaves = tree.saved
    for key in grow if isinstance(grow, Mapping) else ():
        if all(_position(key, name) < 0 for name in leaves):
            raise ValueError(
                f"grow names {key!r}, which is no key, field or index of the template. Its arrays "
                f"are named like {list(leaves)[:_NAMES_SHOWN]}."
            )
    grown = {}
    for name, leaf in leaves.items():
        axis = leaf.row_axis if leaf.any_shape else 0
        if axis is None or name not in entries:
            continue
        saved, shape = entries[name].shape[axis:], tuple(leaf.shape)[axis:]
        if saved and shape and saved[1:] == shape[1:] and saved[0] < shape[0]:
            grown[name] = Grown(axis, (saved[0], shape[0]), _how(grow, name))
    is_keyed = keyed(grown, entries, tree)
    counts = {f"{name}.listings" for name, _ in tree.nodes_of(Pending)}
    return {
        name: Growth(own.how, own.axis, *own.sizes, is_keyed[name], name in counts)
        for name, own in grown.items()
    }


def _checked(how: Any) -> How:
    if isinstance(how, str) and how in ("append", "repeat"):
        return "append" if how == "append" else "repeat"
    # A misspelt word is truthy, and must not pass for True.
    is_number = isinstance(how, int | float | np.generic | np.ndarray | jax.Array)
    if how is None or (is_number and np.size(how) == 1 and np.asarray(how).dtype.kind in "biuf"):
        return bool(how)
    raise ValueError(
        f'grow must be "append", "repeat", True, False or a dict of these by table, not '
        f"{how!r}. {WHICH_TO_USE}"
    )


def _how(grow: Grow, name: str) -> How:
    """What `grow` says of an array. Of several keys on its path, the last one decides."""
    if not isinstance(grow, Mapping):
        return grow
    keys = [key for key in grow if _position(key, name) >= 0]
    return grow[max(keys, key=lambda key: _position(key, name))] if keys else False


def _position(key: str | int, name: str) -> int:
    """Where a dict key, an index or a field last stands in a leaf's name, or -1."""
    found = re.finditer(rf"\[{re.escape(repr(key))}\]|\.{re.escape(str(key))}\b", name)
    return max((match.start() for match in found), default=-1)
