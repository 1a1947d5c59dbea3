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
        refused: How many have found no slot. Unless it is 0, the plan has changed nothing.
        distinct: How many rows the batch needs.
        lookups: How many of its ids count for the hit rate.
        misses: How many of those were not in the cache.
        ids: The rows that enter, followed by padding.
        slots: Where they go.
    """

    admitted: int
    evicted: int
    refused: int
    distinct: int
    lookups: int
    misses: int
    ids: np.ndarray
    slots: np.ndarray

    @classmethod
    def read(cls, report: jax.Array) -> "Moves":
        """Waits for a report of `planned`. That is one array, since each costs Python its time."""
        numbers, count = np.asarray(report), len(cls._fields) - 2
        return cls(*numbers[:count].tolist(), *numbers[count:].reshape(2, -1))


def planned(
    directory: Directory, ids: jax.Array, counted: slice, num_rows: int, capacity: int
) -> tuple[Directory, jax.Array, jax.Array]:
    """The next directory, each id's slot, and a report for `Moves.read`.

    The slot of padding is `capacity`. The ids at the places `counted` make up the hit rate.
    """
    layout, is_id = Slots(capacity), (ids >= 0) & (ids < num_rows)
    keys = _keys(ids, is_id)
    plan = kernels.plan_keys(layout, "lru", keys, *directory, jnp.ones(len(ids), bool))
    fits = plan.tally[2] == 0
    words = kernels.commit_keys(layout, keys, *directory, plan, fits)
    gains = jnp.where(fits, jnp.stack([plan.tally[0] - plan.tally[1], jnp.int32(1)]), 0)
    totals = directory.totals + jnp.minimum(gains, MOST - directory.totals)
    flags = plan.counts > 0, is_id[counted], plan.is_new[counted]
    sums = jnp.stack([jnp.sum(own, dtype=jnp.int32) for own in flags])
    fresh = [x.at[plan.fresh].get(mode="fill", fill_value=MAX_ROWS) for x in (ids, plan.rows)]
    slots = jnp.where(plan.rows < 0, capacity, plan.rows)
    return Directory(words, totals), slots, jnp.concatenate([plan.tally, sums, *fresh])


def found(directory: Directory, ids: jax.Array, capacity: int) -> jax.Array:
    """The slot of each id, or -1."""
    return kernels.find_keys(Slots(capacity), _keys(ids, ids < MAX_ROWS), *directory)


def _keys(ids: jax.Array, is_id: jax.Array) -> jax.Array:
    keys = jnp.stack([ids, jnp.zeros_like(ids)], axis=1).astype(jnp.uint32)
    return jnp.where(is_id[:, None], keys, PADDING_KEY[None])
