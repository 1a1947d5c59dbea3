"""Averaging several gradients into one step."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxkv.optim import _trees
from jaxkv.optim._factory import factory
from jaxkv.optim._finite import update_if
from jaxkv.optim._settings import check_count, check_transformation
from jaxkv.sparse._row_sparse import RowSparse, from_merged, is_row_sparse, listings, merge_entries
from jaxkv.sparse._rows import add_rows, put_rows, sum_dtype, take_rows

_LEAST_ROOM = 4096  # Rows. This many cost little, and cover small batches of any sizes.
# The most entries that a RowSparse gradient has been traced with, by path and shape. A step needs
# room for batches that other compiled functions added, and these may have been traced with another
# copy of the transformation, such as `optax.inject_hyperparams` makes. It affects only padding.
_MOST_ENTRIES: dict[tuple[str, tuple[int, ...]], int] = {}


class Pending(NamedTuple):
    """One leaf's gradients so far.

    The number of entries in a batch is not known when the state is made, so all is sized by the
    table; a step reads and writes only the rows touched.

    Attributes:
        sums: Their sum.
        listings: How many times each row was listed.
        touched: The ids of the rows listed, in its first `num_touched` places.
        num_touched: How many distinct rows were listed.
    """

    sums: jax.Array
    listings: jax.Array
    touched: jax.Array
    num_touched: jax.Array


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
        mini_step: How many gradients are pending.
        pending: A tree like the parameters, of what has been gathered.
        inner_state: The optimizer's state.
    """

    mini_step: jax.Array
    pending: Any
    inner_state: Any


@factory
def accumulate(
    optimizer: optax.GradientTransformation, every: int, *, max_entries: int | None = None
) -> optax.GradientTransformation:
    """Steps `optimizer` once in `every` calls, on the mean of their gradients.

    The other calls change nothing. A row counts as touched if any of the gradients listed it. A
    call costs only the rows touched; the state holds one float32 copy of each parameter.

    A leaf whose gradient is None in the call that ends a step is left out of that step, and its
    sum waits for a later one. If only some batches reach a leaf, give it zeros or a RowSparse
    with no entries in the others.

    Args:
        optimizer: The optimizer.
        every: How many gradients make one step.
        max_entries: The most entries that one RowSparse gradient will have. Updates have a static
            size, by default set by the largest gradient traced so far for that parameter. So this
            is needed only if a call is compiled for a small batch before any larger one is seen,
            and later ends a step that holds larger ones. If the rows do not fit, the step's
            gradient is NaN, so that none is lost silently.
    """
    check_transformation("optimizer", optimizer)
    _check_size("every", every)
    if max_entries is not None:
        _check_size("max_entries", max_entries)
    inner = optax.with_extra_args_support(optimizer)
    seen_dense: set[tuple[str, tuple[int, ...]]] = set()

    def init(params: Any) -> AccumulateState:
        pending = jax.tree.map(lambda p: _empty(p) if _trees.is_trainable(p) else None, params)
        return AccumulateState(jnp.int32(0), pending, inner.init(params))

    def room_for(path: Any, grad: Any) -> int:
        """How many rows a step that ends with `grad` may have touched."""
        shape = grad.shape if is_row_sparse(grad) else jnp.shape(grad)
        key = jax.tree_util.keystr(path), shape
        if is_row_sparse(grad):
            _MOST_ENTRIES[key] = max(_MOST_ENTRIES.get(key, 0), grad.values.shape[0])
        else:
            seen_dense.add(key)
        if key in seen_dense:
            return math.prod(shape[:1])
        return max(every * (max_entries or 0), every * _MOST_ENTRIES[key], _LEAST_ROOM)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        structure: Any
        named_grads, structure = jax.tree.flatten_with_path(grads, _trees.is_gradient_leaf)
        pending = _trees.aligned_leaves(structure, state.pending, "the optimizer's state is for")
        rooms = {}
        for i, (path, grad) in enumerate(named_grads):
            if _trees.has_gradient(grad):
                sums = getattr(pending[i], "sums", None)
                _trees.check_gradient(jax.tree_util.keystr(path), grad, sums)
                pending[i] = (
                    _add_rows(pending[i], grad) if is_row_sparse(grad) else _add(pending[i], grad)
                )
                rooms[i] = room_for(path, grad)

        def step(carried: tuple[list[Any], Any]) -> tuple[Any, tuple[list[Any], Any]]:
            pending, means = list(carried[0]), [grad for _, grad in named_grads]
            for i, room in rooms.items():
                if is_row_sparse(means[i]):
                    total, pending[i] = _drain_rows(pending[i], room)
                else:
                    total, pending[i] = pending[i].sums, jax.tree.map(jnp.zeros_like, pending[i])
                means[i] = total / every
            updates, inner_state = inner.update(
                structure.unflatten(means), carried[1], params, **extra
            )
            return updates, (pending, inner_state)

        is_due = state.mini_step + 1 >= every
        updates, (pending, inner_state) = update_if(is_due, step, (pending, state.inner_state))
        mini_step = jnp.where(is_due, 0, state.mini_step + 1)
        return updates, AccumulateState(mini_step, structure.unflatten(pending), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def accumulates(opt_state: Any) -> bool:
    """Whether a state is of an optimizer that accumulates. This looks at no array."""
    return _trees.holds(opt_state, AccumulateState)


def _check_size(name: str, value: Any) -> None:
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} sets the size of the updates, so it must be a Python integer and not an "
            f"array. With optax.inject_hyperparams, list {name!r} in static_args."
        )
    check_count(name, value, least=1)


def _empty(weight: Any) -> Pending:
    sums = jnp.zeros_like(weight, sum_dtype(jnp.result_type(weight)))
    rows = sums.shape[:1]
    return Pending(sums, jnp.zeros(rows, jnp.int32), jnp.zeros(rows, jnp.int32), jnp.int32(0))


def _add(pending: Pending, grad: Any) -> Pending:
    """A dense gradient touches every row."""
    ids = jnp.arange(pending.touched.size, dtype=jnp.int32).reshape(pending.touched.shape)
    sums = pending.sums + jnp.asarray(grad, pending.sums.dtype)
    return Pending(sums, jnp.maximum(pending.listings, 1), ids, jnp.int32(ids.size))


def _add_rows(pending: Pending, grad: RowSparse) -> Pending:
    plan, sums = merge_entries(grad)
    num_rows = grad.shape[0]
    before = take_rows(pending.listings, plan.ids)
    is_new = (plan.ids < num_rows) & (before == 0)
    places = pending.num_touched + jnp.cumsum(is_new, dtype=jnp.int32) - 1
    return Pending(
        sums=add_rows(pending.sums, plan.ids, sums),
        listings=put_rows(pending.listings, plan.ids, before + plan.sum(listings(grad))),
        touched=put_rows(pending.touched, jnp.where(is_new, places, num_rows), plan.ids),
        num_touched=pending.num_touched + jnp.sum(is_new, dtype=jnp.int32),
    )


def _drain_rows(pending: Pending, room: int) -> tuple[RowSparse, Pending]:
    """Takes out the touched rows, and leaves zeros."""
    shape = pending.sums.shape
    room = min(room, shape[0])
    left = jnp.maximum(pending.num_touched - room, 0)  # Rows that do not fit stay pending.
    ids = jax.lax.dynamic_slice_in_dim(pending.touched, left, room)
    ids = jnp.where(jnp.arange(room) < pending.num_touched, ids, shape[0])
    sums, counts = take_rows(pending.sums, ids), take_rows(pending.listings, ids)
    # XLA copies a table unless the write that clears it depends on the read before it.
    emptied = Pending(
        sums=put_rows(pending.sums, ids, jnp.where(jnp.isfinite(sums), sums - sums, 0)),
        listings=put_rows(pending.listings, ids, jnp.minimum(counts, 0)),
        touched=pending.touched,
        num_touched=left,
    )
    sums = jnp.where(left > 0, jnp.nan, sums)
    return from_merged(ids, sums, counts, shape), emptied
