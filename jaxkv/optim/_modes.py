"""Stepping one leaf: all of it, or only the rows that its gradient lists."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.optim._precision import is_narrow
from jaxkv.optim._rule import Clock, Rule
from jaxkv.optim._settings import Options, is_static_zero
from jaxkv.optim._shared_step import Block, Rows, shared_step
from jaxkv.sparse._cpu_loops import vectorized_arithmetic, vectorized_take
from jaxkv.sparse._row_sparse import RowSparse, entries, listings, merge_entries
from jaxkv.sparse._rows import add_rows, per_row, put_rows, sum_dtype, widen


def step_leaf(
    rule: Rule, options: Options, clock: Clock, grad: Any, leaf: Block
) -> tuple[Any, Block]:
    """Returns the leaf's update, and the leaf with its new state. None is no gradient."""
    if grad is None:
        return None, leaf
    dtype = sum_dtype(jnp.result_type((grad if leaf.weight is None else leaf.weight).dtype, float))
    if not isinstance(grad, RowSparse) or options.sparse_mode == "dense":
        rows = _all_rows(grad, options, dtype)
        return shared_step(rule, options, clock, rows, leaf, leaf.exact_weight)
    ids, values = entries(grad)
    # In a table with fewer rows than entries, merging is cheap, and a row's many small parts could
    # each be lost in rounding.
    if _is_linear(rule, options, clock, leaf) and len(ids) < grad.shape[0]:
        rows = Rows(values.astype(dtype), ids)
    else:
        plan, sums = merge_entries(grad)
        counts = plan.sum(listings(grad)) if options.decay_per == "entry" else None
        rows = Rows(sums.astype(dtype), plan.ids, plan.ids < grad.shape[0], counts)
    return _step_rows(rule, options, clock, rows, leaf, grad.shape)


def _step_rows(
    rule: Rule, options: Options, clock: Clock, rows: Rows, leaf: Block, shape: tuple[int, ...]
) -> tuple[RowSparse, Block]:
    """Makes any rule lazy: reads the listed rows, steps them as a dense block, writes them back."""
    old = read_block(leaf, rows.ids)
    update, new = shared_step(rule, options, clock, rows, old, leaf.exact_weight)
    update = vectorized_arithmetic(update)
    return RowSparse(rows.ids, update, shape), write_rows(leaf, rows.ids, old, new)


def read_block(leaf: Block, ids: jax.Array) -> Block:
    """The weight and state of the rows `ids`."""
    return jax.tree.map(lambda table: vectorized_take(table, ids), leaf)


def write_rows(leaf: Block, ids: jax.Array, old: Block, new: Block) -> Block:
    """Replaces the state of the rows `ids`, which was read as `old`."""

    def write(table: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
        # XLA copies the table unless what is written to it depends on what was read from it.
        is_real = per_row(ids < len(table), new)
        return put_rows(table, ids, jnp.where(is_real, new, old))

    master, slots = jax.tree.map(write, *((b.master, b.slots) for b in (leaf, old, new)))
    return Block(leaf.weight, master, slots)


def _all_rows(grad: Any, options: Options, dtype: jnp.dtype) -> Rows:
    ids = jnp.arange(grad.shape[0], dtype=jnp.int32) if grad.shape else jnp.int32(0)
    if not isinstance(grad, RowSparse):
        return Rows(widen(grad).astype(dtype), ids)
    counts = None
    if options.decay_per == "entry":  # An absent row is a zero gradient, listed once.
        counts = jnp.maximum(add_rows(jnp.zeros_like(ids), grad.indices, listings(grad)), 1)
    return Rows(grad.astype(dtype).todense(), ids, listings=counts)


def _is_linear(rule: Rule, options: Options, clock: Clock, leaf: Block) -> bool:
    """Whether stepping each entry by itself gives the same sum as stepping each row once."""
    return (
        rule.linear
        and options.clip_gradient is None
        and options.clip_weights is None
        and is_static_zero(clock.decay)
        and (leaf.weight is None or not is_narrow(leaf.weight.dtype))
    )
