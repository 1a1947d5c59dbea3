"""The user's batches, and how far a `fit` has come in them."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxkv.core import PyTree, warn
from jaxkv.train.state import TrainState

from ._digests import checksum, fingerprint
from ._records import Position

_NONE = object()


class _Fetched(NamedTuple):
    """What the source gave, and its state after that."""

    batch: PyTree = _NONE
    source: str | None = None
    error: BaseException | None = None


_END = _Fetched()


class Feed:
    """Reads a batch only when it is asked for, and holds at most one that has had no step.

    Attributes:
        position: The position after the last batch that has had its step.
        is_waiting: Whether the source has control.
    """

    def __init__(
        self,
        batches: Iterable[PyTree],
        read: Callable[[PyTree], PyTree],
        is_saved: bool,
        leads: bool,
    ) -> None:
        """`read` makes a tree of arrays of a batch. `leads` is true on exactly one worker."""
        self._batches, self.read, self._is_saved, self._leads = batches, read, is_saved, leads
        self.is_waiting = False
        self._start()

    def _start(self) -> None:
        self.position = Position(checksum=0 if self._is_saved else None)
        self._iterator: Iterator[Any] | None = None
        self._stateful: Any = None
        self._next: _Fetched | None = None
        self._taken = _END

    @property
    def has_batch(self) -> bool:
        """Whether a batch has been taken from the source, and has had no step."""
        return self._next is not None and self._next.batch is not _NONE

    @property
    def is_at_end(self) -> bool:
        """Whether the source has been asked for more, and had none."""
        return self._next is _END

    def peek(self) -> PyTree:
        """The next batch, or None. An error waits for `is_empty`, which comes after the step."""
        if self._next is None:
            try:
                self._next = self._fetch()
            except BaseException as error:
                self._next = _Fetched(error=error)
        return self._next.batch if self.has_batch else None

    def is_empty(self) -> bool:
        """Whether there is no further batch. This raises what the source has raised."""
        self.peek()
        assert self._next is not None
        if (error := self._next.error) is not None:
            self._next = None
            raise error
        return not self.has_batch

    def take(self) -> PyTree:
        """Hands out the next batch. Call `advance` once it has had its step."""
        if self._is_saved and not self.position.batches:
            self.position = self.position._replace(first=self.first())
        assert self._next is not None
        self._taken, self._next = self._next, None
        return self._taken.batch

    def advance(self) -> None:
        """Notes that the batch that was taken has had its step."""
        (batch, source, _), (count, _, _, first, total) = self._taken, self.position
        total = None if total is None else checksum(batch, total)
        self.position, self._taken = Position(count + 1, source, False, first, total), _END

    def first(self) -> int | None:
        """The fingerprint of the next batch, or None if there is none."""
        return None if self.is_empty() else fingerprint(self.peek(), self._leads)

    def can_jump_to(self, position: Position) -> bool:
        return position.source is not None and self._source() is not None

    def jump_to(self, position: Position) -> bool:
        """Sets the source's state. Returns whether it has taken that."""
        try:
            self._source().set_state(ast.literal_eval(position.source or ""))
        except Exception as error:  # Grain refuses the state of a source at another address.
            warn(
                f"The batches' source has refused its saved state, so `fit` reads and drops the "
                f"first {position.batches} batches. It said: {error}"
            )
            return False
        if self._is_container_with_state():
            self._iterator = None  # One that `first` made would not see the new state.
        self.position, self._next = position._replace(is_at_end=False), None
        return True

    def read_to(self, position: Position) -> str | None:
        """Reads and drops batches. Says how they differ from the recorded ones, if they do."""
        while self.position.batches < position.batches:
            if self.is_empty():
                found = self.position.batches
                return f"it was saved after {position.batches} batches, but there are only {found}"
            self.take()
            self.advance()
        if position.checksum not in (None, self.position.checksum):
            return f"its {position.batches} batches were others, or came in another order"
        return None

    def rewind(self) -> bool:
        """Goes back to the first batch, if the batches can be read again."""
        if isinstance(self._batches, Iterator):
            return False
        first = self.position.first
        self._start()
        return self.first() == first

    def saved(self) -> Position:
        """The position to save. The source's state is left out if it could not be parsed back."""
        first = self.position.first if self.position.batches else None  # Its step has failed.
        position = self.position._replace(is_at_end=self.is_at_end, first=first)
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

    def _fetch(self) -> _Fetched:
        try:
            self.is_waiting = True
            batch = next(self._opened(), _NONE)
        finally:
            self.is_waiting = False
        if batch is _NONE:
            return _END
        source = None if self._stateful is None else _literal(self._stateful.get_state())
        return _Fetched(self.read(batch), source)

    def _opened(self) -> Iterator[PyTree]:
        """Calls `iter` once, since it may rewind."""
        if self._iterator is None:
            self._iterator = iter(self._batches)
            sources = filter(_has_state, (self._batches, self._iterator))
            self._stateful = next(sources, None) if self._is_saved else None
        return self._iterator

    def _source(self) -> Any:
        """The object that has `get_state` and `set_state`, as Grain's iterators do, if any."""
        if self._is_container_with_state():
            return self._batches
        self._opened()
        return self._stateful

    def _is_container_with_state(self) -> bool:
        return _has_state(self._batches) and not isinstance(self._batches, Iterator)


def _has_state(source: object) -> bool:
    return all(callable(getattr(source, name, None)) for name in ("get_state", "set_state"))


def _literal(state: TrainState) -> str:
    with np.printoptions(legacy="1.25"):  # NumPy's numbers then print as Python's do.
        return repr(state)
