"""Finding and changing the rows of keys in XLA, for any platform, as the kernels do.

Users can change a vocabulary's arrays, so no link is trusted. One that leads to no entry, or back
to an earlier one, ends its chain.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import mix32, ordering

from . import _slots
from ._slots import COUNT, HIGH, LOW, MOST, NEXT, SEEN, Plan, Slots

_LINKED_AT_ONCE = 4096


class _Trail(NamedTuple):
    """For Brent's test of cycles: each walk's entry at the last turn that was a power of two."""

    turn: jax.Array
    marks: jax.Array

    @classmethod
    def new(cls, like: jax.Array) -> "_Trail":
        return cls(jnp.int32(1), jnp.zeros_like(like))


def located(slots: Slots, keys: jax.Array, words: jax.Array) -> jax.Array:
    """The row of each key, or -1."""
    low, high = _halves(keys)

    def is_passed(entries: jax.Array) -> jax.Array:
        differs = (_read(words, entries + LOW) != low) | (_read(words, entries + HIGH) != high)
        return (entries > 0) & differs

    def follow(carry: tuple[jax.Array, jax.Array, _Trail]) -> tuple[jax.Array, jax.Array, _Trail]:
        entries, is_walking, trail = carry
        following, trail = _followed(slots, words, entries + NEXT, trail)
        entries = jnp.where(is_walking, following, entries)
        return entries, is_passed(entries), trail

    first, trail = _followed(slots, words, slots.head_of(low, high), _Trail.new(low))
    entries, *_ = lax.while_loop(lambda x: jnp.any(x[1]), follow, (first, is_passed(first), trail))
    return jnp.where(entries > 0, slots.row_of(entries), -1)


def plan(
    slots: Slots,
    evict: str | None,
    keys: jax.Array,
    words: jax.Array,
    totals: jax.Array,
    is_wanted: jax.Array,
) -> Plan:
    totals = totals.at[0].set(jnp.clip(totals[0], 0, slots.capacity))
    count, size = len(keys), totals[0]
    firsts, rows = _first_listings(keys), located(slots, keys, words)
    is_key = jnp.any(keys != _slots.PADDING_KEY[None], axis=1)
    times = jnp.zeros(count, jnp.int32).at[firsts].add(is_key.astype(jnp.int32))
    before = jnp.where((times > 0) & (rows >= 0), _read(words, slots.entry_of(rows) + COUNT), 0)
    is_missing = (times > 0) & (rows < 0) & is_wanted
    missing, ranks = _total(is_missing), jnp.cumsum(is_missing, dtype=jnp.int32) - 1
    unused = jnp.minimum(missing, slots.capacity - size)
    victims, evicted = jnp.zeros_like(rows), jnp.zeros_like(unused)
    if evict:
        given = slots, evict, words, totals, rows, missing - unused, _total(times > 0)
        none = victims, evicted
        victims, evicted = lax.cond(missing > unused, lambda: _victims(*given), lambda: none)
    admitted = unused + evicted
    is_new = is_missing & (ranks < admitted)
    new_rows = jnp.where(ranks < unused, size + ranks, _read(victims, ranks - unused))
    return Plan(
        jnp.where(is_new, new_rows, rows)[firsts],
        is_new[firsts].astype(jnp.int32),
        times + jnp.minimum(before, MOST - times),
        _listed(is_new, lax.iota(jnp.int32, count), count),
        jnp.stack([admitted, evicted, missing - admitted]),
    )


def commit(
    slots: Slots,
    keys: jax.Array,
    words: jax.Array,
    totals: jax.Array,
    rows: jax.Array,
    counts: jax.Array,
    fresh: jax.Array,
    is_taken: jax.Array,
) -> jax.Array:
    fresh = ordering.after_whole(fresh, [rows, counts])  # These were read from the words.
    is_new, own = is_taken & (fresh < len(keys)), _read(rows, fresh)
    entries = slots.entry_of(own)
    words = _unlinked(slots, words, entries, is_new & (own < totals[0]))
    words = _linked(slots, words, entries, _read(keys, fresh), is_new)
    clock = jnp.where(counts > 0, totals[1], 0)
    scores = {SEEN: clock, COUNT: jnp.maximum(counts, 0)}
    for field, values in scores.items():
        words = _write(
            words, slots.entry_of(rows) + field, values, is_taken & (counts != 0) & (rows >= 0)
        )
    return words


def relinked(slots: Slots, words: jax.Array, size: jax.Array) -> jax.Array:
    """Builds the hash chains of the first `size` entries, in words that have no chains yet."""
    count = min(slots.capacity, _LINKED_AT_ONCE)

    def link(turn: jax.Array, words: jax.Array) -> jax.Array:
        rows = turn * count + lax.iota(jnp.int32, count)
        entries = slots.entry_of(rows)
        halves = jnp.stack([_read(words, entries + LOW), _read(words, entries + HIGH)], axis=1)
        keys = lax.bitcast_convert_type(halves, jnp.uint32)
        return _linked(slots, words, entries, keys, rows < size)

    size = jnp.clip(size, 0, slots.capacity)
    return lax.fori_loop(jnp.int32(0), -(-size // count), link, words)


def _first_listings(keys: jax.Array) -> jax.Array:
    """For each key, the first position that has it."""
    places = lax.iota(jnp.int32, len(keys))
    low, high, order = lax.sort((*_halves(keys), places), num_keys=3)
    is_first = (low != jnp.roll(low, 1)) | (high != jnp.roll(high, 1))
    return jnp.zeros_like(order).at[order].set(order[lax.cummax(jnp.where(is_first, places, 0))])


def _victims(
    slots: Slots,
    evict: str,
    words: jax.Array,
    totals: jax.Array,
    present: jax.Array,
    needed: jax.Array,
    distinct: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Chooses up to `needed` rows to evict, and returns them and their count.

    It samples one row from each of equal ranges of the rows, and picks the least used. Rows that
    are `present` in the batch are never picked.
    """
    size, clock = totals[0], totals[1].astype(jnp.uint32)
    # It must have enough rows besides those of the batch's own keys.
    count = jnp.maximum(_slots.SAMPLES_PER_KEY * needed + _slots.LEAST_SAMPLES, needed + distinct)
    count = jnp.minimum(count, size)
    gap, longer = jnp.divmod(size, jnp.maximum(count, 1))
    places = lax.iota(jnp.int32, slots.most_samples(len(present)))
    gaps = jnp.maximum(gap + (places < longer).astype(jnp.int32), 1).astype(jnp.uint32)
    jitter = (mix32(places.astype(jnp.uint32) + mix32(clock)) % gaps).astype(jnp.int32)
    rows = places * gap + jnp.minimum(places, longer) + jitter
    is_kept = (places >= count) | jnp.isin(rows, present, method="binary_search")
    fields = (SEEN, COUNT) if evict == "lru" else (COUNT, SEEN)
    scores = [_read(words, slots.entry_of(rows) + field) for field in fields]
    *_, order = lax.sort((is_kept, *scores, places), num_keys=4)
    evicted = jnp.minimum(needed, _total(~is_kept))
    is_chosen = jnp.zeros_like(is_kept).at[order].set(places < evicted)
    return _listed(is_chosen, rows, len(present)), evicted


def _unlinked(
    slots: Slots, words: jax.Array, entries: jax.Array, is_evicted: jax.Array
) -> jax.Array:
    """Removes the evicted entries from their chains.

    Each entry walks its own chain. Walks of the same chain write the same words, so do not clash.
    """
    links = slots.head_of(_read(words, entries + LOW), _read(words, entries + HIGH))
    # A negative count marks them. It depends on the read before it, or XLA would copy the words.
    words = _write(words, entries + COUNT, -1 - links, is_evicted)

    def step(
        carry: tuple[jax.Array, jax.Array, jax.Array, _Trail],
    ) -> tuple[jax.Array, jax.Array, jax.Array, _Trail]:
        words, links, is_walking, trail = carry
        here, trail = _followed(slots, words, links, trail)
        is_walking &= here > 0
        is_gone = is_walking & (_read(words, here + COUNT) < 0)
        words = _write(words, links, _read(words, here + NEXT), is_gone)
        return words, jnp.where(is_walking & ~is_gone, here + NEXT, links), is_walking, trail

    first = words, links, is_evicted, _Trail.new(links)
    return lax.while_loop(lambda x: jnp.any(x[2]), step, first)[0]


def _followed(
    slots: Slots, words: jax.Array, links: jax.Array, trail: _Trail
) -> tuple[jax.Array, _Trail]:
    """The entries that some links lead to, or 0."""
    entries, (turn, marks) = _read(words, links), trail
    is_entry = (entries >= slots.entry_of(0)) & (entries <= slots.entry_of(slots.capacity - 1))
    entries = jnp.where(is_entry & (entries != marks), entries, 0)
    return entries, _Trail(turn + 1, jnp.where(turn & (turn - 1), marks, entries))


def _linked(
    slots: Slots, words: jax.Array, entries: jax.Array, keys: jax.Array, is_new: jax.Array
) -> jax.Array:
    """Puts entries at the front of their chains, after chaining those of one bucket together."""
    low, high = _halves(keys)
    heads = jnp.where(is_new, slots.head_of(low, high), slots.buckets)
    heads, entries, low, high = lax.sort((heads, entries, low, high), num_keys=2)
    is_new, gap = heads < slots.buckets, jnp.full(1, -1, jnp.int32)
    is_first, is_last = jnp.diff(heads, prepend=gap) != 0, jnp.diff(heads, append=gap) != 0
    following = jnp.where(is_first, _read(words, heads), jnp.roll(entries, 1))
    places = jnp.concatenate([entries + NEXT, entries + LOW, entries + HIGH, heads])
    flags = jnp.concatenate([is_new, is_new, is_new, is_new & is_last])
    return _write(words, places, jnp.concatenate([following, low, high, entries]), flags)


def _halves(keys: jax.Array) -> tuple[jax.Array, ...]:
    return jnp.unstack(lax.bitcast_convert_type(keys, jnp.int32), axis=1)


def _total(flags: jax.Array) -> jax.Array:
    return jnp.sum(flags, dtype=jnp.int32)


def _listed(flags: jax.Array, values: jax.Array, size: int) -> jax.Array:
    """The flagged values, padded to `size` with that number."""
    places = jnp.cumsum(flags, dtype=jnp.int32) - 1
    return _write(jnp.full(size, size, jnp.int32), places, values, flags)


def _read(array: jax.Array, places: jax.Array) -> jax.Array:
    return array.at[places].get(mode="clip", wrap_negative_indices=False)


def _write(array: jax.Array, places: jax.Array, values: jax.Array, flags: jax.Array) -> jax.Array:
    places = jnp.where(flags, places, len(array))
    return array.at[places].set(values, mode="drop", wrap_negative_indices=False)
