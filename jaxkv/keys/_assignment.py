"""The two halves of `Vocabulary.assign`, with the counts of the keys that wait."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv import kernels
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


def planned(vocabularies: Sequence["Vocabulary"], keys: Sequence[jax.Array]) -> list[Assignment]:
    """The first half of `assign`, for a vector of keys for each vocabulary. It changes nothing.

    The vocabularies go through each operation together, since on a GPU they share its launches.
    """
    batches = [x._rows.given(_padded(x, own)) for x, own in zip(vocabularies, keys, strict=True)]
    are_wanted = [jnp.ones(len(own), bool) for own in keys]
    waiting = {i: x._waiting for i, x in enumerate(vocabularies) if x._waiting is not None}
    missing = {
        i: waiting[i].given(jnp.where((rows < 0)[:, None], batches[i].keys, PADDING_KEY[None]))
        for i, rows in zip(waiting, kernels.find_each([batches[i] for i in waiting]), strict=True)
    }
    plans = kernels.plan_each(list(missing.values()), [are_wanted[i] for i in waiting])
    seen = dict(zip(waiting, plans, strict=True))
    for i, plan in seen.items():
        are_wanted[i] = plan.counts >= vocabularies[i].min_count
    return [
        _having_waited(batches[i].keys, plan, missing[i].keys, seen[i])
        if i in waiting
        else Assignment(batches[i].keys, plan)
        for i, plan in enumerate(kernels.plan_each(batches, are_wanted))
    ]


def _padded(vocabulary: "Vocabulary", keys: jax.Array) -> jax.Array:
    for key in np.array(vocabulary._record.padding.keys, "<u8")[:, None].view("<u4"):
        keys = jnp.where(jnp.all(keys == key[None], 1)[:, None], PADDING_KEY[None], keys)
    return keys


def _having_waited(keys: jax.Array, plan: Plan, missing: jax.Array, seen: Plan) -> Assignment:
    """An admitted key takes its count with it, and stops waiting."""
    is_admitted = (plan.is_new > 0) & (seen.counts > 0)
    return Assignment(
        keys,
        plan._replace(counts=jnp.where(is_admitted, seen.counts, plan.counts)),
        missing,
        seen._replace(counts=jnp.where(is_admitted, FORGET, seen.counts)),
    )


def committed(
    vocabularies: Sequence["Vocabulary"], assignments: Sequence[Assignment], is_taken: ArrayLike
) -> list["Vocabulary"]:
    """The second half of `assign`: each vocabulary after its assignment, if `is_taken`."""
    results, is_taken = list(map(copy.copy, vocabularies)), jnp.asarray(is_taken)
    changes = [
        (vocabulary, name, keys, plan)
        for vocabulary, own in zip(results, assignments, strict=True)
        for name, keys, plan in [("_rows", *own[:2]), ("_waiting", *own[2:])]
        if plan is not None
    ]
    batches = [getattr(vocabulary, name).given(keys) for vocabulary, name, keys, _ in changes]
    made = kernels.commit_each(batches, [plan for *_, plan in changes], is_taken)
    for (vocabulary, name, _, plan), words in zip(changes, made, strict=True):
        setattr(vocabulary, name, getattr(vocabulary, name).after(plan, words, is_taken))
    return results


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
