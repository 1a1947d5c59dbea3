"""Making a stock optax transformation lazy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.optim import _trees
from jaxkv.optim._catch_up import CatchUpState
from jaxkv.optim._core import OptimizerState
from jaxkv.optim._factory import factory
from jaxkv.optim._row_mixing import find_row_mixing
from jaxkv.optim._settings import check_transformation
from jaxkv.sparse._cpu_loops import vectorized_take
from jaxkv.sparse._row_sparse import from_merged, is_row_sparse, listings, merge_entries
from jaxkv.sparse._rows import per_row, put_rows, sum_dtype, widen

_DELAYING_STATES = (optax.MultiStepsState, optax.ApplyEvery)
_FIRST_MARKER = 1_000_003


@factory
def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Makes an element-wise or row-wise optax transformation step only the touched rows.

    Rows absent from a `RowSparse` gradient keep their weights and state bit for bit. The
    transformation runs in float32 or wider, and narrow weights are rounded to nearest.

    `init` refuses a transformation that mixes rows, such as `optax.lamb`, `optax.adafactor` or
    clipping by a norm, and one that holds gradients back, such as `optax.MultiSteps`. The
    transformation sees arrays of the touched rows, so it must not go by the number of rows.
    """
    check_transformation("tx", tx)
    owners_of_state = functools.cache(functools.partial(_owners_of_state, tx))

    def owners(weights: Any) -> tuple[int | None, ...]:
        leaves, structure = jax.tree.flatten(weights)
        types = (jax.ShapeDtypeStruct(x.shape, sum_dtype(x.dtype)) for x in leaves)
        return owners_of_state(structure, tuple(types))

    def init(params: Any) -> Any:
        weights = jax.tree.map(lambda p: _wide(p) if _trees.is_trainable(p) else None, params)
        owners(weights)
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
        changes, state = _step(
            tx,
            structure,
            leaves,
            None if params is None else [weights[i] for i in trained],
            state,
            owners(_trees.like_params(structure.unflatten(leaves))),
        )
        change_of = dict(zip(trained, changes, strict=True))
        return outer.unflatten(
            change_of[i] if i in change_of else _no_change(grad, weights[i])
            for i, (_, grad) in enumerate(named_grads)
        ), state

    return optax.GradientTransformation(init, update)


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
    changes, new_state = tx.update(
        structure.unflatten(merged[i][1] if i in merged else _wide(g) for i, g in enumerate(grads)),
        state_structure.unflatten(old_rows),
        None
        if weights is None
        else structure.unflatten(_wide(read(i, weight)) for i, weight in enumerate(weights)),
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


def _owners_of_state(
    tx: optax.GradientTransformation, structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]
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
    program = jax.make_jaxpr(lambda params: tx.update(params, tx.init(params), params))(params)
    if operation := find_row_mixing(program.jaxpr, leaf_by_marker):
        raise ValueError(
            f"jaxkv.lazy needs an element-wise or row-wise transformation, but this one mixes rows "
            f"in `{operation}`. Use jaxkv's own lamb, lars or clip_by_global_norm, or keep it to "
            "the dense parameters with jaxkv.partition."
        )
    shapes = [leaf.shape for leaf in jax.tree.leaves(state)]
    if any(size in leaf_by_marker for shape in shapes for size in shape[1:]):
        raise ValueError(
            "jaxkv.lazy needs state whose first axis is the rows, but this transformation has them "
            "on another axis. Keep it to the dense parameters with jaxkv.partition."
        )
    return tuple(leaf_by_marker.get((*shape, 0)[0]) for shape in shapes)
