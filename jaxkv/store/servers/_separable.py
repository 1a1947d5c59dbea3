"""Refusing an update that each server could not compute from its own rows."""

from collections.abc import Collection
from typing import Any

import jax

from jaxkv.optim._accumulate import accumulates
from jaxkv.optim._row_order import RowProbe, first_step
from jaxkv.store._base import KVStoreError
from jaxkv.store._update import Policy, replaced
from jaxkv.store.servers._blocks import Dealer


def check_separable(policy: Policy, types: Any, dealer: Dealer) -> None:
    """Refuses an optimizer or updater that is not known to go row by row, for dense pushes."""
    if not (split := _split_names(types, dealer)):
        return
    if policy.optimizer is not None and accumulates(jax.eval_shape(policy.optimizer.init, types)):
        raise KVStoreError(
            "`jaxkv.accumulate` keeps one list of the rows it has seen, which cannot be split "
            "over servers. Use num_servers=1, or larger batches."
        )
    try:
        probe = RowProbe(_update_of(policy), types, split)
    except (AttributeError, jax.errors.JAXTypeError) as error:
        if policy.updater is None:
            raise
        raise KVStoreError(
            "Several servers each compile the updater for their own rows, so it must be a pure "
            "function that also takes a dense sum and does not go by row ids. Use num_servers=1, "
            "or an optimizer."
        ) from error
    count = dealer.num_servers
    _refuse(probe.dense_dependence([lambda rows: rows // count, lambda rows: -(-rows // count)]))


def check_sparse_push(policy: Policy, types: Any, dealer: Dealer, sparse: Collection[str]) -> None:
    """The same for a push in which the leaves named in `sparse` have only rows."""
    if not policy.takes_gradients or not (split := _split_names(types, dealer) & {*sparse}):
        return
    try:
        probe = RowProbe(_update_of(policy), types, split, sparse)
    except (TypeError, ValueError):  # It cannot take rows at all, which the servers will say.
        return
    _refuse(probe.sparse_dependence(may_mix_entries=False))


def _split_names(types: Any, dealer: Dealer) -> set[str]:
    named = jax.tree.leaves_with_path(types)
    return {jax.tree_util.keystr(path) for path, like in named if dealer.splits(like)}


def _update_of(policy: Policy) -> Any:
    if policy.optimizer is not None:
        return first_step(policy.optimizer)

    def update(grads: Any, params: Any) -> Any:
        merged = {key: params[key] if grad is None else grad for key, grad in grads.items()}
        return [replaced(policy.updater, key, merged[key], value) for key, value in params.items()]

    return update


def _refuse(dependence: str | None) -> None:
    if dependence:
        raise KVStoreError(
            f"This update {dependence}, but each server sees only its own rows, under other ids. "
            "Use num_servers=1, or a rule that treats each row alike and by itself; norms and "
            "checks for NaN do not. Choose masks and labels by name."
        )
