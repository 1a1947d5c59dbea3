"""A column on the host, with its gaps and its lists of any lengths."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Texts:
    """Strings where they lie. Text `i` is `lengths[i]` bytes from `starts[i]` of its buffer.

    Attributes:
        homes: The number of each text's buffer, or None if there is only one.
    """

    buffers: Sequence[np.ndarray]
    starts: np.ndarray
    lengths: np.ndarray
    homes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, places: Any) -> Self:
        homes = None if self.homes is None else self.homes[places]
        return type(self)(self.buffers, self.starts[places], self.lengths[places], homes)

    @classmethod
    def of(cls, items: Sequence[Any]) -> Self:
        """From Python's strings, or from its bytes."""
        is_bytes = isinstance(items[0], bytes)
        joined = b"\0".join(items) if is_bytes else _encoded("\0".join(items))
        data = np.frombuffer(joined + b"\0", np.uint8)
        if len(ends := np.flatnonzero(data == 0)) > len(items):  # Some have a NUL of their own.
            ends = np.cumsum([len(x if is_bytes else _encoded(x)) + 1 for x in items]) - 1
        starts = np.concatenate([[0], ends[:-1] + 1])
        return cls([data], starts, ends - starts)

    @classmethod
    def of_equal_length(cls, data: np.ndarray, count: int, length: int) -> Self:
        return cls([data], np.arange(count) * length, np.full(count, length))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        buffers: list[np.ndarray] = []
        homes = []
        for part in parts:
            own = np.zeros(len(part), int) if part.homes is None else part.homes
            homes.append(own + len(buffers))
            buffers += part.buffers
        starts, lengths = [x.starts for x in parts], [x.lengths for x in parts]
        return cls(buffers, *map(np.concatenate, (starts, lengths, homes)))


class Column(NamedTuple):
    """An array of `shape`, of which only some places may have a value.

    Attributes:
        values: Those that are given, in order. Python objects are of several types, or unusual.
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

    def among(self, is_present: np.ndarray | None) -> "Column":
        """Spreads the first axis over the places that are present. The others are missing."""
        if is_present is None or is_present.all():
            return self if is_present is None else self.reshaped(is_present.shape)
        return self._spread(is_present)._replace(is_missing=True)

    def in_lists(self, lengths: np.ndarray) -> "Column":
        """Cuts the first axis into lists, and pads those to the longest."""
        longest = int(lengths.max(initial=0))
        if lengths.sum() == len(lengths) * longest:
            return self.reshaped((len(lengths), longest))
        return self._spread(np.arange(longest) < lengths[:, None])

    def reshaped(self, first: tuple[int, ...]) -> "Column":
        """With these axes in place of the first."""
        shape = (*first, *self.shape[1:])
        is_given = None if self.is_given is None else self.is_given.reshape(shape)
        return self._replace(shape=shape, is_given=is_given)

    def filled(self, values: np.ndarray, gap: Any) -> np.ndarray:
        """An array of one number for each of `values`, and `gap` elsewhere."""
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
    """The chunks of one column, whose lists may have been padded to different lengths."""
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


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
