"""Making a stock optax transformation lazy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.common import by_name, check_transformation, holds, is_trainable, sum_dtype, widen
from jaxkv.optim.analysis import as_final, changed_finals, moves_absent_rows, omitting_rows
from jaxkv.optim.catch_up import CatchUpState
from jaxkv.optim.core import OptimizerState, factory
from jaxkv.optim.state import StateSpec
from jaxkv.optim.step import rounds
from jaxkv.sparse import (
    aligned_leaves,
    check_gradient,
    entry_counts,
    from_merged,
    gradient_leaves,
    has_gradient,
    idle_update,
    is_gradient_leaf,
    is_row_sparse,
    merge_entries,
    noted,
    notes_of,
    per_row,
    put_rows,
    refuse_final,
    vectorized_take,
)
from jaxkv.tracing import jaxprs

_DELAYING_STATES = (optax.MultiStepsState, optax.ApplyEvery)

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

    @functools.cache
    def spec_of(structure: Any, types: _Types) -> StateSpec:
        return _checked_spec(tx, structure.unflatten(types))

    @functools.cache
    def moves(spec: StateSpec, name: str) -> bool:
        return moves_absent_rows(tx, spec.types, spec.owners, name)

    check_sizes = functools.cache(_check_sizes)

    def init(params: Any) -> Any:
        weights = jax.tree.map(lambda p: _wide(p) if is_trainable(p) else None, params)
        leaves, structure = jax.tree.flatten(weights)
        spec_of(structure, _types_of(leaves))
        return tx.init(weights)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        outer: Any
        named_grads, outer = jax.tree.flatten_with_path(grads, is_gradient_leaf)
        weights = [None] * outer.num_leaves
        if params is not None:
            weights = aligned_leaves(outer, params, "the parameters have")
            for (path, grad), weight in zip(named_grads, weights, strict=True):
                if has_gradient(grad):
                    check_gradient(jax.tree_util.keystr(path), grad, weight)
        trained = [i for i, (_, grad) in enumerate(named_grads) if has_gradient(grad)]
        leaves = gradient_leaves(grads)
        structure: Any = jax.tree.structure(
            outer.unflatten(0 if has_gradient(grad) else None for _, grad in named_grads)
        )
        spec = spec_of(structure, _types_of(leaves))
        check_sizes(spec, tuple(map(_rows_seen, leaves)))
        _refuse_changing_finals(tx, spec.types, leaves)
        numbers = {name: leaf for leaf, name in enumerate(by_name(spec.types))}
        owners = tuple(None if name is None else numbers[name] for name in spec.owners)
        own_weights = None if params is None else [weights[i] for i in trained]
        changes, state = _step_in_rounds(tx, structure, leaves, own_weights, state, owners)
        change_of = {}
        for name, i, grad, change in zip(numbers, trained, leaves, changes, strict=True):
            moves_leaf = functools.partial(moves, spec, name)
            # A note may outlive this trace, and so must not hold on to its tracers.
            is_deferred = not (is_row_sparse(grad) and spec.probe.has_traced_settings)
            change = noted(change, notes_of(grad))
            change_of[i] = omitting_rows(change, grad, moves_leaf if is_deferred else moves_leaf())
        return outer.unflatten(
            change_of[i] if i in change_of else idle_update(grad, weights[i])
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
    plain = list(map(rounds.first_round, grads))
    changes, new_state = _step(tx, structure, plain, weights, state, owners)
    new_tables = jax.tree.leaves(new_state)

    def step(leaf: int, rows: Any, own: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
        current = state_structure.unflatten(own.get(i, table) for i, table in enumerate(tables))
        with_rows = [*plain[:leaf], rows, *plain[leaf + 1 :]]
        changes, stepped = _step(tx, structure, with_rows, weights, current, owners)
        return changes[leaf], {i: x for i, x in enumerate(jax.tree.leaves(stepped)) if i in own}

    for leaf, grad in enumerate(grads):
        if rounds.is_pending(grad):
            own = {i: tables[i] for i, owner in enumerate(owners) if owner == leaf}
            changes[leaf], own = rounds.map_rows(functools.partial(step, leaf), grad, own)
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
    with jax.named_scope(jaxprs.CHECKED_ROWS):
        changes, new_state = tx.update(
            structure.unflatten(sums),
            state_structure.unflatten(old_rows),
            None if rows is None else structure.unflatten(rows),
        )
    updates = list(structure.flatten_up_to(changes))
    for i, (plan, _) in merged.items():  # A later link may decay a row once for each listing.
        updates[i] = from_merged(
            plan.ids, updates[i], plan.sum(entry_counts(grads[i])), grads[i].shape
        )
    new_rows = jax.tree.leaves(new_state)
    return updates, state_structure.unflatten(map(write, owners, tables, old_rows, new_rows))


def _wide(array: Any) -> jax.Array:
    return widen(jnp.asarray(array))


def _types_of(leaves: list[Any]) -> _Types:
    return tuple(jax.ShapeDtypeStruct(x.shape, sum_dtype(x.dtype)) for x in leaves)


def _rows_seen(grad: Any) -> int | None:
    """How many rows of a sparse gradient the transformation is handed at a time."""
    if not is_row_sparse(grad):
        return None
    return min(grad.round_size if rounds.is_pending(grad) else len(grad.values), grad.shape[0])


def _check_sizes(spec: StateSpec, rows: tuple[int | None, ...]) -> None:
    """Refuses a transformation that would treat a few rows otherwise than the whole table."""
    seen = {name: count for name, count in zip(by_name(spec.types), rows, strict=True) if count}
    if spec.probe.goes_by_size(seen):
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


def _checked_spec(tx: optax.GradientTransformation, types: Any) -> StateSpec:
    """The spec of `tx`'s state, if `tx` can be lazy."""
    tables = [name for name, like in by_name(types).items() if like.shape]
    spec = StateSpec(tx, types, tables, are_aligned=False)
    if holds(spec.state_types, (OptimizerState, CatchUpState)):
        raise ValueError(
            "jaxkv's own optimizers take RowSparse gradients as they are. Wrap only the stock "
            "transformations, as in `optax.chain(jaxkv.lazy(optax.clip(1.0)), jaxkv.adam(1e-3))`."
        )
    if holds(spec.state_types, _DELAYING_STATES):
        raise ValueError(
            "jaxkv.lazy cannot wrap a transformation that holds gradients back, since rows absent "
            "from the last batch would lose theirs. Use jaxkv.accumulate(jaxkv.lazy(tx), every)."
        )
    if operation := spec.probe.mixing(lambda equation: equation.primitive.name == "random_bits"):
        raise ValueError(
            f"jaxkv.lazy needs an element-wise or row-wise transformation, but this one mixes rows "
            f"in {operation}. Use jaxkv's own lamb, lars or clip_by_global_norm, or keep it to "
            "the dense parameters with jaxkv.partition."
        )
    if not spec.goes_by_row():
        raise ValueError(
            "jaxkv.lazy needs state whose first axis is the rows, but this transformation has them "
            "on another axis. Keep it to the dense parameters with jaxkv.partition."
        )
    return spec
