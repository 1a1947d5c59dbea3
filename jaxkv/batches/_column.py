"""A column on the host, with its gaps and its lists of any lengths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkv.kernels.reference import Texts


class Column(NamedTuple):
    """An array of `shape`, of which only some places may have a value.

    Attributes:
        values: Those that are given, in order. They are Python objects only if no dtype fits all.
        is_given: Which places have one, or None if all do.
        is_missing: Whether any value or list is missing. Other gaps only pad the shorter lists.
    """

    values: np.ndarray | Texts
    shape: tuple[int, ...]
    is_given: np.ndarray | None = None
    is_missing: bool = False

    @classmethod
    def flat(cls, values: np.ndarray | Texts) -> "Column":
        return cls(values, (len(values),))

    def mask(self) -> np.ndarray:
        return np.ones(self.shape, bool) if self.is_given is None else self.is_given

    def among(self, is_present: np.ndarray) -> "Column":
        """Puts the items of the first axis where `is_present` is true, and gaps elsewhere."""
        if is_present.all():
            return self.reshaped(is_present.shape)
        return self._spread(is_present)._replace(is_missing=True)

    def in_lists(self, lengths: np.ndarray) -> "Column":
        """Cuts the first axis into lists, and pads those to the longest."""
        longest = int(lengths.max(initial=0))
        if lengths.sum() == len(lengths) * longest:
            return self.reshaped((len(lengths), longest))
        return self._spread(np.arange(longest) < lengths[:, None])

    def reshaped(self, first: tuple[int, ...]) -> "Column":
        """The column with the axes `first` in place of its first axis."""
        shape = (*first, *self.shape[1:])
        is_given = None if self.is_given is None else self.is_given.reshape(shape)
        return self._replace(shape=shape, is_given=is_given)

    def filled(self, values: np.ndarray, gap: object) -> np.ndarray:
        """An array of the column's shape, with `values` at the given places and `gap` elsewhere."""
        if self.is_given is None:
            return values.reshape(self.shape)
        result = np.full(self.shape, gap, values.dtype)
        result[self.is_given] = values
        return result

    def _spread(self, flags: np.ndarray) -> "Column":
        is_given = np.zeros((*flags.shape, *self.shape[1:]), bool)
        is_given[flags] = True if self.is_given is None else self.is_given
        return self._replace(shape=is_given.shape, is_given=is_given)


def joined(parts: Sequence[Column]) -> Column:
    """Joins the chunks of a column, whose lists may have been padded to different lengths."""
    if len(parts) == 1:
        return parts[0]
    values: Any = [part.values for part in parts]
    values = Texts.joined(values) if isinstance(values[0], Texts) else np.concatenate(values)
    inner = tuple(map(max, zip(*(part.shape[1:] for part in parts), strict=True)))
    if all(part.is_given is None and part.shape[1:] == inner for part in parts):
        return Column(values, (sum(part.shape[0] for part in parts), *inner))
    is_given = np.concatenate([_widened(part.mask(), inner) for part in parts])
    return Column(values, is_given.shape, is_given, any(part.is_missing for part in parts))


def _widened(mask: np.ndarray, inner: tuple[int, ...]) -> np.ndarray:
    return np.pad(mask, [(0, 0), *((0, n - m) for n, m in zip(inner, mask.shape[1:], strict=True))])
