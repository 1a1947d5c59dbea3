"""Pulling rows from their owners, and pushing gradients to them. All runs inside `shard_map`.

Only ids, rows and gradients travel, each distinct row once for each device that uses it, and all
tables share the same all-to-alls.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import PyTree, Shape, flatten, sum_dtype, widen
from jaxkv.kernels import Lookup, reference
from jaxkv.sparse import OWNERS, LookupEntries, RowSparse, add_rows, from_merged, per_row
from jaxkv.tables import RowLayout

from ._routes import capacity, route

ByName = Mapping[Any, jax.Array]
RowLayouts = Mapping[Any, RowLayout]


def pull(ids: ByName, layouts: RowLayouts, read: Callable[[ByName], ByName]) -> ByName:
    """The rows of this device's ids. `read` gives those of the rows that it owns.

    Ids that do not fit in their bucket take further rounds.
    """
    routes = {name: route(own, layouts[name]) for name, own in ids.items()}
    sizes = {name: capacity(len(own), layouts[name]) for name, own in ids.items()}
    needed = jnp.max(jnp.stack([-(-routes[name].fullest // sizes[name]) for name in ids]))

    def one_round(turn: jax.Array | int) -> tuple[jax.Array, ByName, ByName]:
        """How many rounds any device needs, the rows, and which of them this round has."""
        places = {k: routes[k].places(layouts[k], sizes[k], turn) for k in ids}
        buckets = {k: routes[k].buckets(layouts[k], sizes[k], places[k]) for k in ids}
        asked, rounds = _swapped((buckets, _to_all(needed)))
        found = read({name: rows.reshape(-1) for name, rows in asked.items()})
        found = _swapped({k: x.reshape(*asked[k].shape, *x.shape[1:]) for k, x in found.items()})
        # XLA unpacks only the rows that it reads, where a kernel would need whole buckets.
        rows = {k: reference.look_up(Lookup(lax.collapse(found[k], 0, 2), places[k])) for k in ids}
        return jnp.max(rounds), rows, {name: places[name] < asked[name].size for name in ids}

    def go_on(carry: tuple[jax.Array, jax.Array, ByName]) -> tuple[jax.Array, jax.Array, ByName]:
        turn, _, rows = carry
        rounds, new, is_new = one_round(turn)
        rows = {k: jnp.where(per_row(is_new[k], new[k]), new[k], rows[k]) for k in ids}
        return turn + 1, rounds, rows

    if not may_overflow({name: len(own) for name, own in ids.items()}, layouts):
        return one_round(0)[1]
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: one_round(0)[1]))
    return lax.while_loop(lambda x: x[0] < x[1], go_on, (jnp.int32(0), jnp.int32(1), zeros))[2]


def push(
    entries: Mapping[str, LookupEntries], layouts: RowLayouts, room: int | None
) -> tuple[dict[str, RowSparse], jax.Array]:
    """The gradients of the rows that this device owns, and whether all devices' ids had room.

    An optimizer takes all of a step's rows at once, so this has one round, of buckets with `room`.
    """
    sent, fits = {}, jnp.asarray(True)
    for name, (ids, values, counts) in entries.items():
        layout, way = layouts[name], route(ids, layouts[name])
        size = capacity(len(ids), layout, room)
        places, shape = way.places(layout, size), (layout.num_shards, size)

        def summed(values: Any, places: jax.Array = places, shape: Shape = shape) -> jax.Array:
            zeros = jnp.zeros((math.prod(shape), *values.shape[1:]), sum_dtype(values.dtype))
            return add_rows(zeros, places, widen(values)).reshape(*shape, *values.shape[1:])

        sent[name] = way.buckets(layout, size, places), summed(values), summed(counts)
        fits &= way.fullest <= size
    received, all_fit = _swapped((sent, _to_all(fits.astype(jnp.int32))))
    grads = {}
    for name, own in received.items():
        rows, sums, counts = (lax.collapse(array, 0, 2) for array in own)
        grads[name] = from_merged(rows, sums, counts, (layouts[name].shard_rows, *sums.shape[1:]))
    return grads, jnp.all(all_fit > 0)


def may_overflow(num_ids: Mapping[str, int], layouts: RowLayouts) -> bool:
    """Whether devices with this many ids each can have more than the usual buckets hold."""
    return any(capacity(n, layouts[k]) < capacity(n, layouts[k], None) for k, n in num_ids.items())


def room_needed(ids: ByName, layouts: RowLayouts) -> jax.Array:
    """The least `room` with which every device's ids fit."""
    rounds = [
        -(-route(own, layouts[name]).fullest // capacity(len(own), layouts[name]))
        for name, own in ids.items()
    ]
    most = lax.pmax(jnp.max(jnp.stack(rounds)), OWNERS)
    return 32 - lax.clz(jnp.maximum(most, 1) - 1)


def _to_all(number: jax.Array) -> jax.Array:
    return lax.broadcast(number, [lax.axis_size(OWNERS)])


def _swapped(tree: PyTree) -> PyTree:
    """An all-to-all of arrays whose first axis is the devices. Types of one size go together."""
    arrays, structure = flatten(tree)
    results = list(arrays)
    for size in sorted({array.dtype.itemsize for array in arrays}):
        chosen = [i for i, array in enumerate(arrays) if array.dtype.itemsize == size]
        word = jnp.dtype(f"uint{8 * size}")
        parts = [arrays[i].reshape(len(arrays[i]), -1).view(word) for i in chosen]
        received = lax.all_to_all(jnp.concatenate(parts, axis=1), OWNERS, 0, 0, tiled=True)
        bounds = list(itertools.accumulate(part.shape[1] for part in parts[:-1]))
        for i, part in zip(chosen, jnp.split(received, bounds, axis=1), strict=True):
            results[i] = part.view(arrays[i].dtype).reshape(arrays[i].shape)
    return structure.unflatten(results)
