"""Counting the gradients that an optimizer was given and has not applied."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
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
