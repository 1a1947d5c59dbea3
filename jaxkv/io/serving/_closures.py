"""Keeping a model's values, which a function may close over, out of another model's programs."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from ._snapshot import Snapshot

_traced: contextvars.ContextVar[Any] = contextvars.ContextVar("traced", default=(None, None))


class PartsRead:
    """Which parts users have read of a model, or of any that came of the same `load`.

    A part is `"params"`, `"model_state"` or `"vocabularies"`.
    """

    def __init__(self) -> None:
        self._parts: set[str] = set()

    @contextlib.contextmanager
    def tracing(self, snapshot: Snapshot) -> Iterator[None]:
        """Goes around the tracing of a user's function for a snapshot."""
        token = _traced.set((self, snapshot))
        try:
            yield
        finally:
            _traced.reset(token)

    def note(self, snapshot: Snapshot, part: str) -> None:
        """Records a read, and refuses one that would put two versions into one program."""
        self._parts.add(part)
        reads, traced = _traced.get()
        if reads is self and _contents(traced, part) != _contents(snapshot, part):
            raise ValueError(
                f"A function that is applied to the model of {traced.places[-1]} reads the {part} "
                f"of the model of {snapshot.places[-1]}, which would mix the two. Pass what it "
                "needs in the batch, or let it close over the model whose `apply` you call."
            )

    def let_programs_pass(self, old: Snapshot, new: Snapshot) -> bool:
        """Whether all that tracing may have seen of one snapshot is the same in the next."""
        are_same = (_contents(old, part) == _contents(new, part) for part in self._parts.copy())
        return _outline(old) == _outline(new) and all(are_same)


def _contents(snapshot: Snapshot, part: str) -> Any:
    """What a delta leaves alone stays the same object, so this compares without reading it."""
    if part == "vocabularies":
        return snapshot.vocabularies
    return snapshot.trees[part], _besides_arrays(snapshot, part)


def _outline(snapshot: Snapshot) -> Any:
    """What every program depends on."""
    vocabularies = [x.described | {"size": x.size > 0} for x in snapshot.vocabularies]
    return snapshot.description["keyed"], _besides_arrays(snapshot, "params"), vocabularies


def _besides_arrays(snapshot: Snapshot, root: str) -> str:
    described = snapshot.description[root]
    return repr([described["structure"], described["numbers"]])  # As text, 1 is not 1.0.
