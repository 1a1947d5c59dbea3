"""Where a device's ids go in an all-to-all: it has a *bucket* of distinct rows for each owner."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.sparse import MAX_ROWS, merge, pad_out_of_range, take_rows
from jaxkv.tables import RowLayout

_DEVIATIONS = 5  # Of a bucket's size from its mean, if ids are spread evenly.


def capacity(num_ids: int, layout: RowLayout, room: int | None = 0) -> int:
    """The size of a bucket: the usual one doubled `room` times, or with None the most needed."""
    most = max(min(num_ids, layout.shard_rows), 1)
    if room is None:
        return most
    mean = num_ids / layout.num_shards
    return min(max(math.ceil(mean + _DEVIATIONS * math.sqrt(mean)), 1) << room, most)


class Route(NamedTuple):
    """One device's ids, by their owners.

    Attributes:
        owners: The owner of each id. That of padding is the number of owners.
        rows: Its row there.
        ranks: Its place among the distinct ids for that owner.
        fullest: The most distinct ids that any owner gets.
    """

    owners: jax.Array
    rows: jax.Array
    ranks: jax.Array
    fullest: jax.Array

    def places(self, layout: RowLayout, size: int, turn: jax.Array | int = 0) -> jax.Array:
        """Where each id is in the buckets of one round, or past their end if it is in another."""
        ranks = self.ranks - turn * size
        is_sent = (ranks >= 0) & (ranks < size) & (self.owners < layout.num_shards)
        return jnp.where(is_sent, self.owners * size + ranks, layout.num_shards * size)

    def buckets(self, layout: RowLayout, size: int, places: jax.Array) -> jax.Array:
        """The rows to ask each owner for, and then padding."""
        padding = jnp.full(layout.num_shards * size, layout.shard_rows, jnp.int32)
        return padding.at[places].set(self.rows, mode="drop").reshape(layout.num_shards, size)


@functools.partial(jax.jit, static_argnums=1)
def route(ids: jax.Array, layout: RowLayout) -> Route:
    """Plans the way of a vector of ids, of which any that is out of range is padding."""
    count, ids = layout.num_shards, pad_out_of_range(ids, layout.num_rows)

    def owners_of(ids: jax.Array) -> jax.Array:
        return jnp.where(ids < layout.num_rows, layout.locate(ids)[0], count)

    distinct = merge(ids, layout.num_rows)
    # Counted before the sort, which a program that needs only `fullest` then leaves out.
    sizes = jnp.zeros(count, jnp.int32).at[owners_of(distinct.ids)].add(1, mode="drop")
    owners, order = _sorted(owners_of(distinct.ids), count)
    starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
    ranks = lax.iota(jnp.int32, len(order)) - take_rows(starts, owners)
    ranks = jnp.zeros_like(order).at[order].set(ranks, unique_indices=True)
    ranks = take_rows(ranks, distinct.segments)
    return Route(owners_of(ids), layout.locate(ids)[1], ranks, jnp.max(sizes))


def _sorted(owners: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The owners in order, and where each was. A CPU sorts one array far faster than a pair."""
    size = max(len(owners), 1)
    positions = lax.iota(jnp.int32, len(owners))
    if (count + 1) * size > MAX_ROWS:
        return lax.sort_key_val(owners, positions)
    return jnp.divmod(lax.sort(owners * size + positions, is_stable=False), size)
