"""Adding rows at ids that may repeat, with the same bits on every run.

On a GPU, XLA's scatter adds with atomics, in no fixed order. So there the entries are sorted and
summed first. This is a primitive so that other platforms need not even trace that.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxkv.core import widen
from jaxkv.core.tracing import jaxprs
from jaxkv.kernels.core import Mode, mode

PRIMITIVE_NAME = "scatter_add_in_order"  # Its first operands are those of JAX's scatters.
_TILE = 16  # Each entry is compared with so many others. Fewer make more passes.

_primitive = core.Primitive(PRIMITIVE_NAME)


def scatter_add(
    table: jax.Array | np.ndarray,
    ids: jax.Array | np.ndarray,
    rows: jax.Array,
    offsets: jax.Array | np.ndarray | None = None,
    *,
    is_distinct: bool = False,
) -> jax.Array:
    """Adds a row for each of a vector of ids, in the table's type. One out of range adds nothing.

    Args:
        table: The array to add to.
        ids: The ids.
        rows: Their rows.
        offsets: If given, the ids are the `segments_of` these, and so are sorted.
        is_distinct: Whether no row is listed twice.
    """
    table, ids = jnp.asarray(table), jnp.asarray(ids)
    rows = rows.astype(table.dtype)
    if is_distinct:
        return _scattered(table, ids, rows, unique_indices=True)
    # Code that reads a program knows JAX's scatter. It must see offsets, to pool their bags.
    is_read = mode() is Mode.XLA_ONLY and offsets is None
    if is_read or not jnp.issubdtype(table.dtype, jnp.inexact) or 0 in table.shape + ids.shape:
        return _scattered(table, ids, rows)
    operands = [table, ids, rows] + ([] if offsets is None else [jnp.asarray(offsets)])
    return _primitive.bind(*jaxprs.varying_alike(operands))


def segments_of(offsets: jax.Array | np.ndarray, count: int) -> jax.Array:
    """The bag of each of `count` ids. It is out of range for those that are in none."""
    starts = jnp.zeros(count, jnp.int32).at[offsets].add(1, mode="drop")
    return jnp.cumsum(starts, dtype=jnp.int32) - 1


def _scattered(
    table: jax.Array, ids: jax.Array, rows: jax.Array, *_: jax.Array, unique_indices: bool = False
) -> jax.Array:
    return table.at[ids].add(
        rows, mode="drop", wrap_negative_indices=False, unique_indices=unique_indices
    )


def _in_order(table: jax.Array, ids: jax.Array, rows: jax.Array, *offsets: jax.Array) -> jax.Array:
    if jax.export.is_symbolic_dim(ids.shape[0]):  # The number of passes would not be known.
        return _scattered(table, ids, rows)
    if not offsets:
        ids, order = lax.sort_key_val(ids, lax.iota(jnp.int32, len(ids)), is_stable=True)
        rows = rows.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)
    sums = _sums_to_end_of_run(ids, widen(rows).reshape(len(ids), -1))
    starts_run = jnp.append(True, ids[1:] != ids[:-1])
    sums = sums.reshape(rows.shape).astype(table.dtype)
    return _scattered(table, jnp.where(starts_run, ids, table.shape[0]), sums, unique_indices=True)


def _sums_to_end_of_run(ids: jax.Array, rows: jax.Array) -> jax.Array:
    """For each sorted entry, the sum of it and the later ones of its id.

    That is the sum within its tile, and if the run goes on, the same sum for the next tile's first
    entry. Those first entries are a sorted list too.
    """
    count, missing = len(ids), -len(ids) % _TILE
    ids = jnp.pad(ids, (0, missing), mode="edge").reshape(-1, _TILE)
    rows = jnp.pad(rows, [(0, missing), (0, 0)]).reshape(*ids.shape, -1)
    counts = (ids[:, :, None] == ids[:, None, :]) & jnp.triu(jnp.ones((_TILE, _TILE), bool))[None]
    sums = jnp.sum(jnp.where(counts[..., None], rows[:, None], 0), axis=2)
    if len(ids) > 1:
        later = _sums_to_end_of_run(ids[:, 0], sums[:, 0])
        goes_on = jnp.pad(ids[:-1] == ids[1:, :1], [(0, 1), (0, 0)])
        sums += jnp.where(goes_on[..., None], jnp.roll(later, -1, axis=0)[:, None], 0)
    return sums.reshape(ids.size, -1)[:count]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """The tangent is JAX's scatter, which reverse mode turns into a lookup."""
    table, _, rows = tangents[:3]
    tangent = ad.instantiate_zeros(table)
    if not isinstance(rows, ad.Zero):
        tangent = _scattered(tangent, primals[1], rows)
    return _primitive.bind(*primals), tangent


def _transpose(cotangent: Any, table: Any, ids: Any, rows: Any, *offsets: Any) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    read = cotangent.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    pairs = (table, cotangent), (ids, None), (rows, read), *((x, None) for x in offsets)
    return [own if ad.is_undefined_primal(operand) else None for operand, own in pairs]


def _batch(operands: Sequence[jax.Array], dims: Sequence[int | None]) -> tuple[jax.Array, int]:
    either = functools.partial(lax.platform_dependent, cuda=_in_order, default=_scattered)
    return jax.vmap(either, tuple(dims))(*operands), 0


_compiled = jax.jit(_primitive.bind)


def _eagerly(*operands: jax.Array) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*operands)


_primitive.def_impl(_eagerly)
_primitive.def_abstract_eval(lambda table, *_: table)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_scattered, multiple_results=False))
mlir.register_lowering(_primitive, mlir.lower_fun(_in_order, multiple_results=False), "cuda")
