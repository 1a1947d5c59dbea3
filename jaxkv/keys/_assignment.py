"""The two halves of `Vocabulary.assign`, with the counts of the keys that wait."""

import copy
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv.core import warn
from jaxkv.kernels.reference import FORGET, PADDING_KEY, Plan

if TYPE_CHECKING:
    from ._vocabulary import Vocabulary

TALLY = "admitted", "evicted", "refused"


class Assignment(NamedTuple):
    """What a vector of keys would change: in the rows, and in the counts of keys that wait."""

    keys: jax.Array
    rows: Plan
    waiting_keys: jax.Array | None = None
    waiting: Plan | None = None


def planned(vocabulary: "Vocabulary", keys: jax.Array) -> Assignment:
    """The first half of `assign`, for a vector of keys. It changes nothing."""
    rows, waiting, every = vocabulary._rows, vocabulary._waiting, jnp.ones(len(keys), bool)
    for key in np.array(vocabulary._record.padding.keys, "<u8")[:, None].view("<u4"):
        keys = jnp.where(jnp.all(keys == key[None], 1)[:, None], PADDING_KEY[None], keys)
    if waiting is None:
        return Assignment(keys, rows.plan(keys, every))
    missing = jnp.where((rows.find(keys) < 0)[:, None], keys, PADDING_KEY[None])
    seen = waiting.plan(missing, every)
    plan = rows.plan(keys, seen.counts >= vocabulary.min_count)
    is_admitted = (plan.is_new > 0) & (seen.counts > 0)
    return Assignment(
        keys,
        plan._replace(counts=jnp.where(is_admitted, seen.counts, plan.counts)),
        missing,
        seen._replace(counts=jnp.where(is_admitted, FORGET, seen.counts)),
    )


def committed(
    vocabulary: "Vocabulary", assignment: Assignment, is_taken: ArrayLike
) -> "Vocabulary":
    """The second half of `assign`: the vocabulary after an assignment, if `is_taken`."""
    new, is_taken = copy.copy(vocabulary), jnp.asarray(is_taken)
    new._rows = new._rows.committed(assignment.keys, assignment.rows, is_taken)
    if new._waiting is not None:
        assert assignment.waiting_keys is not None and assignment.waiting is not None
        new._waiting = new._waiting.committed(assignment.waiting_keys, assignment.waiting, is_taken)
    return new


def may_refuse(vocabulary: "Vocabulary", num_keys: int, size: int | None = None) -> bool:
    """Whether a batch may find no room, if at most `size` rows are in use."""
    if vocabulary.evict is not None:
        return num_keys >= vocabulary.num_rows
    return size is None or size + num_keys >= vocabulary.num_rows


def warn_of_refusals(
    subject: str, num_rows: int, evict: str | None, refused: jax.Array | bool
) -> None:
    if np.any(refused):
        cause = "one batch has more keys than that" if evict else "it is full and has evict=None"
        warn(
            f"{subject} of {num_rows:,} rows refuses new keys, since {cause}. They get the row -1, "
            f"and count as 'refused'. Give it more rows{'' if evict else ', or let it evict'}."
        )
