"""Averaging several gradients into one step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv import sparse
from jaxkv.core import (
    PyTree,
    by_name,
    check_count,
    flatten_with_path,
    is_trainable,
    ordering,
    types_of,
)
from jaxkv.core.tracing import is_traced, trusted, untrusted
from jaxkv.optim.analysis import checked_update
from jaxkv.optim.core import factory
from jaxkv.optim.settings import check_transformation
from jaxkv.optim.state import StateSpec
from jaxkv.optim.step import (
    AccumulateState,
    Pending,
    PendingRows,
    pending_rows,
    required,
    rounds,
    update_if,
)
from jaxkv.sparse import Gradient, RowSparse, is_row_sparse

_LEAST_ROUND = 4096  # A round of this many rows costs little.
_LEFT_OUT = (
    "params{} had gradients earlier in this step of `jaxkv.accumulate`, but None in its last call, "
    "which was compiled to leave it out. Give it zeros or a RowSparse with no entries instead."
)


@factory
def accumulate(
    optimizer: optax.GradientTransformation, every: int, *, max_entries: int | None = None
) -> optax.GradientTransformation:
    """Steps `optimizer` once in `every` calls, on the mean of their gradients.

    The other calls change nothing. A row counts as touched if any of the gradients listed it, and
    they may have any numbers of entries. A call costs only the rows touched, if one compiled
    function also applies the updates. The state holds one float32 copy of each parameter.

    A gradient of None adds nothing, and a leaf that has only None in a step is left out of it. A
    compiled call that ends a step with None learns only as it runs whether the leaf takes part.
    Only a lazy optimizer can act on that, and not for a scalar. Otherwise such a step fails if the
    leaf had a gradient; give it zeros or a RowSparse with no entries instead.

    Args:
        optimizer: The optimizer.
        every: How many gradients make one step.
        max_entries: Affects only speed. A step works through its rows in rounds, each of which has
            a capacity of `every` gradients of this many entries, or of as many as the last one has.
    """
    check_transformation("optimizer", optimizer)
    _check_size("every", every)
    if max_entries is not None:
        _check_size("max_entries", max_entries)
    inner = optax.with_extra_args_support(optimizer)

    @trusted
    def init(params: PyTree) -> AccumulateState:
        def empty(leaf: Any) -> Pending | None:
            return pending_rows.nothing_pending(leaf) if is_trainable(leaf) else None

        with untrusted():
            inner_state = inner.init(params)
        return AccumulateState(jnp.int32(0), jax.tree.map(empty, params), inner_state)

    def mean_of(pending: Pending, last: Any) -> Gradient:
        """The step's gradient, of the same kind as the `last` of those gathered."""
        if not is_row_sparse(last):
            return pending.sums / every
        entries = last.round_size if rounds.is_pending(last) else len(last.values)
        size, num_rows = max(every * max(entries, max_entries or 0), _LEAST_ROUND), last.shape[0]
        if not is_traced(pending.num_touched):  # Outside `jit`, one round can be made to fit.
            size = max(size, 2 ** int(pending.num_touched).bit_length())
        elif size < num_rows:
            return sparse.with_provenance(
                PendingRows(pending, size, 1 / every), sparse.provenance_of(last)
            )
        rows = pending_rows.listed_rows(pending, 0, min(size, num_rows), 1 / every)
        return sparse.with_provenance(rows, sparse.provenance_of(last))

    @trusted
    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        grads = _without_gaps(inner, grads, state.pending, params)
        named_grads, structure = flatten_with_path(grads, sparse.is_gradient_leaf)
        gathered = sparse.aligned_leaves(structure, state.pending, "the optimizer's state is for")
        is_due = state.mini_step + 1 >= every
        inner_update = functools.partial(inner.update, **extra)
        by_rows: dict[int, tuple[Pending, RowSparse]] = {}
        for i, (path, grad) in enumerate(named_grads):
            name = jax.tree_util.keystr(path)
            if sparse.has_gradient(grad):
                _check_gradient(name, gathered[i], grad)
                if not is_row_sparse(grad):
                    gathered[i] = pending_rows.with_dense(gathered[i], grad)
                elif rounds.is_pending(grad):
                    gathered[i] = rounds.fold_rows(_with_round, grad, gathered[i])
                else:
                    by_rows[i] = gathered[i], grad
            elif isinstance(gathered[i], Pending):
                is_lost = is_due & (gathered[i].num_touched > 0)
                is_due &= required(sparse.over_owners(~is_lost), _LEFT_OUT.format(name))
        added = pending_rows.with_rows_of_each([*by_rows.values()])
        for i, own in zip(by_rows, added, strict=True):
            gathered[i] = own

        @trusted
        def step(carried: tuple[list[Any], Any]) -> tuple[Any, tuple[list[Any], Any]]:
            pending, means = list(carried[0]), [grad for _, grad in named_grads]
            trained = [i for i, grad in enumerate(means) if sparse.has_gradient(grad)]
            for i in trained:
                means[i] = mean_of(pending[i], means[i])
            updates, inner_state, used = rounds.update_in_place(
                lambda means: checked_update(inner_update, means, carried[1], params),
                structure.unflatten(means),
            )
            updates, used = structure.flatten_up_to(updates), structure.flatten_up_to(used)
            for i in trained:
                updates[i], pending[i] = _emptied(pending[i], used[i], updates[i])
            return structure.unflatten(updates), (pending, inner_state)

        updates, (pending, inner_state) = update_if(is_due, step, (gathered, state.inner_state))
        mini_step = jnp.where(is_due, 0, state.mini_step + 1)
        return updates, AccumulateState(mini_step, structure.unflatten(pending), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_size(name: str, value: object) -> None:
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} sets the size of the updates, so it must be a Python integer and not an "
            f"array. With optax.inject_hyperparams, list {name!r} in static_args."
        )
    check_count(name, value, least=1)


def _check_gradient(name: str, pending: Pending, grad: Any) -> None:
    sparse.refuse_final(grad)
    if sparse.is_stacked(grad):
        sparse.refuse_undeclared(grad, "`accumulate`")
    sparse.check_gradient(name, grad, getattr(pending, "sums", None))


def _with_round(rows: RowSparse, pending: Pending) -> Pending:
    return pending_rows.with_rows(pending, rows)


def _without_gaps(
    optimizer: optax.GradientTransformation, grads: PyTree, pending: PyTree, params: PyTree
) -> PyTree:
    """Replaces each None with a gradient that adds nothing, where that gives the same step."""
    is_pending = lambda node: isinstance(node, Pending)  # noqa: E731
    named, structure = flatten_with_path(grads, sparse.is_gradient_leaf)
    parts = sparse.aligned_leaves(structure, pending, "the optimizer's state is for")
    pairs = list(zip((grad for _, grad in named), parts, strict=True))
    gaps = structure.unflatten(part if grad is None else None for grad, part in pairs)
    if not (tables := by_name(gaps, is_pending)):
        return grads

    @functools.cache
    def is_lazy() -> bool:
        like = jax.tree.map(lambda x: x.sums, pending, is_leaf=is_pending)
        like = like if params is None else params
        types = types_of(jax.tree.map(lambda x: x if is_trainable(x) else None, like))
        names = [name for name, own in tables.items() if own.sums.ndim]
        return StateSpec(optimizer, types, names).is_lazy(names)

    def nothing(own: Pending) -> Any:
        shape, dtype = own.sums.shape, own.sums.dtype
        if is_traced(own.num_touched):  # To a lazy optimizer, no rows are the same as None.
            return sparse.no_entries(shape, dtype) if shape and is_lazy() else None
        if not own.num_touched:
            return None
        is_dense = jnp.all(own.listings == 1)  # Either form then stands for the same step.
        return jnp.zeros(shape, dtype) if is_dense else sparse.no_entries(shape, dtype)

    return structure.unflatten(
        jax.tree.map(nothing, part, is_leaf=is_pending) if grad is None else grad
        for grad, part in pairs
    )


def _emptied(pending: Pending, mean: Any, update: Any) -> tuple[Gradient | None, Pending]:
    """Ends a leaf's step. Returns its update, which may share arrays with the emptied state."""
    none = jnp.zeros_like(pending.num_touched)
    if not is_row_sparse(mean):
        return update, jax.tree.map(jnp.zeros_like, pending)
    if not isinstance(mean, PendingRows):
        return update, pending._replace(
            listings=_cleared(pending, 0, len(mean.values)), num_touched=none
        )
    pending = mean.pending

    def clear(start: jax.Array, counts: jax.Array) -> jax.Array:
        return _cleared(pending._replace(listings=counts), start, mean.round_size)

    # The optimizer reads the counts, so they are cleared only after it has written its update.
    read = sparse.take_rows((update if rounds.is_pending(update) else mean).pending.sums, none)
    later = mean.over(pending._replace(num_touched=ordering.after(pending.num_touched, read)))
    emptied = pending._replace(listings=rounds.in_rounds(clear, later, pending.listings))
    if rounds.is_pending(update) and not update.is_in_state:
        count = update.pending.num_touched
        update = update.over(emptied._replace(num_touched=count), is_in_state=True)
    return update, emptied._replace(num_touched=none)


def _cleared(pending: Pending, start: jax.Array | int, size: int) -> jax.Array:
    """The counts, with zeros for the rows at `size` places of the list."""
    ids = pending_rows.listed_ids(pending, start, size)
    counts = pending.listings
    return sparse.visit_ids(ids, counts.shape, counts, _zeroed, "writing rows")[1]


def _zeroed(*block: jax.Array) -> tuple[None, jax.Array]:
    return None, jnp.zeros_like(block[-1])
