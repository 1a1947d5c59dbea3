"""A bounded map from keys to rows, with a count and a time for each key.

A change has two halves. `plan` only reads, and `committed` only writes, so a step that is skipped
in between needs no copy to go back to.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv import kernels
from jaxkv.checkpoint import HostLeaf
from jaxkv.distributed import placed_like, to_host

from . import _xla
from ._slots import FIELDS, HIGH, LOW, MOST, NEXT, Plan, Slots

_NAME = "finding the rows of keys"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Directory:
    """Rows are given out from the first on, and then taken from the keys that `evict` picks.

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

    def find(self, keys: jax.Array) -> jax.Array:
        def natively(keys: jax.Array, words: jax.Array, totals: jax.Array) -> jax.Array:
            none = jnp.zeros(len(keys), bool)
            return kernels.plan_keys(slots.numbers, None, 0, keys, words, totals, none)[0]

        def reference(keys: jax.Array, words: jax.Array, _: jax.Array) -> jax.Array:
            return _xla.located(slots, keys, words)

        slots = self.slots
        return kernels.run(_NAME, reference, natively, keys, self.words, self.totals)  # type: ignore[no-any-return]

    def plan(self, keys: jax.Array, is_wanted: jax.Array) -> Plan:
        """Finds a row for each key that has none, if it `is_wanted` at its first listing."""
        slots, evict, count = self.slots, self.evict, len(keys)
        like = Plan(*(jax.ShapeDtypeStruct((size,), jnp.int32) for size in [count] * 4 + [3]))  # type: ignore[arg-type]
        reference = functools.partial(_xla.plan, slots, evict)
        natively = functools.partial(
            kernels.plan_keys, slots.numbers, evict, slots.most_samples(count)
        )
        operands = keys, self.words, self.totals, is_wanted
        return kernels.run(_NAME, reference, natively, *operands, like=like)  # type: ignore[no-any-return]

    def committed(self, keys: jax.Array, plan: Plan, is_taken: jax.Array) -> Self:
        """The directory after a plan that was made for it, or unchanged unless `is_taken`."""
        reference = functools.partial(_xla.commit, self.slots)
        natively = functools.partial(kernels.commit_keys, self.slots.numbers)
        operands = keys, self.words, self.totals, plan.rows, plan.counts, plan.fresh, is_taken
        like = jax.ShapeDtypeStruct(self.words.shape, jnp.int32)
        words = kernels.run("giving rows to keys", reference, natively, *operands, like=like)
        gains = jnp.append(jnp.stack([plan.tally[0] - plan.tally[1], jnp.int32(1)]), plan.tally)
        totals = self.totals + jnp.minimum(jnp.where(is_taken, gains, 0), MOST - self.totals)
        return dataclasses.replace(self, words=words, totals=totals)

    def entries(self) -> np.ndarray:
        """The entries of the rows in use, on the host."""
        if isinstance(self.words, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(
                "This vocabulary is a template or is traced, so it has no keys to give."
            )
        words, totals = (
            to_host(x) if isinstance(x, jax.Array) else x for x in (self.words, self.totals)
        )
        return np.array(self.slots.entries_in(words)[: totals[0]])

    def keys(self) -> np.ndarray:
        return np.ascontiguousarray(self.entries()[:, [LOW, HIGH]]).view(np.uint32)


class SavedEntries(HostLeaf):
    """A directory's words in a checkpoint: each row's key, time and count, with zeros if unused.

    The chains are made anew, so a directory of more rows can take them.
    """

    any_shape, dtype = True, np.dtype(np.int32)

    def __init__(self, directory: Directory, num_rows: int, is_of_tables: bool) -> None:
        self._directory, self.shape = directory, (num_rows, FIELDS - 1)
        self.ends_in_unknown_row = is_of_tables

    def to_host(self) -> np.ndarray:
        entries = np.delete(self._directory.entries(), NEXT, axis=1)
        return np.pad(entries, [(0, self.shape[0] - len(entries)), (0, 0)])

    def from_host(self, saved: np.ndarray) -> np.ndarray:
        if len(saved) > self.shape[0] or saved.shape[1:] != self.shape[1:]:
            raise ValueError(
                "The template's vocabulary has fewer rows than the saved one, so keys would be "
                "lost. A vocabulary can only grow."
            )
        return saved


def portable(directory: Directory, num_rows: int, is_of_tables: bool) -> dict[str, Any]:
    return {"entries": SavedEntries(directory, num_rows, is_of_tables), "totals": directory.totals}


def restored(like: Directory, saved: dict[str, Any]) -> Directory:
    """The inverse of `portable`."""
    totals = saved["totals"]
    size = (to_host(totals) if isinstance(totals, jax.Array) else totals)[0]
    words = like.slots.linked(np.insert(saved["entries"][:size], NEXT, 0, axis=1))
    is_on_host = isinstance(like.words, np.ndarray)
    return dataclasses.replace(
        like, words=words if is_on_host else placed_like(words, like.words), totals=totals
    )
