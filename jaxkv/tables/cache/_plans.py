"""Giving ids their slots. This runs on the host, a step ahead of the rows' moves if it can."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv import kernels
from jaxkv.kernels.reference import FIELDS, MOST, PADDING_KEY, SEEN, Slots
from jaxkv.sparse import MAX_ROWS


class Directory(NamedTuple):
    """The arrays of a directory whose keys are a table's ids, and whose rows are slots."""

    words: jax.Array
    totals: jax.Array

    @classmethod
    def empty(cls, capacity: int) -> "Directory":
        return cls(jnp.zeros(Slots(capacity).num_words, jnp.int32), jnp.array([0, 1], jnp.int32))

    def seen_since(self, time: int, capacity: int) -> tuple[np.ndarray, int]:
        """The slots in the plans from that time on, and the time of the next plan."""
        (size, now), first = np.asarray(self.totals).tolist(), Slots(capacity).entry_of(0)
        times = np.asarray(self.words)[first + SEEN :: FIELDS][:size]
        return np.flatnonzero(times >= time), now


class Moves(NamedTuple):
    """What a plan asks for.

    Attributes:
        admitted: How many rows enter.
        evicted: How many of those take the slot of another.
        needed: If they do not all fit, how many rows the batch has, and otherwise 0. Such a plan
            has changed nothing.
        lookups: How many of its ids count for the hit rate.
        misses: How many of those were not in the cache.
        ids: The rows that enter.
        slots: Where they go.
    """

    admitted: int
    evicted: int
    needed: int
    lookups: int
    misses: int
    ids: np.ndarray
    slots: np.ndarray


class Report(NamedTuple):
    """A plan as its program gives it. NumPy picks out the few misses sooner than XLA could.

    Attributes:
        ids: The batch's ids.
        slots: The slot of each. That of padding is -1.
        is_new: Whether each of the last ids, which count for the hit rate, was missing.
        fresh: As in a `Plan`, like `tally`.
    """

    ids: jax.Array
    slots: jax.Array
    is_new: jax.Array
    fresh: jax.Array
    tally: jax.Array

    def count_slots(self) -> int:
        """How many distinct slots the batch has been given."""
        slots = np.asarray(self.slots)
        return len(np.unique(slots[slots >= 0]))

    def read(self) -> Moves:
        """Waits for the plan."""
        ids, slots, is_new, fresh, tally = map(np.asarray, self)
        admitted, evicted, refused = tally.tolist()
        needed = refused + self.count_slots() if refused else 0
        lookups = int(np.count_nonzero(slots[len(slots) - len(is_new) :] >= 0))
        counts, fresh = (needed, lookups, int(np.count_nonzero(is_new))), fresh[:admitted]
        return Moves(admitted, evicted, *counts, ids.take(fresh), slots.take(fresh))


def planned(
    directory: Directory, ids: jax.Array, uncounted: int, num_rows: int, capacity: int
) -> tuple[Directory, Report]:
    """The directory once `ids` have slots. The first `uncounted` are left out of the hit rate."""
    layout, keys = Slots(capacity), _keys(ids, (ids >= 0) & (ids < num_rows))
    plan = kernels.plan_keys(layout, "lru", keys, *directory, jnp.ones(len(ids), bool))
    fits = plan.tally[2] == 0
    words = kernels.commit_keys(layout, keys, *directory, plan, fits)
    gains = jnp.where(fits, jnp.stack([plan.tally[0] - plan.tally[1], jnp.int32(1)]), 0)
    totals = directory.totals + jnp.minimum(gains, MOST - directory.totals)
    report = Report(ids, plan.rows, plan.is_new[uncounted:], plan.fresh, plan.tally)
    return Directory(words, totals), report


def found(directory: Directory, ids: jax.Array, capacity: int) -> jax.Array:
    """The slot of each id, or -1."""
    return kernels.find_keys(Slots(capacity), _keys(ids, ids < MAX_ROWS), *directory)


def _keys(ids: jax.Array, is_id: jax.Array) -> jax.Array:
    keys = jnp.stack([ids, jnp.zeros_like(ids)], axis=1).astype(jnp.uint32)
    return jnp.where(is_id[:, None], keys, PADDING_KEY[None])
