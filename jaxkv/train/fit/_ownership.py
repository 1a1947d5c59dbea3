"""Finding out which run a checkpoint belongs to, so that `fit` overwrites no other run's."""

import functools
from typing import Any, NamedTuple, Self

from jaxkv.distributed import ProcessGroup
from jaxkv.io.checkpoint import restore_noted
from jaxkv.io.storage import Location
from jaxkv.train.state import Lineage, SavedLineage, TrainState


class Saved(NamedTuple):
    """A checkpoint, without its weights.

    Attributes:
        lineage: None if the checkpoint is damaged, or is not of a trainer's state.
    """

    lineage: Lineage | None
    step: int
    notes: dict[str, Any]

    @classmethod
    def at(cls, path: Location, group: ProcessGroup) -> Self | None:
        """The checkpoint at a path, or None. One worker looks, so that all decide alike."""
        call = "a look at a checkpoint"
        while True:  # The reader may be lost, where the others go on without it.
            reader = min(group.rendezvous(call))
            look: Any = functools.partial(_read, path) if group.rank == reader else list
            if reader in (answers := group.together(call, look)):
                break
        found = answers[reader]
        return found and cls(found[0] and Lineage.of(found[0]), found[1], found[2])

    def is_of_run(self, state: TrainState) -> bool:
        return self.lineage is not None and self.lineage.identity == Lineage.of(state.run).identity

    def whose(self, state: TrainState) -> str:
        """The part of an error message that says why `state` may not replace this checkpoint."""
        if self.lineage is None:
            return "is damaged, or is not of a trainer's state"
        if self.is_of_run(state):
            return f"is from step {self.step}, and the state at step {state.step} is not from it"
        if not self.lineage.is_recorded:
            return f"is of another run or an earlier release, at step {self.step}"
        return f"is of another run, at step {self.step}"


def _read(path: Location) -> list[Any] | None:
    notes: dict[str, Any] = {}
    try:
        if not path.has_checkpoint():
            return None
        found = restore_noted(path, {"run": SavedLineage(), "step": 0}, notes.update, partial=True)
    except ValueError:
        return [None, 0, {}]
    return [found["run"].tolist(), found["step"], notes]
