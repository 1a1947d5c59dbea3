"""Making a stock optax transformation lazy."""

import functools
from collections.abc import Iterable
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv import core, sparse
from jaxkv.core import AnyArray, PyTree
from jaxkv.core.tracing import jaxprs, trusted
from jaxkv.kernels import RowBlock
from jaxkv.optim.analysis import (
    as_final,
    moves_absent_rows,
    named_final,
    omitting_rows,
    refuse_changed_finals,
    takes_rows,
)
from jaxkv.optim.catch_up import CatchUpState
from jaxkv.optim.core import OptimizerState, factory
from jaxkv.optim.settings import check_transformation
from jaxkv.optim.state import StateSpec
from jaxkv.optim.step import rounds
from jaxkv.sparse import Gradient, is_row_sparse

_DELAYING_STATES = (optax.MultiStepsState, optax.ApplyEvery)

_ByName = dict[str, Any]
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

    def init(params: PyTree) -> PyTree:
        weights = jax.tree.map(lambda p: _wide(p) if core.is_trainable(p) else None, params)
        leaves, structure = jax.tree.flatten(weights)
        spec_of(structure, _types_of(leaves))
        return tx.init(weights)

    @takes_rows
    @trusted
    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        given, weights = core.by_name(grads, sparse.is_gradient_leaf), None
        _, outer = core.flatten(grads, sparse.is_gradient_leaf)
        leaves = sparse.gradient_leaves(grads)
        trained = dict(
            zip((k for k, g in given.items() if sparse.has_gradient(g)), leaves, strict=True)
        )
        if params is not None:
            aligned = sparse.aligned_leaves(outer, params, "the parameters have")
            weights = dict(zip(given, aligned, strict=True))
            for name, grad in trained.items():
                sparse.check_gradient(name, grad, weights[name])
        structure = jax.tree.structure(outer.unflatten(0 if k in trained else None for k in given))
        spec = spec_of(structure, _types_of(leaves))
        if any(map(sparse.is_stacked, leaves)):
            return _on_single_rows(update, spec, grads, state, params)
        check_sizes(spec, tuple(map(_rows_seen, leaves)))
        _refuse_changing_finals(tx, spec.types, [given[name] for name in trained])
        if any(map(rounds.is_pending, leaves)):  # No kernel may take a first round that is unused.
            step = functools.partial(_step_in_rounds, spec, trained, weights, state)
            changes, state = jaxprs.call_without_dead_code(step)
        else:
            changes, state = _step(spec, trained, weights, state)

        def update_of(name: str, grad: Any) -> Any:
            if name not in trained:
                return sparse.idle_update(grad, weights and weights[name])
            if isinstance(grad, sparse.FinalArray):
                sparse.unchanged(grad)
                return as_final(changes[name], grad.error, name)
            moves_leaf = functools.partial(moves, spec, name)
            # A provenance may outlive this trace, and so must not hold on to its tracers.
            is_deferred = not (is_row_sparse(grad) and spec.probe.has_traced_settings)
            change = sparse.with_provenance(changes[name], sparse.provenance_of(grad))
            return omitting_rows(change, grad, moves_leaf if is_deferred else moves_leaf())

        return outer.unflatten(map(update_of, given, given.values())), state

    return optax.GradientTransformation(init, update)


def _on_single_rows(
    update: Any, spec: StateSpec, grads: PyTree, state: PyTree, params: PyTree
) -> Any:
    """Steps stacks that nobody has declared, each as one table of shape `(fields * rows, 1, ...)`.

    `init` saw the stacks themselves, so masks that go by rank must see the same rank here.
    """
    named, (tables, structure) = core.by_name(grads, is_row_sparse), core.flatten(state)
    shapes = {name: grad.shape for name, grad in named.items() if sparse.is_stacked(grad)}
    for owner, table in zip(spec.owners, tables, strict=False):
        if owner in shapes and table.shape[:2] != shapes[owner][:2]:
            sparse.refuse_undeclared(named[owner], "the transformation in `lazy`")

    def apart(name: str, array: Any) -> Any:
        return sparse.flat_table(array)[:, None] if name in shapes else array

    def gradient(name: str, grad: Any) -> Any:
        if name not in shapes:
            return grad
        fields, rows, *row = grad.shape
        ids, counts = grad.indices, sparse.entry_counts(grad)
        own = sparse.from_merged(ids, grad.values[:, None], counts, (fields * rows, 1, *row))
        return sparse.with_provenance(own, sparse.provenance_of(grad))

    def stacked(name: str, change: Any) -> Any:
        if name not in shapes:
            return change
        ids, counts, shape = change.indices, sparse.entry_counts(change), shapes[name]
        flat = sparse.from_merged(ids, change.values[:, 0], counts, sparse.flat_shape(shape))
        return sparse.as_stacked(sparse.with_provenance(flat, sparse.provenance_of(change)), shape)

    changes, new = update(
        core.map_with_name(gradient, grads, is_leaf=is_row_sparse),
        structure.unflatten(map(apart, spec.owners, tables)),
        core.map_with_name(apart, params),
    )
    new = jax.tree.map(lambda x, old: jnp.reshape(x, jnp.shape(old)), new, state)
    return core.map_with_name(stacked, changes, is_leaf=is_row_sparse), new


def _step_in_rounds(
    spec: StateSpec, grads: _ByName, weights: _ByName | None, state: PyTree
) -> tuple[PyTree, PyTree]:
    """Calls `_step`, and once more in a loop over the rounds of each accumulated leaf."""
    tables, structure = core.flatten(state)
    plain = {name: rounds.first_round(grad) for name, grad in grads.items()}
    changes, new_state = _step(spec, plain, weights, state)
    new_tables = jax.tree.leaves(new_state)

    def step(name: str, rows: Any, own: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
        current = structure.unflatten(own.get(i, table) for i, table in enumerate(tables))
        changes, stepped = _step(spec, plain | {name: rows}, weights, current)
        return changes[name], {i: x for i, x in enumerate(jax.tree.leaves(stepped)) if i in own}

    for name, grad in grads.items():
        if rounds.is_pending(grad):
            own = {i: tables[i] for i, owner in enumerate(spec.owners) if owner == name}
            changes[name], own = rounds.map_rows(functools.partial(step, name), grad, own)
            new_tables = [own.get(i, table) for i, table in enumerate(new_tables)]
    return changes, structure.unflatten(new_tables)


def _step(
    spec: StateSpec, grads: _ByName, weights: _ByName | None, state: PyTree
) -> tuple[PyTree, PyTree]:
    """Steps the touched rows of sparse leaves, and the whole of the others, as dense arrays."""
    (tables, state_structure), (_, structure) = core.flatten(state), core.flatten(spec.types)
    if len(tables) != len(spec.owners):
        raise ValueError(
            f"These gradients need a state of {len(spec.owners)} arrays, but it has {len(tables)}. "
            "Call `init` on the weights that are being trained, and give each a gradient."
        )

    own: dict[str, list[int]] = {name: [] for name, x in grads.items() if is_row_sparse(x)}
    for i, name in enumerate(spec.owners):
        if name in own and tables[i].shape[:1] != grads[name].shape[:1]:
            raise ValueError(
                f"A gradient has shape {grads[name].shape}, but its state has {tables[i].shape}. "
                "Call `init` on the weights that are being trained."
            )
        own.get(name, []).append(i)

    def placed(each: Iterable[list[jax.Array]], others: list[Any]) -> PyTree:
        """The state with the arrays of `each` sparse leaf, and otherwise those of `others`."""
        new = dict(zip(chain(*own.values()), chain(*each), strict=True))
        return state_structure.unflatten(new.get(i, x) for i, x in enumerate(others))

    def step(blocks: list[RowBlock]) -> tuple[list[tuple[jax.Array, PyTree]], PyTree]:
        named = dict(zip(own, blocks, strict=True))
        sums = (named[k].sums if k in named else _wide(x) for k, x in grads.items())
        rows = weights and structure.unflatten(
            _wide(named[k].weight if k in named else weights[k]) for k in grads
        )
        old = placed((block.state for block in blocks), tables)
        # This stays trusted, since `_checked_spec` has proved that it goes row by row.
        changes, new_state = spec.optimizer.update(structure.unflatten(sums), old, rows)
        updates = dict(zip(grads, structure.flatten_up_to(changes), strict=True))
        new = jax.tree.leaves(new_state)
        shared = [None if name in own else x for name, x in zip(spec.owners, new, strict=True)]
        return [(updates.pop(k), [new[i] for i in own[k]]) for k in own], (updates, shared)

    steps = [
        sparse.RowStep(
            grads[k], jnp.asarray(weights[k]) if weights else None, [tables[i] for i in own[k]]
        )
        for k in own
    ]
    stepped, (updates, shared) = sparse.step_jointly(steps, step)
    updates |= {name: update for name, (update, _) in zip(own, stepped, strict=True)}
    return updates, placed((new for _, new in stepped), shared)


def _wide(array: AnyArray) -> jax.Array:
    return core.widen(jnp.asarray(array))


def _types_of(leaves: list[Gradient]) -> _Types:
    return tuple(jax.ShapeDtypeStruct(x.shape, core.sum_dtype(x.dtype)) for x in leaves)


def _rows_seen(grad: Any) -> int | None:
    """How many rows of a sparse gradient the transformation is handed at a time."""
    if not is_row_sparse(grad):
        return None
    return min(grad.round_size if rounds.is_pending(grad) else len(grad.values), grad.shape[0])


def _check_sizes(spec: StateSpec, rows: tuple[int | None, ...]) -> None:
    """Refuses a transformation that would treat a few rows otherwise than the whole table."""
    seen = {
        name: count for name, count in zip(core.by_name(spec.types), rows, strict=True) if count
    }
    if spec.probe.goes_by_size(seen):
        raise ValueError(
            "jaxkv.lazy hands a transformation only the touched rows, but this one goes by the "
            "number of rows, as a mask chosen by size does. Choose by name, or use jaxkv.partition."
        )


def _refuse_changing_finals(
    tx: optax.GradientTransformation, types: PyTree, grads: list[Any]
) -> None:
    """Refuses to be a later link that changes the updates which must stay as they are."""
    if not any(errors := list(map(sparse.final_error, grads))):
        return

    def update(params: PyTree) -> Any:
        leaves, structure = core.flatten(params)
        marked = (named_final(x, e, "") if e else x for x, e in zip(leaves, errors, strict=True))
        return tx.update(structure.unflatten(marked), tx.init(params), params)[0], None

    refuse_changed_finals(update, types)


def _checked_spec(tx: optax.GradientTransformation, types: PyTree) -> StateSpec:
    """The spec of `tx`'s state, if `tx` can be lazy."""
    tables = [name for name, like in core.by_name(types).items() if like.shape]
    spec = StateSpec(tx, types, tables, are_aligned=False)
    if core.holds(spec.state_types, (OptimizerState, CatchUpState)):
        raise ValueError(
            "jaxkv's own optimizers take RowSparse gradients as they are. Wrap only the stock "
            "transformations, as in `optax.chain(jaxkv.lazy(optax.clip(1.0)), jaxkv.adam(1e-3))`."
        )
    if core.holds(spec.state_types, _DELAYING_STATES):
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
