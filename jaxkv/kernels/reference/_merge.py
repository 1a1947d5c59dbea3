"""Merging the entries that list the same row.

Each id elects a leader, its first entry, and a segment sum adds the others to it. Only the
election differs between platforms.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import widen
from jaxkv.kernels.core import is_listed_by_id

from ._rows import per_row, take_rows
from ._scatter import scatter_add

_SLOTS_PER_ENTRY = 8  # Fewer cost a further round; more cost cache.
_GOLDEN_RATIO = 0x9E3779B1
_SCRAMBLER = 0x85EBCA6B


def summed(segments: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """The sums of `size` segments of values, in float32 or wider."""
    values = widen(values)
    if len(values) != size:
        return scatter_add(jnp.zeros((size, *values.shape[1:]), values.dtype), segments, values)
    stays = segments == _positions(segments)  # Most entries do, and need no scatter.
    start = jnp.where(per_row(stays, values), values, jnp.zeros((), values.dtype))
    return scatter_add(start, jnp.where(stays, size, segments), values)


@functools.partial(jax.jit, static_argnames="num_rows")
def merged_ids(ids: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """The ids of the merged list, and each entry's place in it."""
    size = ids.shape[0]
    if not size:
        return ids, ids
    given, ids = ids, jnp.where((ids >= 0) & (ids < num_rows), ids, num_rows)
    if is_listed_by_id(ids, num_rows):  # That needs no election.
        rows = jnp.arange(num_rows, dtype=jnp.int32)
        touched = _first_positions(ids, num_rows) < size
        return jnp.where(touched, rows, num_rows), given
    leaders = lax.platform_dependent(
        ids,
        cpu=lambda ids: leaders_by_hashing(ids, num_rows),
        default=lambda ids: leaders_by_sorting(ids, num_rows),
    )
    merged = jnp.where(leaders == _positions(ids), ids, num_rows)
    return merged, jnp.where(ids < num_rows, leaders, size)


def leaders_by_hashing(ids: jax.Array, num_rows: int) -> jax.Array:
    """The position of the first entry with each entry's id. For CPUs, where sorting is slow.

    Entries claim the slots of a hash table, and the earliest wins. Those that lost to another id
    try again under a new hash function. Every round settles at least one id; three usually
    settle all.
    """
    size = ids.shape[0]
    bits = min((_SLOTS_PER_ENTRY * size - 1).bit_length(), 30)
    if num_rows < 2**bits:
        return take_rows(_first_positions(ids, num_rows + 1), ids)

    def elect(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        leaders, multiplier = carry
        waiting = leaders == size
        slots = jnp.where(waiting, _hash(ids, multiplier, bits), 2**bits)
        winners = take_rows(_first_positions(slots, 2**bits), slots)
        leaders = jnp.where(waiting & (take_rows(ids, winners) == ids), winners, leaders)
        return leaders, multiplier * jnp.uint32(_GOLDEN_RATIO)

    start = lax.full_like(ids, size), jnp.uint32(_GOLDEN_RATIO)
    return lax.while_loop(lambda carry: jnp.any(carry[0] == size), elect, start)[0]


def leaders_by_sorting(ids: jax.Array, num_rows: int) -> jax.Array:
    """The same as `leaders_by_hashing`, with no data-dependent loop. For GPUs and TPUs."""
    del num_rows
    positions = _positions(ids)
    sorted_ids, order = lax.sort_key_val(ids, positions, is_stable=True)
    starts_run = sorted_ids != jnp.roll(sorted_ids, 1)
    run_starts = lax.cummax(jnp.where(starts_run, positions, 0))
    return jnp.zeros_like(order).at[order].set(take_rows(order, run_starts), unique_indices=True)


def _positions(ids: jax.Array) -> jax.Array:
    return jnp.arange(ids.shape[0], dtype=jnp.int32)


def _first_positions(slots: jax.Array, num_slots: int) -> jax.Array:
    """The first position that names each slot, or the number of positions if none does."""
    unclaimed = jnp.full(num_slots, slots.shape[0], jnp.int32)
    return unclaimed.at[slots].min(_positions(slots), mode="drop", wrap_negative_indices=False)


def _hash(ids: jax.Array, multiplier: jax.Array, bits: int) -> jax.Array:
    mixed = ids.astype(jnp.uint32) * multiplier
    # A product alone sends ids of certain strides to a handful of slots.
    mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(_SCRAMBLER)
    return (mixed >> (32 - bits)).astype(jnp.int32)
