"""Making a stock optax transformation lazy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.optim import _trees
from jaxkv.optim._absent_rows import moves_absent_rows, omitting_rows
from jaxkv.optim._catch_up import CatchUpState
from jaxkv.optim._core import OptimizerState
from jaxkv.optim._factory import factory
from jaxkv.optim._final import as_final, changed_finals
from jaxkv.optim._rounds import first_round, is_pending, map_rows
from jaxkv.optim._row_mixing import arithmetic_of, find_row_mixing
from jaxkv.optim._settings import check_transformation
from jaxkv.sparse._cpu_loops import vectorized_take
from jaxkv.sparse._ids import is_traced
from jaxkv.sparse._jaxpr import CHECKED_ROWS
from jaxkv.sparse._row_sparse import (
    from_merged,
    is_row_sparse,
    listings,
    merge_entries,
    noted,
    notes_of,
    refuse_final,
)
from jaxkv.sparse._rows import per_row, put_rows, sum_dtype, widen

_DELAYING_STATES = (optax.MultiStepsState, optax.ApplyEvery)
_FIRST_MARKER = 1_000_003

_Types = tuple[jax.ShapeDtypeStruct, ...]


@factory
def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Makes an element-wise or row-wise optax transformation step only the touched rows.

    Rows absent from a `RowSparse` gradient keep their weights and state bit for bit. The
    transformation runs in float32 or wider, and narrow weights are rounded to nearest.

    `init` refuses a transformation that mixes rows, such as `optax.lamb`, `optax.adafactor` or
    clipping by a norm, and one that holds gradients back, such as `optax.MultiSteps`. The
    transformation sees arrays of the touched rows, so `update` refuses one that goes by their
    number.
    """
    check_transformation("tx", tx)
    owners_of_state = functools.cache(functools.partial(_owners_of_state, tx))
    check_sizes = functools.cache(functools.partial(_check_sizes, tx))

    @functools.cache
    def moves(structure: Any, types: _Types, leaf: int) -> bool:
        owners = owners_of_state(structure, types)
        return moves_absent_rows(tx, structure.unflatten(types), owners, leaf)

    @functools.cache
    def has_traced_settings(structure: Any, types: _Types) -> bool:
        return is_traced(_first_step(tx, structure.unflatten(types)).consts)

    def init(params: Any) -> Any:
        weights = jax.tree.map(lambda p: _wide(p) if _trees.is_trainable(p) else None, params)
        leaves, structure = jax.tree.flatten(weights)
        owners_of_state(structure, _types_of(leaves))
        return tx.init(weights)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        outer: Any
        named_grads, outer = jax.tree.flatten_with_path(grads, _trees.is_gradient_leaf)
        weights = [None] * outer.num_leaves
        if params is not None:
            weights = _trees.aligned_leaves(outer, params, "the parameters have")
            for (path, grad), weight in zip(named_grads, weights, strict=True):
                if _trees.has_gradient(grad):
                    _trees.check_gradient(jax.tree_util.keystr(path), grad, weight)
        trained = [i for i, (_, grad) in enumerate(named_grads) if _trees.has_gradient(grad)]
        leaves = _trees.gradient_leaves(grads)
        structure: Any = jax.tree.structure(
            outer.unflatten(0 if _trees.has_gradient(grad) else None for _, grad in named_grads)
        )
        types = _types_of(leaves)
        owners = owners_of_state(structure, types)
        check_sizes(structure, types, tuple(map(_rows_seen, leaves)))
        _refuse_changing_finals(tx, structure.unflatten(types), leaves)
        own_weights = None if params is None else [weights[i] for i in trained]
        changes, state = _step_in_rounds(tx, structure, leaves, own_weights, state, owners)
        change_of = {}
        for leaf, (i, grad, change) in enumerate(zip(trained, leaves, changes, strict=True)):
            moves_leaf = functools.partial(moves, structure, types, leaf)
            # A note may outlive this trace, and so must not hold on to its tracers.
            is_deferred = not (is_row_sparse(grad) and has_traced_settings(structure, types))
            change = noted(change, notes_of(grad))
            change_of[i] = omitting_rows(change, grad, moves_leaf if is_deferred else moves_leaf())
        return outer.unflatten(
            change_of[i] if i in change_of else _no_change(grad, weights[i])
            for i, (_, grad) in enumerate(named_grads)
        ), state

    return optax.GradientTransformation(init, update)


def _step_in_rounds(
    tx: optax.GradientTransformation,
    structure: Any,
    grads: list[Any],
    weights: list[Any] | None,
    state: Any,
    owners: tuple[int | None, ...],
) -> tuple[list[Any], Any]:
    """As `_step`. Each accumulated leaf takes a pass of its own, and XLA drops all else in it."""
    state_structure: Any
    tables, state_structure = jax.tree.flatten(state)
    plain = list(map(first_round, grads))
    changes, new_state = _step(tx, structure, plain, weights, state, owners)
    new_tables = jax.tree.leaves(new_state)

    def step(leaf: int, rows: Any, own: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
        current = state_structure.unflatten(own.get(i, table) for i, table in enumerate(tables))
        with_rows = [*plain[:leaf], rows, *plain[leaf + 1 :]]
        changes, stepped = _step(tx, structure, with_rows, weights, current, owners)
        return changes[leaf], {i: x for i, x in enumerate(jax.tree.leaves(stepped)) if i in own}

    for leaf, grad in enumerate(grads):
        if is_pending(grad):
            own = {i: tables[i] for i, owner in enumerate(owners) if owner == leaf}
            changes[leaf], own = map_rows(functools.partial(step, leaf), grad, own)
            new_tables = [own.get(i, table) for i, table in enumerate(new_tables)]
    return changes, state_structure.unflatten(new_tables)


def _step(
    tx: optax.GradientTransformation,
    structure: Any,
    grads: list[Any],
    weights: list[Any] | None,
    state: Any,
    owners: tuple[int | None, ...],
) -> tuple[list[Any], Any]:
    """Reads the touched rows, steps them as dense arrays, and writes their state back."""
    merged = {i: merge_entries(grad) for i, grad in enumerate(grads) if is_row_sparse(grad)}
    state_structure: Any
    tables, state_structure = jax.tree.flatten(state)
    if len(tables) != len(owners):
        raise ValueError(
            f"These gradients need a state of {len(owners)} arrays, but it has {len(tables)}. "
            "Call `init` on the weights that are being trained, and give each a gradient."
        )

    def read(leaf: int | None, table: Any) -> Any:
        if leaf not in merged:
            return table
        if table.shape[:1] != grads[leaf].shape[:1]:
            raise ValueError(
                f"A gradient has shape {grads[leaf].shape}, but its state has {table.shape}. "
                "Call `init` on the weights that are being trained."
            )
        return vectorized_take(table, merged[leaf][0].ids)

    def write(leaf: int | None, table: Any, old: Any, new: Any) -> Any:
        if leaf not in merged:
            return new
        ids = merged[leaf][0].ids
        # XLA copies the table unless what is written to it depends on what was read from it.
        return put_rows(table, ids, jnp.where(per_row(ids < table.shape[0], new), new, old))

    old_rows = list(map(read, owners, tables))
    sums = [merged[i][1] if i in merged else _wide(grad) for i, grad in enumerate(grads)]
    rows = weights and [_wide(read(i, weight)) for i, weight in enumerate(weights)]
    with jax.named_scope(CHECKED_ROWS):
        changes, new_state = tx.update(
            structure.unflatten(sums),
            state_structure.unflatten(old_rows),
            None if rows is None else structure.unflatten(rows),
        )
    updates = list(structure.flatten_up_to(changes))
    for i, (plan, _) in merged.items():  # A later link may decay a row once for each listing.
        updates[i] = from_merged(plan.ids, updates[i], plan.sum(listings(grads[i])), grads[i].shape)
    new_rows = jax.tree.leaves(new_state)
    return updates, state_structure.unflatten(map(write, owners, tables, old_rows, new_rows))


def _wide(array: Any) -> jax.Array:
    return widen(jnp.asarray(array))


def _no_change(grad: Any, weight: Any) -> Any:
    # Stock `apply_updates` can add zeros to an integer array, but not a `float0`.
    return None if grad is None or weight is None else jnp.zeros_like(weight)


def _types_of(leaves: list[Any]) -> _Types:
    return tuple(jax.ShapeDtypeStruct(x.shape, sum_dtype(x.dtype)) for x in leaves)


def _first_step(tx: optax.GradientTransformation, types: Any) -> Any:
    return jax.make_jaxpr(lambda params: tx.update(params, tx.init(params), params))(types)


def _rows_seen(grad: Any) -> int | None:
    """How many rows of a sparse gradient the transformation is handed at a time."""
    if not is_row_sparse(grad):
        return None
    return min(grad.round_size if is_pending(grad) else len(grad.values), grad.shape[0])


def _check_sizes(
    tx: optax.GradientTransformation, structure: Any, types: _Types, rows: tuple[int | None, ...]
) -> None:
    """Refuses a transformation that would treat a few rows otherwise than the whole table."""
    seen = tuple(
        like if not count else jax.ShapeDtypeStruct((count, *like.shape[1:]), like.dtype)
        for like, count in zip(types, rows, strict=True)
    )
    if seen == types:
        return
    whole, part = (arithmetic_of(_first_step(tx, structure.unflatten(x))) for x in (types, seen))
    if whole != part:
        raise ValueError(
            "jaxkv.lazy hands a transformation only the touched rows, but this one goes by the "
            "number of rows, as a mask chosen by size does. Choose by name, or use jaxkv.partition."
        )


def _refuse_changing_finals(tx: optax.GradientTransformation, types: Any, grads: list[Any]) -> None:
    """Refuses to be a later link that changes the sparse updates which must stay as they are."""
    if not any(errors := [notes_of(grad).final for grad in grads]):
        return

    def update(params: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        marked = (as_final(x, e) if e else x for x, e in zip(leaves, errors, strict=True))
        return tx.update(structure.unflatten(marked), tx.init(params), params)[0]

    for grad, is_changed in zip(grads, changed_finals(update, types), strict=True):
        if is_changed:
            refuse_final(grad)


def _owners_of_state(
    tx: optax.GradientTransformation, structure: Any, types: _Types
) -> tuple[int | None, ...]:
    """Checks that `tx` can be lazy. Returns for each leaf of its state whose rows it holds.

    Both are read off a trace in which each parameter has a row count that no other axis has.
    """
    first = max([_FIRST_MARKER, *(size + 1 for like in types for size in like.shape[1:])])
    leaf_by_marker = {first + i: i for i, like in enumerate(types) if like.shape}
    params = structure.unflatten(
        jax.ShapeDtypeStruct((first + i, *like.shape[1:]), like.dtype) if like.shape else like
        for i, like in enumerate(types)
    )
    state = jax.eval_shape(tx.init, params)
    if _trees.holds(state, (OptimizerState, CatchUpState)):
        raise ValueError(
            "jaxkv's own optimizers take RowSparse gradients as they are. Wrap only the stock "
            "transformations, as in `optax.chain(jaxkv.lazy(optax.clip(1.0)), jaxkv.adam(1e-3))`."
        )
    if _trees.holds(state, _DELAYING_STATES):
        raise ValueError(
            "jaxkv.lazy cannot wrap a transformation that holds gradients back, since rows absent "
            "from the last batch would lose theirs. Use jaxkv.accumulate(jaxkv.lazy(tx), every)."
        )
    is_draw = lambda equation: equation.primitive.name == "random_bits"  # noqa: E731
    if operation := find_row_mixing(_first_step(tx, params), leaf_by_marker, is_draw):
        raise ValueError(
            f"jaxkv.lazy needs an element-wise or row-wise transformation, but this one mixes rows "
            f"in {operation}. Use jaxkv's own lamb, lars or clip_by_global_norm, or keep it to "
            "the dense parameters with jaxkv.partition."
        )
    shapes = [leaf.shape for leaf in jax.tree.leaves(state)]
    if any(size in leaf_by_marker for shape in shapes for size in shape[1:]):
        raise ValueError(
            "jaxkv.lazy needs state whose first axis is the rows, but this transformation has them "
            "on another axis. Keep it to the dense parameters with jaxkv.partition."
        )
    return tuple(leaf_by_marker.get((*shape, 0)[0]) for shape in shapes)
