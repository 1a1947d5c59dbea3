"""A step by separate operations: merging, reading a block of rows, and writing it back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree, Shaped, sum_dtype, widen
from jaxkv.kernels.reference import as_table, per_row

from ._lookups import take_rows
from ._merging import Entries, Merge, merge_and_sum
from ._rows import replace_rows


class KernelStep(NamedTuple):
    """One table's step.

    Attributes:
        grad: Its gradient. For stacked tables, it is that of them all as one table.
        weight: The table, or None if the optimizer was given no parameters.
        state: A pytree of arrays with the same rows.
        function: Takes the fields of a `RowBlock`, and returns the rows' update and their new
            state. The update may be a tree of arrays that each have an item for each row, of which
            the first is for the weight. An array of the state that comes back as it was given is
            only read. The function may use other arrays that have an item for each of its rows,
            and `take_rows` of small ones. None if `step_jointly` has one function for all tables.
    """

    grad: Entries
    weight: jax.Array | None
    state: PyTree
    function: Callable[..., tuple[PyTree, PyTree]] | Any = None


class RowBlock(NamedTuple):
    """The rows that a step visits, among padding, which has the number of rows for its id.

    Attributes:
        ids: The merged ids.
        sums: The sums of their entries, in float32 or wider. Padding has zeros. For entries that
            are counted, this is the pair of the sums and each row's number of entries.
        weight: Those rows of the weight.
        state: Those rows of the state.
    """

    ids: jax.Array
    sums: Any
    weight: Any
    state: PyTree


class StepResult(NamedTuple):
    """The result of a step.

    Attributes:
        ids: The merged ids.
        update: Their rows' update.
        state: The new state.
        added: The weight plus the update, or None if no kernel can make that.
    """

    ids: jax.Array
    update: PyTree
    state: PyTree
    added: jax.Array | None = None


def step_unfused(steps: Sequence[KernelStep]) -> list[StepResult]:
    """Takes the steps by separate reads and writes, calling their functions in this trace."""
    pairs = zip(steps, read_blocks(steps), strict=True)
    return [write_block(own, block, *own.function(*block)) for own, block in pairs]


def read_blocks(steps: Sequence[KernelStep]) -> list[RowBlock]:
    """The block of each step. Like tables share the call that merges their entries."""
    merged = iter(merge_and_sum([own.grad for own in steps if not own.grad.is_distinct]))

    def block_of(own: KernelStep) -> RowBlock:
        plan, sums = _as_listed(own.grad) if own.grad.is_distinct else next(merged)
        ids = plan.ids
        summed = (sums, plan.sum(jnp.ones_like(own.grad.ids))) if own.grad.is_counted else sums

        def read(table: jax.Array) -> jax.Array:
            return take_rows(as_table(table, own.grad.num_rows), ids, vectorized=True)

        return RowBlock(ids, summed, *jax.tree.map(read, (own.weight, own.state)))

    return list(map(block_of, steps))


def write_block(own: KernelStep, block: RowBlock, update: PyTree, new: PyTree) -> StepResult:
    """Ends a step whose function gave this update and this new state for `block`."""

    def written(table: jax.Array, old: jax.Array, rows: jax.Array) -> jax.Array:
        if rows is old:
            return table
        flat = as_table(table, own.grad.num_rows)
        return replace_rows(flat, block.ids, old, rows).reshape(table.shape)

    return StepResult(block.ids, update, jax.tree.map(written, own.state, block.state, new))


def block_types(own: KernelStep) -> RowBlock:
    """The types of a step's block. On a mesh, they are traced to get shardings."""
    grad, tables = own.grad, (own.weight, own.state)
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves([grad, tables]))
    if any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes):
        return jax.eval_shape(lambda *x: read_blocks([KernelStep(*x)])[0], grad, *tables)
    size = len(grad.ids) if grad.is_distinct else min(len(grad.ids), grad.num_rows)

    def block(x: Shaped, row_axes: int = 1) -> Any:
        return jax.ShapeDtypeStruct((size, *x.shape[row_axes:]), x.dtype)

    sums = jax.ShapeDtypeStruct(grad.values.shape, sum_dtype(grad.values.dtype))
    rows = jax.tree.map(lambda x: block(x, 1 if len(x) == grad.num_rows else 2), tables)
    ids = block(grad.ids)
    return RowBlock(ids, (block(sums), ids) if grad.is_counted else block(sums), *rows)


def _as_listed(grad: Entries) -> tuple[Merge, jax.Array]:
    is_listed, values = (grad.ids >= 0) & (grad.ids < grad.num_rows), widen(grad.values)
    sums = jnp.where(per_row(is_listed, values), values, jnp.zeros((), values.dtype))
    places = jnp.where(is_listed, jnp.arange(len(grad.ids), dtype=jnp.int32), len(grad.ids))
    return Merge(jnp.where(is_listed, grad.ids, grad.num_rows), places), sums
