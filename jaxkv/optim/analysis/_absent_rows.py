"""Whether a transformation would move a row whose gradient is zero.

If it would, then making it lazy changes the result, and no later link can make up for that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv.core import PyTree, Shape, by_name
from jaxkv.core.tracing import NO_TAGS, is_traced, propagate
from jaxkv.optim.catch_up import MOVES_ABSENT_ROWS, refusal
from jaxkv.sparse import provenance_of, with_provenance

_ROWS = 2


def omitting_rows(update: Any, grad: Any, moves: bool | Callable[[], bool]) -> Any:
    """Records whether a link's update, or one before it, leaves out rows that would have moved.

    `moves` may be a slow function, which is called only in a chain with `sparse_mode="catch_up"`.
    """
    given = provenance_of(grad)
    earlier, own = given.omits_rows or (lambda: False), moves if callable(moves) else lambda: moves
    if given.promises_dense and own():
        raise ValueError(refusal(f"a later link {MOVES_ABSENT_ROWS}"))
    final = provenance_of(update).final
    return with_provenance(update, given, final=final, omits_rows=lambda: earlier() or own())


def moves_absent_rows(
    tx: optax.GradientTransformation, types: PyTree, owners: Sequence[str | None], name: str
) -> bool:
    """Whether a stock transformation moves the rows of the leaf `name` that have a zero gradient.

    `types` are the parameters', and `owners` says whose rows each leaf of the state holds.
    """
    leaf = list(by_name(types)).index(name)
    if _reads_weight(tx, types, leaf):
        return True
    own = [i for i, owner in enumerate(owners) if owner == name]
    with jax.ensure_compile_time_eval():
        ones = jax.tree.map(lambda x: jnp.ones(_few_rows(x.shape), x.dtype), types)
        _, before = tx.update(ones, tx.init(ones), ones)
        updates, after = tx.update(jax.tree.map(jnp.zeros_like, ones), before, ones)
    if is_traced((updates, after)):  # With traced settings, any state may be a momentum.
        return bool(own)
    before, after = jax.tree.leaves(before), jax.tree.leaves(after)
    has_faded = any(not np.array_equal(before[i], after[i]) for i in own)
    return has_faded or bool(np.any(np.asarray(jax.tree.leaves(updates)[leaf])))


def _reads_weight(tx: optax.GradientTransformation, types: PyTree, leaf: int) -> bool:
    """Whether a leaf's update depends on a weight. A trial would miss a decay that starts at 0."""
    program = jax.make_jaxpr(lambda g, s, p: tx.update(g, s, p)[0])(
        types, jax.eval_shape(tx.init, types), types
    )
    num_weights = len(jax.tree.leaves(types))
    inputs = [NO_TAGS] * (len(program.in_avals) - num_weights) + [frozenset([0])] * num_weights
    return bool(propagate(program, inputs)[leaf])


def _few_rows(shape: Shape) -> Shape:
    return (_ROWS, *shape[1:]) if shape else shape
