"""The shared numbers in a state: counts of gradients not applied, and the learning rate."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv.optim.step import AccumulateState

_GATHERING = AccumulateState, optax.MultiStepsState, optax.ApplyEvery
_KINDS = *_GATHERING, optax.ApplyIfFiniteState


class Unapplied(NamedTuple):
    """Of several wrappers, as under `partition`, the one with the most counts.

    Attributes:
        dropped: How many gradients `apply_if_finite` has ever found not to be finite.
        gathered: How many wait for the end of an accumulated step.
    """

    dropped: int = 0
    gathered: int = 0


def unapplied(tree: Any) -> Unapplied:
    """The counts for the optimizer states in a tree. This waits for them."""
    dropped = gathered = 0
    for state in _wrappers(tree):
        if isinstance(state, optax.ApplyIfFiniteState):
            dropped = max(dropped, int(np.max(np.asarray(state.total_notfinite))))
        else:
            count = state.count if isinstance(state, optax.ApplyEvery) else state.mini_step
            gathered = max(gathered, int(np.max(np.asarray(count))))
    return Unapplied(dropped, gathered)


def _wrappers(tree: Any) -> Iterator[Any]:
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, _KINDS)):
        if isinstance(node, _KINDS):
            yield node
            yield from _wrappers(list(node))


def with_learning_rate(opt_state: Any, learning_rate: float) -> Any:
    """Sets the one rate that `optax.inject_hyperparams` put in a state."""
    holders = list(filter(_holds_rate, jax.tree.leaves(opt_state, _holds_rate)))
    if len(holders) != 1:
        raise ValueError(
            f"set_learning_rate needs one rate in the state, but it has {len(holders)}. "
            "Make the optimizer as in `optax.inject_hyperparams(jaxkv.adam)(learning_rate=1e-3)`; "
            "for several rates, inject one function of `learning_rate` that builds them all."
        )
    (holder,) = holders
    if "learning_rate" in holder.hyperparams_states:
        raise ValueError("The rate follows a schedule, which would overwrite it. Inject a number.")
    old = holder.hyperparams["learning_rate"]
    dtype = old.dtype if np.issubdtype(old.dtype, np.floating) else np.float32  # It may be `1`.
    rate = jnp.full_like(old, learning_rate, dtype)
    changed = holder._replace(hyperparams={**holder.hyperparams, "learning_rate": rate})
    return jax.tree.map(lambda x: changed if x is holder else x, opt_state, is_leaf=_holds_rate)


def _holds_rate(node: Any) -> bool:
    is_injected = isinstance(node, optax.InjectStatefulHyperparamsState)
    return is_injected and "learning_rate" in node.hyperparams
