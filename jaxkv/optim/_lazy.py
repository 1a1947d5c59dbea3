"""Making a stock optax transformation lazy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.optim import _trees
from jaxkv.optim._factory import factory
from jaxkv.optim._row_mixing import find_row_mixing
from jaxkv.sparse._row_sparse import RowSparse, is_row_sparse, merge_entries
from jaxkv.sparse._rows import put_rows, sum_dtype, take_rows, widen

_DELAYING_STATES = (optax.MultiStepsState, optax.ApplyEvery)
_FIRST_MARKER = 1_000_003


@factory
def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Makes an element-wise or row-wise optax transformation step only the touched rows.

    Rows absent from a `RowSparse` gradient keep their weights and state bit for bit. The
    transformation runs in float32 or wider, and narrow weights are rounded to nearest.

    `init` refuses a transformation that mixes rows, such as `optax.lamb`, `optax.adafactor` or
    clipping by a norm, and one that holds gradients back, such as `optax.MultiSteps`.
    """
    owners_of_state = functools.cache(functools.partial(_owners_of_state, tx))

    def owners(tree: Any) -> tuple[int | None, ...]:
        leaves, structure = jax.tree.flatten(_trees.like_params(tree))
        types = (jax.ShapeDtypeStruct(jnp.shape(x), sum_dtype(jnp.result_type(x))) for x in leaves)
        return owners_of_state(structure, tuple(types))

    def init(params: Any) -> Any:
        owners(params)
        return tx.init(jax.tree.map(lambda weight: widen(jnp.asarray(weight)), params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        named_grads, structure = jax.tree.flatten_with_path(grads, is_row_sparse)
        leaves = [grad for _, grad in named_grads]
        merged = {i: merge_entries(grad) for i, grad in enumerate(leaves) if is_row_sparse(grad)}

        def rows_of(leaf: int | None, table: Any) -> Any:
            if leaf not in merged:
                return table
            if table.shape[0] != leaves[leaf].shape[0]:
                raise ValueError(
                    f"A gradient has {leaves[leaf].shape[0]} rows, but its state has "
                    f"{table.shape[0]}. Call `init` on the weights that are being trained."
                )
            return take_rows(table, merged[leaf][0].ids)

        if params is not None:
            weights = _trees.aligned_leaves(structure, params, "the parameters have")
            for (path, grad), weight in zip(named_grads, weights, strict=True):
                _trees.check_gradient(jax.tree_util.keystr(path), grad, weight)
            params = structure.unflatten(
                widen(jnp.asarray(rows_of(i, w))) for i, w in enumerate(weights)
            )
        tables, state_structure = jax.tree.flatten(state)
        owned = list(zip(owners(grads), tables, strict=True))
        changes, new_state = tx.update(
            structure.unflatten(
                merged[i][1] if i in merged else widen(jnp.asarray(grad))
                for i, grad in enumerate(leaves)
            ),
            state_structure.unflatten(rows_of(leaf, table) for leaf, table in owned),
            params,
        )
        updates = structure.unflatten(
            RowSparse(merged[i][0].ids, change, leaves[i].shape) if i in merged else change
            for i, change in enumerate(structure.flatten_up_to(changes))
        )
        return updates, state_structure.unflatten(
            put_rows(table, merged[leaf][0].ids, new) if leaf in merged else new
            for (leaf, table), new in zip(owned, jax.tree.leaves(new_state), strict=True)
        )

    return optax.GradientTransformation(init, update)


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
    is_delaying = lambda node: isinstance(node, _DELAYING_STATES)  # noqa: E731
    if any(map(is_delaying, jax.tree.leaves(state, is_delaying))):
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
    return tuple(leaf_by_marker.get((*leaf.shape, 0)[0]) for leaf in jax.tree.leaves(state))
