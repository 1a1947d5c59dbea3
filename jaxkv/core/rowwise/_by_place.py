"""The rows of the operations that go by a row's place, such as joining and overwriting rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import _axes, _draws
from ._graph import ArrayNode, Places, gathered
from ._windows import Windows

ReadPlaces = Callable[[ArrayNode, Places | None], Any]
"""Gives what is at some places of an array, or all of it."""

_MOST_WRITES = 32  # Each id is compared with each place that `.at[places].set` writes.
_MOST_PLACES = 2**31
# Those whose operands of the result's rank have its rows, along the same axis.
_WRITES = "dynamic_update_slice", "scatter", "scatter-add", "scatter-mul"
KEEP_THE_AXIS = "concatenate", "pad", "rev", "tile", *_WRITES


def rows_of(
    of: ReadPlaces, node: ArrayNode, places: Places, mixed: Sequence[int]
) -> jax.Array | None:
    """What is at some places, or None if that is not known to be a matter of place.

    `mixed` has the axes of the places along which the node's equation is not row-wise.
    """
    equation, operands = node.equation, node.operands
    if not all(0 < size < _MOST_PLACES for own in (node, *operands[:1]) for size in own.shape):
        return None
    if windows := Windows.of(node):
        return _in_windows(of, node, places, windows)
    if node.operation == "unstack" and equation.params["axis"] <= places.axis:
        return _unstacked(of, node, places, equation.params["axis"])
    if _is_gate(node, places):
        return _gated(of, node, places)
    if node.operation == "reshape" and (rows := _cut_into_tables(of, node, places)) is not None:
        return rows
    if len(mixed) != 1:
        return None
    (axis,), params, shape = mixed, equation.params, places.shape_in(node)
    ids, is_alone = places.ids[axis], len(places.ids) == 1
    match node.operation:
        case "iota":
            return lax.broadcast_in_dim(ids.astype(params["dtype"]), shape, [places.axis])
        case "random_bits" if is_alone and not _draws.why_not_by_position(equation):
            return _draws.drawn_rows(equation, of(operands[0], None), axis, ids)
        case "concatenate":
            return _joined(of, operands, places, axis, 0, jnp.zeros(shape, node.aval.dtype))
        case "stack" if axis != places.axis:
            inside = places.moved({x: None if x == axis else x - (x > axis) for x in places.ids})
            assert inside is not None
            rows = jnp.zeros(shape, node.aval.dtype)
            for number, part in enumerate(operands):
                own = jnp.expand_dims(of(part, inside.only(ids == number)), axis)
                rows = places.where(ids == number, own, rows)
            return rows
        case "pad":
            config = params["padding_config"]
            before, _, between = config[axis]
            if not between and not np.any(np.delete(config, axis, 0)):
                filler = jnp.full(shape, of(operands[1], None), node.aval.dtype)
                return _joined(of, operands[:1], places, axis, int(before), filler)
        case "rev":
            rows = of(operands[0], places.at(axis, node.shape[axis] - 1 - ids))
            return lax.rev(rows, [x for x in params["dimensions"] if x not in places.ids])
        case "tile" if tuple(params["reps"]) == _axes.with_size(
            [1] * len(operands[0].shape), axis, params["reps"][axis]
        ):
            return of(operands[0], places.at(axis, ids % operands[0].shape[axis]))
        case "reshape" if is_alone and params["dimensions"] is None:
            return _reshaped(of, node, places)
        case "scatter" | "scatter-add" | "scatter-mul":
            return _scattered(of, node, places, axis)
        case "dynamic_update_slice" if operands[1].shape == _axes.with_size(
            node.shape, axis, run := operands[1].shape[axis]
        ):
            start = jnp.clip(of(operands[2 + axis], None), 0, node.shape[axis] - run)
            start = start.astype(np.int32)
            kept = of(operands[0], places.only((ids < start) | (ids >= start + run)))
            return _joined(of, operands[1:2], places, axis, start, kept)
    return None


def merged_axes(before: Sequence[int], after: Sequence[int], axis: int) -> list[int]:
    """The axes of a reshape's operand that together are `axis` of its result, if any are."""
    for first in _axes.aligned_axes(before, after, axis):
        for stop in range(first + 1, len(before) + 1):
            if math.prod(before[first:stop]) == after[axis]:
                return [own for own in range(first, stop) if before[own] > 1]
    return []


def cuts_into_tables(node: ArrayNode) -> bool:
    """Whether a reshape splits the first axis of its operand in two, and changes no other."""
    before, after = node.operands[0].shape, node.shape
    is_split = len(after) == len(before) + 1 > 1 and after[2:] == before[1:]
    return is_split and node.equation.params["dimensions"] is None


def _cut_into_tables(of: ReadPlaces, node: ArrayNode, places: Places) -> jax.Array | None:
    """Row `r` of part `f` of `table.reshape(parts, rows, ...)` is row `f * rows + r` of it."""
    if not cuts_into_tables(node) or places.axis != 1 or max(places.ids) > 1:
        return None
    (parts, rows), ids, flags = node.shape[:2], places.ids[1], [places.needed, places.trained]
    if 0 in places.ids:
        ids = places.ids[0] * rows + ids
    else:  # The same rows of every part.
        ids = (lax.iota(np.int32, parts)[:, None] * rows + ids[None]).reshape(-1)
        flags = [None if own is None else jnp.tile(own, parts) for own in flags]
    found: jax.Array = of(node.operands[0], Places({0: ids}, 0, *flags))
    return found.reshape(places.shape_in(node))


def _in_windows(
    of: ReadPlaces, node: ArrayNode, places: Places, windows: Windows
) -> jax.Array | None:
    """Some places of a gather or a slice, read from its operand. None if that is not possible."""
    batch = dict(zip(windows.batch_axes, windows.batch_shape, strict=True))
    sources = {own: axis for axis, own in windows.result_axes.items()}
    axis = sources.get(places.axis, windows.row_axis)
    if axis is None or any(size > 1 and own not in places.ids for own, size in batch.items()):
        return None
    is_column_pick = all(windows.sizes[x] == windows.shape[x] for x in range(axis + 1))
    if (places.axis in batch and windows.sizes[axis] > 1) or (is_column_pick and not batch):
        return None
    indices, zeros = node.operands[1:], jnp.zeros(len(places), np.int32)
    if batch:  # Each place has a window of its own, so only those windows' starts are made.
        own = places.moved({x: list(batch).index(x) if x in batch else None for x in places.ids})
        first = of(indices[0], own) if own is None else own.listed(of(indices[0], own))
        columns = jnp.reshape(first, (-1, len(windows.indexed)))
        starts = {x: columns[:, i] for i, x in enumerate(windows.indexed)}
        numbers = node.equation.params["dimension_numbers"]
        paired = zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        )
        starts |= {int(x): places.ids.get(list(batch)[y], zeros) for x, y in paired}
    else:
        starts = windows.starts([of(index, None) for index in indices])
    starts = {x: jnp.broadcast_to(start, zeros.shape) for x, start in starts.items()}
    offsets = {axis: zeros} | {sources[x]: ids for x, ids in places.ids.items() if x in sources}
    within = places.replace(ids=offsets, axis=axis)
    entries = windows.entries(starts, within, lambda own: of(node.operands[0], own))
    shape = [1 if x in places.ids else size for x, size in enumerate(node.shape)]
    return places.unlisted(entries.reshape(len(places), *shape))


def _is_gate(node: ArrayNode, places: Places) -> bool:
    """Whether a node stops the gradient of some copies of a table, as `vmap` of a `cond` does."""
    if node.operation != "select_n" or len(node.operands) != 3:
        return False
    flags, closed, opened = node.operands
    return (
        closed.operation == "stop_gradient"
        and closed.operands[0] is opened
        and flags.operation == "broadcast_in_dim"
        and set(flags.equation.params["broadcast_dimensions"]) <= set(places.ids) - {places.axis}
    )


def _gated(of: ReadPlaces, node: ArrayNode, places: Places) -> jax.Array:
    """The rows of a node for which `_is_gate` holds.

    An example that does not take a branch must not list the rows that the branch reads.
    """
    flags, closed, opened = node.operands
    taken = places.listed(of(flags, places)).reshape(len(places), -1)[:, 0].astype(bool)
    return places.where(taken, of(opened, places.only(taken)), of(closed, places))


def _unstacked(of: ReadPlaces, node: ArrayNode, places: Places, axis: int) -> jax.Array:
    inside = places.moved({own: own + (own >= axis) for own in places.ids})
    assert inside is not None
    chosen = inside.at(axis, jnp.full(len(places), node.index, np.int32))
    return jnp.squeeze(of(node.operands[0], chosen), axis)


def _joined(
    of: ReadPlaces,
    parts: Sequence[ArrayNode],
    places: Places,
    axis: int,
    start: jax.Array | int,
    rows: jax.Array,
) -> jax.Array:
    """Puts in the rows of arrays that follow one another from `start` on."""
    for part in parts:
        if count := part.shape[axis]:
            ids = places.ids[axis] - start
            is_here = (ids >= 0) & (ids < count)
            own = of(part, places.at(axis, jnp.clip(ids, 0, count - 1)).only(is_here))
            rows = places.where(is_here, own, rows)
        start = start + count
    return rows


def _reshaped(of: ReadPlaces, node: ArrayNode, places: Places) -> jax.Array | None:
    (source,), axis = node.operands, places.axis
    before, shape, ids = source.shape, places.shape_in(node), places.ids[axis]
    if merged := merged_axes(before, node.shape, axis):  # As of stacked tables to one table.
        strides = {x: math.prod(before[x + 1 : merged[-1] + 1]) for x in merged}
        split = {x: ids // stride % before[x] for x, stride in strides.items()}
        return of(source, places.replace(ids=split, axis=merged[-1])).reshape(shape)
    for own in _axes.aligned_axes(before, node.shape, axis):
        run, rest = divmod(before[own], node.shape[axis])
        if not rest:  # Each row is made of several, as by `arange(n * d).reshape(n, d)`.
            flags = (
                x if x is None else jnp.repeat(x, run) for x in (places.needed, places.trained)
            )
            runs = ids[:, None] * run + lax.iota(np.int32, run)[None]
            return of(source, Places({own: runs.reshape(-1)}, own, *flags)).reshape(shape)
    return None


def _scattered(of: ReadPlaces, node: ArrayNode, places: Places, axis: int) -> jax.Array | None:
    """`table.at[rows].set(updates)` and its kin, for a few whole rows or runs of them."""
    (table, indices, updates), params, ids = node.operands, node.equation.params, places.ids[axis]
    numbers, writes = params["dimension_numbers"], math.prod(indices.shape[:-1])
    indexed, axes = list(numbers.scatter_dims_to_operand_dims), range(len(table.shape))
    kept = (own for own in axes if own not in numbers.inserted_window_dims)
    in_updates = dict(zip(kept, map(int, numbers.update_window_dims), strict=False))
    window = [updates.shape[in_updates[own]] if own in in_updates else 1 for own in axes]
    run = window[axis]
    if not (
        axis in indexed
        and not numbers.operand_batching_dims
        and tuple(window) == _axes.with_size(table.shape, axis, run)
        and 0 < writes <= _MOST_WRITES
        and run > 0
        # `.at[rows].apply` has a function of its own.
        and (node.operation != "scatter" or params["update_jaxpr"] is None)
    ):
        return None
    given = jnp.reshape(of(indices, None), (writes, len(indexed)))
    given = given if given.dtype.itemsize >= 4 else given.astype(np.int32)
    starts = jnp.clip(given, 0, np.array([[table.shape[x] - window[x] for x in indexed]], np.int32))
    offsets = ids[:, None] - starts[None, :, indexed.index(axis)].astype(np.int32)
    hits = (offsets >= 0) & (offsets < run)
    if params["mode"] != lax.GatherScatterMode.CLIP:
        hits &= jnp.all(starts == given, axis=1)[None]
    sources = jnp.where(hits, offsets + run * lax.iota(np.int32, writes)[None], -1)

    def written(source: jax.Array) -> jax.Array:
        own = places.at(axis, jnp.maximum(source, 0))
        if updates.shape == tuple(window) and len(in_updates) == len(window):  # It may be long.
            return of(updates, own.only(source >= 0))
        each = jnp.moveaxis(of(updates, None), [*in_updates.values()], range(-len(in_updates), 0))
        each = jnp.moveaxis(each.reshape(writes, *window), 0, axis)
        return gathered(each.reshape(_axes.with_size(window, axis, writes * run)), own)

    if node.operation == "scatter":
        last = sources.max(axis=1)  # The last write wins.
        return places.where(last >= 0, written(last), of(table, places.only(last < 0)))
    rows, combine = of(table, places), lax.add if node.operation == "scatter-add" else lax.mul
    for source in sources.T:
        rows = places.where(source >= 0, combine(rows, written(source)), rows)
    return rows
