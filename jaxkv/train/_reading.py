"""A trainer's up-to-date weights and its keys, read a few at a time for an export or a search."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv import keys, retrieval
from jaxkv.batches import Keys
from jaxkv.core import PyTree, Shaped, by_name, labels_of, map_with_name
from jaxkv.distributed.streams import RowStream, to_host
from jaxkv.optim.step import NO_STACKS
from jaxkv.tables import streamed_as_stacks

from ._workers import Workers
from .state import TrainState
from .step import TrainingStep

_FIRST = operator.itemgetter(0)
_KEYS_AT_ONCE = 4096  # One shape of program serves any number of keys.


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads a state wherever its tables are. Rows catch up as they are read.

    Attributes:
        call: The name of the user's call, which all workers in lockstep must be making.
    """

    state: TrainState
    step: TrainingStep
    workers: Workers
    call: str

    def params(self) -> PyTree:
        """The parameters, of which the large ones may be `ArrayStream`s."""
        table, skeleton = self.state.table, self.state.skeleton

        def streamed(name: str, like: Shaped) -> RowStream:
            return RowStream(like, lambda rows: to_host(self._rows(name, rows)))

        if (weights := table.stored_weights()) is None:
            weights = map_with_name(streamed, table.types)
        return skeleton.fill(streamed_as_stacks(weights, skeleton.flat))

    def searched(self, label: str) -> tuple[retrieval.Rows, retrieval.Ids | None]:
        """The table of this label, and its vocabulary if it has one."""
        state = self.state
        names = {label: name for name, label in labels_of("params", state.types).items()}
        name = names[retrieval.checked_name(label, names)]
        read = lambda rows: [self._on_one_device(name, rows)]  # noqa: E731
        rows = retrieval.Rows(label, by_name(state.types)[name], read, _FIRST)
        own = state.vocabularies or keys.Vocabularies([], [])
        owner = retrieval.owner_of(rows, own, name in state.keyed, bool(state.keyed))
        return rows, None if owner is None else _ids_of(self.workers.local(own.members[owner]))

    def _on_one_device(self, name: str, rows: range | np.ndarray) -> Any:
        found, group = self.workers.local(self._rows(name, rows)), self.workers.lockstep
        if not isinstance(found, jax.Array):
            return found
        found = jax.device_put(found, self.workers.mesh.local_devices[0])
        # Each worker has listed rows of its own, and has been given those of all.
        return found if len(found) == len(rows) else jnp.split(found, group.size)[group.rank]

    def _rows(self, name: str, rows: range | np.ndarray | None) -> Any:
        """None stands for a scalar."""
        if not self.state.table.in_program:
            ids = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
            return self.state.table.pull(name, None if ids is None else ids.astype(np.int32))
        if isinstance(rows, np.ndarray):
            return self._applied(_Rows(name, None), rows)
        return self._applied(
            _Rows(name, len(rows) if rows else 0), np.int32(rows.start if rows else 0)
        )

    def _applied(self, fn: Callable[[PyTree, Any], Any], batch: Any) -> Any:
        state = self.state
        batch = self.workers.place(batch, self.call, state.step)
        as_held = dataclasses.replace(state.skeleton, flat=NO_STACKS)
        progress = state.progress._replace(vocabularies=None, skeleton=as_held)
        return self.step.call(fn, state.table, progress, batch)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """A function that reads rows of a parameter. Equal instances share a program.

    Attributes:
        count: How many to read from a first one on, or None if it is given them all.
    """

    name: str
    count: int | None

    def __call__(self, params: PyTree, given: jax.Array) -> Any:
        if not (array := by_name(params)[self.name]).ndim:
            return array
        return array[given if self.count is None else given + jnp.arange(self.count)]


def _ids_of(vocabulary: keys.Vocabulary) -> retrieval.Ids:
    def rows_of(numbers: np.ndarray) -> np.ndarray:
        padded = np.pad(numbers, (0, -len(numbers) % _KEYS_AT_ONCE)).view(np.uint32)
        found = [vocabulary.find(Keys(own)) for own in padded.reshape(-1, _KEYS_AT_ONCE, 2)]
        return np.concatenate([np.zeros(0, np.int32), *jax.device_get(found)])[: len(numbers)]

    def entries() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        start = 0
        for chunk in keys.keys_of(vocabulary):
            yield keys.key_numbers(chunk), np.arange(start, start := start + len(chunk))

    return retrieval.Ids(
        keys.record_of(vocabulary), keys.size_on_host(vocabulary), rows_of, entries
    )
