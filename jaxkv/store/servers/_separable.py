"""Refusing an update that each server could not compute from its own rows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from jaxkv.optim._accumulate import accumulates
from jaxkv.optim._trees import is_trainable
from jaxkv.store._base import KVStoreError
from jaxkv.store._update import Policy, replaced
from jaxkv.store.servers._blocks import Dealer

_MARKER = 1_000_003  # A prime number of rows, which can be followed through a trace.
_READS = "slice", "dynamic_slice", "gather"  # An optimizer picks rows only to update those rows.


def check_separable(policy: Policy, types: Any, dealer: Dealer) -> None:
    """Refuses an optimizer or updater that sums or compares over the rows of a split array."""
    if not any(map(dealer.splits, jax.tree.leaves(types))):
        return

    def marked(like: Any) -> Any:
        shape = (_MARKER, *like.shape[1:]) if dealer.splits(like) else like.shape
        return jax.ShapeDtypeStruct(shape, like.dtype)

    def update(params: Any) -> Any:
        if policy.optimizer is None:
            return [replaced(policy.updater, key, value, value) for key, value in params.items()]
        state = policy.optimizer.init(params)
        if accumulates(state):
            raise KVStoreError(
                "`jaxkv.accumulate` keeps one list of the rows it has seen, which cannot be split "
                "over servers. Use num_servers=1, or larger batches."
            )
        grads = jax.tree.map(lambda leaf: leaf if is_trainable(leaf) else None, params)
        return policy.optimizer.update(grads, state, params)

    try:
        program = jax.make_jaxpr(update)(jax.tree.map(marked, types))
    except (AttributeError, jax.errors.JAXTypeError) as error:
        if policy.updater is None:
            raise
        raise KVStoreError(
            "Several servers each compile the updater for their own rows, so it must be a pure "
            "function that also takes a dense sum and does not go by row ids. Use num_servers=1, "
            "or an optimizer."
        ) from error
    allowed = () if policy.optimizer is None else _READS
    if operation := next((x for x in _reductions(program.jaxpr) if x not in allowed), None):
        raise KVStoreError(
            f"This update combines an array's rows in `{operation}`, as norms and checks for NaN "
            f"do, but each of the {dealer.num_servers} servers sees only its own. Use "
            "num_servers=1, or a rule that goes row by row."
        )
    smallest = jax.tree.map(lambda like: dealer.block_type(like, dealer.num_servers - 1), types)
    whole, block = (jax.make_jaxpr(update)(own).jaxpr for own in (types, smallest))
    if list(_numbers(whole)) != list(_numbers(block)):
        raise KVStoreError(
            "This update goes by the number of an array's rows, as a mask or label chosen by size "
            "does, but each server sees only its own. Choose by name, or use num_servers=1."
        )


def _numbers(jaxpr: Jaxpr) -> Iterator[str]:
    """The floats written into a program, in order."""
    for equation in jaxpr.eqns:
        for part in jaxprs_in_params(equation.params):
            yield from _numbers(part)
        for variable in equation.invars:
            if isinstance(variable, Literal) and np.asarray(variable.val).dtype.kind == "f":
                yield repr(np.asarray(variable.val).tolist())


def _reductions(jaxpr: Jaxpr) -> Iterator[str]:
    def has_rows(variables: Any) -> bool:
        shapes = (getattr(variable.aval, "shape", ()) for variable in variables)
        return any(size and size % _MARKER == 0 for shape in shapes for size in shape)

    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        for part in inner:
            yield from _reductions(part)
        if not inner and has_rows(equation.invars) and not has_rows(equation.outvars):
            yield equation.primitive.name
