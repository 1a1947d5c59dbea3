"""The user's batches, and how far a `fit` has come in them."""

import ast
import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxkv.common import warn

_NONE = object()


class Position(NamedTuple):
    """A place in the batches.

    Attributes:
        batches: How many have been stepped on, whether or not those steps were skipped.
        source: What the source's `get_state` gave after the last of them, as a Python literal.
        is_at_end: Whether the source has been asked for more, and had none.
    """

    batches: int = 0
    source: str | None = None
    is_at_end: bool = False


class Feed:
    """Batches may be read ahead, so each is remembered with the source's state after it."""

    def __init__(self, batches: Iterable[Any], is_saved: bool) -> None:
        self._batches, self._is_saved, self.position = batches, is_saved, Position()
        self._iterator: Iterator[Any] | None = None
        self._ahead: collections.deque[str | None] = collections.deque()
        self._is_at_end = False

    def seek(self, position: Position) -> None:
        """Goes past the batches that an earlier run has had."""
        if position.source is not None and (source := self._source()) is not None:
            source.set_state(ast.literal_eval(position.source))
        elif (found := sum(1 for _ in self._next(position.batches))) < position.batches:
            raise ValueError(
                f"The checkpoint was saved after {position.batches} batches, but there are only "
                f"{found} now. With resume=True, pass the same batches as before, from the first."
            )
        self.position = position._replace(is_at_end=False)

    def finish_at(self, position: Position) -> None:
        """Uses the source as a whole earlier call did, since later calls may share it."""
        self.seek(position)
        if position.is_at_end:
            next(self._next(1), None)
        self._is_at_end = position.is_at_end

    def take(self, count: int | None, waiting: Any) -> Iterator[Any]:
        """Yields further batches. `waiting.awaits_batch` is set while the source has control."""
        batches, source = self._next(count), self._source() if self._is_saved else None
        for _ in itertools.repeat(None) if count is None else range(count):
            try:
                waiting.awaits_batch = True
                batch = next(batches, _NONE)
            finally:
                waiting.awaits_batch = False
            if batch is _NONE:
                self._is_at_end = True
                return
            self._ahead.append(None if source is None else _literal(source.get_state()))
            yield batch

    def advance(self) -> None:
        """Notes that the oldest batch has had its step."""
        self.position = Position(self.position.batches + 1, self._ahead.popleft())

    def saved(self) -> Position:
        """The position, with only a state that can be read back."""
        position = self.position._replace(is_at_end=self._is_at_end and not self._ahead)
        try:
            ast.literal_eval(position.source or "None")
        except (ValueError, SyntaxError):
            warn(
                "The state of the batches' source cannot be saved, so resume=True will read and "
                "drop the earlier batches. Have `get_state` return numbers, strings or bytes, or "
                "lists and dicts of them."
            )
            return position._replace(source=None)
        return position

    def _next(self, count: int | None) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iter(self._batches)
        return itertools.islice(_going_on(self._iterator), count)

    def _source(self) -> Any:
        """What can save and set its position, as Grain's iterators can."""
        if _has_state(self._batches) and not isinstance(self._batches, Iterator):
            return self._batches
        self._next(0)  # First, since an iterator's `__iter__` may rewind it.
        return next(filter(_has_state, (self._batches, self._iterator)), None)


def _going_on(iterator: Iterator[Any]) -> Iterator[Any]:
    """Never calls `iter` again, which may rewind."""
    while (batch := next(iterator, _NONE)) is not _NONE:
        yield batch


def _has_state(source: Any) -> bool:
    return all(callable(getattr(source, name, None)) for name in ("get_state", "set_state"))


def _literal(state: Any) -> str:
    with np.printoptions(legacy="1.25"):  # NumPy's numbers then print as Python's do.
        return repr(state)
