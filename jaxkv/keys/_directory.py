"""A bounded map from keys to rows, with a count and a time for each key.

A change has two halves. A plan only reads, and a commit only writes, so a step that is skipped in
between needs no copy to go back to.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv import kernels
from jaxkv.distributed import chunk_bounds, meshes, placed_like
from jaxkv.distributed.streams import (
    ArrayStream,
    Box,
    Buffer,
    DeviceStream,
    Holding,
    SavedLeaf,
    boxes,
    to_host,
)
from jaxkv.kernels.reference import COUNT, FIELDS, HIGH, LOW, MOST, SEEN, Plan, Slots
from jaxkv.kernels.reference import directory as reference

_SAVED = np.array([LOW, HIGH, SEEN, COUNT])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Directory:
    """A hash table from keys to rows.

    Rows are given out from the first on, and then taken from the keys that `evict` picks.

    Attributes:
        words: As `Slots` lays them out.
        totals: The rows in use; the number of the next batch; and how many keys have been
            admitted, evicted and refused. Each stops at the largest int32.
    """

    words: Any
    totals: Any
    slots: Slots = dataclasses.field(metadata={"static": True})
    evict: str | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, capacity: int, evict: str | None) -> Self:
        slots = Slots(capacity)
        totals = jnp.array([0, 1, 0, 0, 0], jnp.int32)
        return cls(jnp.zeros(slots.num_words, jnp.int32), totals, slots, evict)

    def given(self, keys: jax.Array) -> kernels.KeyBatch:
        """What the operations of `kernels` take, to work on these keys."""
        self._check()
        return kernels.KeyBatch(self.slots, self.evict, keys, self.words, self.totals)

    def find(self, keys: jax.Array) -> jax.Array:
        return kernels.find_each([self.given(keys)])[0]

    def after(self, plan: Plan, words: jax.Array, is_taken: jax.Array) -> Self:
        """The directory with the words that committing a plan gave, and its totals to match."""
        gains = jnp.append(jnp.stack([plan.tally[0] - plan.tally[1], jnp.int32(1)]), plan.tally)
        totals = self.totals + jnp.minimum(jnp.where(is_taken, gains, 0), MOST - self.totals)
        return dataclasses.replace(self, words=words, totals=totals)

    def size_on_host(self) -> int:
        return int(to_host(self.totals)[0])

    def entries(self) -> "_EntryStream":
        """Each row's key, time and count, to be read a few at a time. Unused rows have zeros."""
        if isinstance(self.words, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(
                "This vocabulary is a template or is traced, so it has no keys to give."
            )
        return _EntryStream(self, self.slots.capacity)

    def keys(self) -> Iterator[np.ndarray]:
        """Yields the keys of the rows in use, on the host and a few at a time."""
        entries, size = self.entries(), self.size_on_host()
        bounds = chunk_bounds(jax.ShapeDtypeStruct((size, FIELDS), np.int32))
        for chunk in entries.read([boxes.of_rows(*own, entries.shape) for own in bounds]):
            yield np.ascontiguousarray(chunk[:, [LOW, HIGH]]).view(np.uint32)

    def _check(self) -> None:
        """Refuses arrays of other types, since a kernel would read them without checking."""
        found = [(x.shape, x.dtype) for x in (self.words, self.totals)]
        if found != [((self.slots.num_words,), np.int32), ((5,), np.int32)]:
            raise ValueError(
                f"This vocabulary's arrays have been changed, to {found}. Leave it out of a "
                "`jax.tree.map` that casts, cuts or stacks them."
            )


class _EntryStream(DeviceStream):
    """A directory's words as a table without the chains. It may have rows past the last entry."""

    keeps_other_rows = False

    def __init__(self, directory: Directory, num_rows: int) -> None:
        super().__init__(directory.words, (num_rows, FIELDS - 1))
        self._slots = directory.slots

    def holdings(self, device: jax.Device | None, stored: Box) -> list[Holding]:
        if len(stored[0]) < self._slots.num_words:
            raise ValueError("A vocabulary is split over devices. Give each device a whole copy.")
        return [Holding(device, boxes.whole(self.shape))]

    def get(self, buffer: Buffer, holding: Holding, box: Box) -> np.ndarray:
        entries = buffer[self._words(box)].reshape(-1, FIELDS)[:, _SAVED[box[1]]]
        return np.pad(entries, [(0, len(box[0]) - len(entries)), (0, 0)])

    def put(self, buffer: Buffer, holding: Holding, box: Box, values: np.ndarray) -> None:
        entries = np.array(buffer[self._words(box)]).reshape(-1, FIELDS)
        entries[:, _SAVED[box[1]]] = values[: len(entries)]
        buffer[self._words(box)] = entries.reshape(-1)

    def _words(self, box: Box) -> Box:
        rows = (min(row, self._slots.capacity) for row in (box[0].start, box[0].stop))
        return (range(*map(self._slots.entry_of, rows)),)


class SavedEntries(SavedLeaf):
    """A directory's words in a checkpoint. The chains are made anew, so that it can grow."""

    any_shape, dtype = True, np.dtype(np.int32)

    def __init__(self, directory: Directory, num_rows: int, is_of_tables: bool) -> None:
        self._directory, self.shape = directory, (num_rows, FIELDS - 1)
        self.ends_in_unknown_row = is_of_tables

    def stream(self) -> ArrayStream:
        self._directory.entries()  # Refuses a template.
        return _EntryStream(self._directory, self.shape[0])

    def restored(self, saved: ArrayStream) -> jax.Array:
        if saved.shape[0] > self.shape[0] or saved.shape[1:] != self.shape[1:]:
            raise ValueError(
                "The template's vocabulary has fewer rows than the saved one, so keys would be "
                "lost. A vocabulary can only grow."
            )
        return _EntryStream(self._directory, self.shape[0]).filled(saved)


def beside(totals: Any, array: Any) -> Any:
    """Places an array as `totals` is placed, which is whole on each of a directory's devices."""
    if isinstance(totals, np.ndarray):
        return array
    if isinstance(totals, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=totals.sharding)
    return placed_like(to_host(array), totals)


def portable(directory: Directory, num_rows: int, is_of_tables: bool) -> dict[str, Any]:
    return {"entries": SavedEntries(directory, num_rows, is_of_tables), "totals": directory.totals}


def restored(like: Directory, saved: dict[str, Any]) -> Directory:
    """The inverse of `portable`."""
    totals = saved["totals"]
    with meshes.outside_explicit_mesh():
        words = _relinked(like.slots, saved["entries"], to_host(totals)[0])
    is_on_host = isinstance(like.words, np.ndarray)
    return dataclasses.replace(like, words=np.array(words) if is_on_host else words, totals=totals)


_relinked = jax.jit(reference.relinked, static_argnums=0, donate_argnums=1)
