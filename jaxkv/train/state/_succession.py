"""Finding the newest state from one that is used up."""

import weakref
from typing import Any


class _Line:
    """A sequence of states, each stepped from the one before. Only the newest is kept."""

    newest: Any = None


class Succession:
    """What this process knows of one set of a state's arrays. Copies and pickles start afresh.

    Used-up states hold their line, and the newest only refers to it. So no cycle keeps a table
    alive, and an old state keeps none of those in between.

    Attributes:
        trainer: Stands for the trainer that made the state. None for a restored or copied one.
        unfinished: If a `fit` was cut short at this state, the records that it would have saved.
    """

    def __init__(self, trainer: object = None) -> None:
        self.trainer = trainer
        self.unfinished: Any = None
        self._line: _Line | None = None
        self._find_line: Any = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Succession, ()

    def pass_to(self, state: Any) -> None:
        """Records `state` as the successor of these arrays."""
        line = self._find_line() or _Line()
        line.newest, successor = state, state.succession
        self._find_line = successor._find_line = weakref.ref(line)
        if successor is not self:
            self._line = line

    def newest(self) -> Any:
        """The newest state that came of these arrays, or None if no step has used them up."""
        return self._line and self._line.newest
