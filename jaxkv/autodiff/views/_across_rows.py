"""Equations that pick among the rows of a view, or reduce them, without making it whole."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxkv.core import rowwise
from jaxkv.core.tracing import Equation, jaxprs
from jaxkv.sparse import as_ids, pad_out_of_range

from ._gathering import Consumer, DerivedView
from ._stored_order import RowOrder, StoredOrderView, in_stored_order, padded_with, row_by_row


def apply_to_views(equation: Equation, operands: Sequence[Any], consumer: Consumer) -> list[Any]:
    """The results of an equation whose operands are arrays or `DerivedView`s. So are they."""
    name, first, result = equation.primitive.name, operands[0], None
    operands = list(map(in_stored_order, operands))
    sizes = {i: x.table_size for i, x in enumerate(operands) if isinstance(x, StoredOrderView)}
    lead = max(sizes, key=sizes.__getitem__, default=None)
    if lead is not None and (results := row_by_row(equation, operands, lead, consumer)):
        return results
    if name in _READS and isinstance(first, DerivedView):
        if not rowwise.is_explicitly_split(equation):
            result = _READS[name](equation, first, *consumer.arrays(operands[1:]))
    elif name == "dot_general" and lead is not None:
        result = _summed_product(equation, operands, lead, consumer)
    elif name == "top_k" and lead is not None and operands[0].mesh:
        return _top_k(equation, operands[0], consumer)
    elif name in rowwise.REDUCTIONS and lead is not None:
        result = _reduced(equation, operands[0])
    return jaxprs.bind(equation, consumer.arrays(operands)) if result is None else [result]


def _gather(equation: Equation, table: DerivedView, indices: Any) -> jax.Array | None:
    """Reads the rows that the windows span, and gathers from those."""
    indexed = list(equation.params["dimension_numbers"].start_index_map)
    size = equation.params["slice_sizes"][table.axis]
    if table.axis not in indexed or not rowwise.are_few(size, table.count):
        return None
    if not all(jaxprs.shape_of(equation.outvars[0])):
        return jnp.zeros_like(equation.outvars[0].aval)  # type: ignore[arg-type]
    indices, column = jnp.asarray(as_ids(jnp.asarray(indices))), indexed.index(table.axis)
    starts, last = indices[..., column].reshape(-1), table.count - size
    ids = jnp.clip(starts, 0, last).astype(np.int32)
    if size == 1 and isinstance(table, StoredOrderView):
        rows, places = table.stored, table.places(ids)
    else:
        rows = table.rows((ids[:, None] + lax.iota(np.int32, size)[None]).reshape(-1))
        places = size * lax.iota(np.int32, len(ids))
    if equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        is_inside = pad_out_of_range(starts, last + 1) <= last
        places = jnp.where(is_inside, places, rows.shape[table.axis])
    indices = indices.at[..., column].set(places.reshape(indices.shape[:-1]).astype(indices.dtype))
    operands = rows, table.everywhere(indices) if isinstance(table, StoredOrderView) else indices
    unordered = {"indices_are_sorted": False, "unique_indices": False}
    return rowwise.bind_anywhere(equation, operands, **unordered)[0]


def _dynamic_slice(equation: Equation, table: DerivedView, *starts: jax.Array) -> jax.Array | None:
    size = equation.params["slice_sizes"][table.axis]
    if not rowwise.are_few(size, table.count):
        return None
    start = jnp.asarray(starts[table.axis])
    first = jnp.clip(as_ids(start), 0, table.count - size).astype(np.int32)
    rows = table.rows(first + lax.iota(np.int32, size))
    # The equation clamps its start along the rows to 0, since it is given only those it reads.
    return rowwise.bind_anywhere(equation, [rows, *starts])[0]


def _slice(equation: Equation, table: DerivedView) -> jax.Array | StoredOrderView | None:
    """A few rows are read. Many, as in `table[1:]`, stay where they are stored."""
    axis, shape, params = table.axis, jaxprs.shape_of(equation.outvars[0]), equation.params
    count, strides = shape[axis], params["strides"] or [1] * len(shape)
    start, stop, step = params["start_indices"][axis], params["limit_indices"][axis], strides[axis]

    def columns(rows: jax.Array) -> jax.Array:
        starts = rowwise.with_size(params["start_indices"], axis, 0)
        limits = rowwise.with_size(params["limit_indices"], axis, rows.shape[axis])
        return lax.slice(rows, starts, limits, rowwise.with_size(strides, axis, 1))

    if rowwise.are_few(count, table.count):
        return columns(table.rows(int(start) + int(step) * lax.iota(np.int32, count)))
    if not isinstance(table := in_stored_order(table), StoredOrderView):
        return None
    order = table.order

    def ids() -> jax.Array:
        own, rest = jnp.divmod(order.ids() - int(start), int(step))
        return jnp.where((rest == 0) & (own >= 0), own, count)

    def ordered(array: jax.Array, axis: int) -> jax.Array:
        return lax.slice_in_dim(order.ordered(array, axis), start, stop, step, axis)

    window = RowOrder((order.key, start, stop, step), order.table, count, ids, ordered)
    return StoredOrderView(columns(table.stored), axis, window)


_READS: dict[str, Any] = {"gather": _gather, "dynamic_slice": _dynamic_slice, "slice": _slice}


def _summed_product(
    equation: Equation, operands: Sequence[Any], lead: int, consumer: Consumer
) -> Any:
    """A product that sums over the rows, as `weights @ table` does."""
    table, summed = operands[lead], equation.params["dimension_numbers"][0]
    if table.axis not in summed[lead]:
        return None
    axes = [own[list(summed[lead]).index(table.axis)] for own in summed]
    # Both sides, since zero times the NaN that a row of padding may have become is NaN.
    masked = [
        _masked(table, table.aligned(operand, axis, consumer), axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    return rowwise.bind_anywhere(equation, masked)[0]


def _top_k(equation: Equation, scores: StoredOrderView, consumer: Consumer) -> list[jax.Array]:
    """Runs `top_k` with the queries split among the devices.

    Each device puts its queries' scores in the order of ids and ranks them. Left to XLA, every
    device would gather all the scores.
    """
    assert scores.mesh
    mesh, k, stored = (
        scores.mesh,
        equation.params["k"],
        jnp.moveaxis(scores.stored, scores.axis, -1),
    )
    if not stored.size or not k:
        return jaxprs.bind(equation, [consumer.array(scores)])
    by_query = consumer.gathered(stored, scores.order.table).reshape(-1, stored.shape[-1])
    padded = scores.split(jnp.pad(by_query, [(0, -len(by_query) % mesh.size), (0, 0)]), 1)
    ordered = scores.order.ordered(scores.split(padded, 0), 1)
    spec = PartitionSpec(mesh.axis_names)
    rank = jax.shard_map(lambda x: lax.top_k(x, k), mesh=mesh, in_specs=spec, out_specs=spec)
    found = (x[: len(by_query)].reshape(*stored.shape[:-1], k) for x in rank(ordered))
    return [jnp.moveaxis(x, -1, scores.axis) for x in found]


def _reduced(equation: Equation, table: StoredOrderView) -> Any:
    name, axes, stored = equation.primitive.name, equation.params["axes"], table.stored
    if table.axis not in axes or (jnp.iscomplexobj(stored) and name != "reduce_sum"):
        return None
    if name in ("reduce_max", "reduce_min"):
        return _extreme(table, axes, name == "reduce_max")
    if name in ("argmax", "argmin"):
        # The first of equals wins, and NaN counts as the best.
        best = jnp.expand_dims(_extreme(table, axes, name == "argmax"), table.axis)
        ids = lax.broadcast_in_dim(table.order.ids(), stored.shape, [table.axis])
        ids = jnp.where((stored == best) | (stored != stored), ids, table.count)
        return ids.min(table.axis).astype(equation.params["index_dtype"])
    neutral = ~np.zeros((), stored.dtype) if name == "reduce_and" else name == "reduce_prod"
    return rowwise.bind_anywhere(equation, [_masked(table, stored, table.axis, neutral)])[0]


def _extreme(table: StoredOrderView, axes: Sequence[int], is_largest: bool) -> jax.Array:
    dtype = table.stored.dtype
    values = _masked(table, table.stored, table.axis, _range_of(dtype)[not is_largest])
    best = (lax.reduce_max if is_largest else lax.reduce_min)(values, axes)
    # A maximum over CPU devices loses a NaN that only some of them have.
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return jnp.where(jnp.isnan(values).any(axes), jnp.nan, best) if is_float else best


def _range_of(dtype: np.dtype) -> tuple[ArrayLike, ArrayLike]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    if jnp.issubdtype(dtype, jnp.floating):  # Some of 8 bits have no infinity.
        largest = np.inf if np.isinf(np.asarray(np.inf, dtype)) else jnp.finfo(dtype).max
        return -largest, largest
    return False, True


def _masked(table: StoredOrderView, array: jax.Array, axis: int, neutral: ArrayLike) -> jax.Array:
    """Replaces the padding of an array that is in the order of `table`."""
    if array.shape[axis] == table.count:
        return array
    return padded_with(neutral, array, axis, table.order.ids() < table.count)
