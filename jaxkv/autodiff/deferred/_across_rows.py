"""Equations that pick among the rows of a `Deferred`, or reduce them, without ordering them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxkv.core import rowwise
from jaxkv.core.tracing import Equation, jaxprs
from jaxkv.sparse import as_ids, pad_out_of_range

from ._deferred import Cause, Deferred, Order, Recipe, padded_with, row_by_row, wholes
from ._waves import Task


def apply_deferred(equation: Equation, operands: Sequence[Any], cause: Cause) -> Task[list[Any]]:
    """The results of an equation with a `Deferred` among its operands. They may be such too."""
    deferred = [i for i, operand in enumerate(operands) if isinstance(operand, Deferred)]
    if not deferred:
        return jaxprs.bind(equation, operands)
    lead = max(deferred, key=lambda i: operands[i].weight)
    if results := row_by_row(equation, operands, lead, cause):
        return results
    name, result = equation.primitive.name, None
    if name in _READS and 0 in deferred and not rowwise.is_explicitly_split(equation):
        result = yield from _READS[name](equation, operands[0], *wholes(operands[1:], cause))
    elif name == "dot_general" and operands[lead].order:
        result = _summed_product(equation, operands, lead, cause)
    elif name == "top_k" and operands[0].order and operands[0].mesh:
        return _top_k(equation, operands[0], cause)
    elif name in rowwise.REDUCTIONS and operands[0].order:
        result = _reduced(equation, operands[0])
    return jaxprs.bind(equation, wholes(operands, cause)) if result is None else [result]


def _gather(equation: Equation, table: Deferred, indices: Any) -> Task[Any]:
    """Fetches the rows that the windows span, and gathers from those."""
    indexed = list(equation.params["dimension_numbers"].start_index_map)
    size = equation.params["slice_sizes"][table.axis]
    if table.axis not in indexed or not rowwise.are_few(size, table.count):
        return None
    if not all(jaxprs.shape_of(equation.outvars[0])):
        return jnp.zeros_like(equation.outvars[0].aval)  # type: ignore[arg-type]
    indices, column = jnp.asarray(as_ids(jnp.asarray(indices))), indexed.index(table.axis)
    starts, last = indices[..., column].reshape(-1), table.count - size
    ids = jnp.clip(starts, 0, last).astype(np.int32)
    if size == 1:
        rows, places = yield from table.find(ids)
    else:
        rows = yield from table.rows((ids[:, None] + lax.iota(np.int32, size)[None]).reshape(-1))
        places = size * lax.iota(np.int32, len(ids))
    if equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        is_inside = pad_out_of_range(starts, last + 1) <= last
        places = jnp.where(is_inside, places, rows.shape[table.axis])
    indices = indices.at[..., column].set(places.reshape(indices.shape[:-1]).astype(indices.dtype))
    operands = rows, indices if table.recipe else table.everywhere(indices)
    unordered = {"indices_are_sorted": False, "unique_indices": False}
    return rowwise.bind_anywhere(equation, operands, **unordered)[0]


def _dynamic_slice(equation: Equation, table: Deferred, *starts: Any) -> Task[Any]:
    size = equation.params["slice_sizes"][table.axis]
    if not rowwise.are_few(size, table.count):
        return None
    start = jnp.asarray(starts[table.axis])
    first = jnp.clip(as_ids(start), 0, table.count - size).astype(np.int32)
    rows = yield from table.rows(first + lax.iota(np.int32, size))
    return rowwise.bind_anywhere(equation, [rows, *starts])[0]  # It clamps the start to 0.


def _slice(equation: Equation, table: Deferred) -> Task[Any]:
    """A few rows are fetched. Many, as in `table[1:]`, stay where they are."""
    axis, shape, params = table.axis, jaxprs.shape_of(equation.outvars[0]), equation.params
    count, strides = shape[axis], params["strides"] or [1] * len(shape)
    start, stop, step = params["start_indices"][axis], params["limit_indices"][axis], strides[axis]

    def columns(rows: jax.Array) -> jax.Array:
        starts = rowwise.with_size(params["start_indices"], axis, 0)
        limits = rowwise.with_size(params["limit_indices"], axis, rows.shape[axis])
        return lax.slice(rows, starts, limits, rowwise.with_size(strides, axis, 1))

    def rows(ids: jax.Array) -> Task[jax.Array]:
        return columns((yield from table.rows(int(start) + int(step) * ids)))

    if rowwise.are_few(count, table.count):
        return (yield from rows(lax.iota(np.int32, count)))
    if (order := table.order) is None:
        return None

    def ids() -> jax.Array:
        own, rest = jnp.divmod(order.ids() - int(start), int(step))
        return jnp.where((rest == 0) & (own >= 0), own, count)

    def ordered(array: jax.Array, axis: int) -> jax.Array:
        return lax.slice_in_dim(order.ordered(array, axis), start, stop, step, axis)

    def whole(cause: Cause) -> jax.Array:
        return jaxprs.bind(equation, [table.whole(cause)])[0]  # type: ignore[no-any-return]

    window = Order((order.key, start, stop, step), order.table, ids, ordered)
    recipe = table.recipe and Recipe(rows, whole, table.recipe.steps + 1)
    return Deferred(axis, count, recipe, window, columns(table.stored))


_READS: dict[str, Any] = {"gather": _gather, "dynamic_slice": _dynamic_slice, "slice": _slice}


def _summed_product(equation: Equation, operands: Sequence[Any], lead: int, cause: Cause) -> Any:
    """A product that sums over the rows, as `weights @ table` does."""
    table, summed = operands[lead], equation.params["dimension_numbers"][0]
    if table.axis not in summed[lead]:
        return None
    axes = [own[list(summed[lead]).index(table.axis)] for own in summed]
    # Both sides, since zero times the NaN that a row of padding may have become is NaN.
    masked = [
        _masked(table, table.aligned(operand, axis, cause), axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    return rowwise.bind_anywhere(equation, masked)[0]


def _top_k(equation: Equation, scores: Deferred, cause: Cause) -> list[jax.Array]:
    """Each device orders and ranks some queries' scores. Left to XLA, each would take them all."""
    assert scores.order and scores.mesh
    mesh, k, stored = (
        scores.mesh,
        equation.params["k"],
        jnp.moveaxis(scores.stored, scores.axis, -1),
    )
    if not stored.size or not k:
        return jaxprs.bind(equation, [scores.whole(cause)])
    by_query = cause.noted(stored, scores.order.table).reshape(-1, stored.shape[-1])
    padded = scores.split(jnp.pad(by_query, [(0, -len(by_query) % mesh.size), (0, 0)]), 1)
    ordered = scores.order.ordered(scores.split(padded, 0), 1)
    spec = PartitionSpec(mesh.axis_names)
    rank = jax.shard_map(lambda x: lax.top_k(x, k), mesh=mesh, in_specs=spec, out_specs=spec)
    found = (x[: len(by_query)].reshape(*stored.shape[:-1], k) for x in rank(ordered))
    return [jnp.moveaxis(x, -1, scores.axis) for x in found]


def _reduced(equation: Equation, table: Deferred) -> Any:
    name, axes, stored = equation.primitive.name, equation.params["axes"], table.stored
    if table.axis not in axes or (jnp.iscomplexobj(stored) and name != "reduce_sum"):
        return None
    if name in ("reduce_max", "reduce_min"):
        return _extreme(table, axes, name == "reduce_max")
    if name in ("argmax", "argmin"):
        # The first of equals wins, and NaN counts as the best.
        best = jnp.expand_dims(_extreme(table, axes, name == "argmax"), table.axis)
        assert table.order
        ids = lax.broadcast_in_dim(table.order.ids(), stored.shape, [table.axis])
        ids = jnp.where((stored == best) | (stored != stored), ids, table.count)
        return ids.min(table.axis).astype(equation.params["index_dtype"])
    neutral = ~np.zeros((), stored.dtype) if name == "reduce_and" else name == "reduce_prod"
    return rowwise.bind_anywhere(equation, [_masked(table, stored, table.axis, neutral)])[0]


def _extreme(table: Deferred, axes: Sequence[int], is_largest: bool) -> jax.Array:
    dtype = table.stored.dtype
    values = _masked(table, table.stored, table.axis, _range_of(dtype)[not is_largest])
    best = (lax.reduce_max if is_largest else lax.reduce_min)(values, axes)
    # A maximum over CPU devices loses a NaN that only some of them have.
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return jnp.where(jnp.isnan(values).any(axes), jnp.nan, best) if is_float else best


def _range_of(dtype: Any) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if jnp.issubdtype(dtype, jnp.floating):  # Some of 8 bits have no infinity.
        largest = np.inf if np.isinf(np.asarray(np.inf, dtype)) else jnp.finfo(dtype).max
        return -largest, largest
    return False, True


def _masked(table: Deferred, array: jax.Array, axis: int, neutral: Any) -> jax.Array:
    """Replaces the padding of an array that is in the order of `table`."""
    assert table.order
    if array.shape[axis] == table.count:
        return array
    return padded_with(neutral, array, axis, table.order.ids() < table.count)
