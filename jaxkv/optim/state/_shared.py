"""The shared numbers in a state: counts of gradients not applied, and injected settings."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv.core import PyTree
from jaxkv.optim.step import AccumulateState

_GATHERING = AccumulateState, optax.MultiStepsState, optax.ApplyEvery
_KINDS = *_GATHERING, optax.ApplyIfFiniteState


class Unapplied(NamedTuple):
    """The gradients that an optimizer has not applied. Of several wrappers, the largest count.

    Attributes:
        dropped: How many gradients `apply_if_finite` has ever found not to be finite.
        gathered: How many wait for the end of an accumulated step.
    """

    dropped: int = 0
    gathered: int = 0


def unapplied(tree: PyTree) -> Unapplied:
    """Reads the counts from the optimizer states in a tree, and waits for the device to do so."""
    dropped = gathered = 0
    for state in _wrappers(tree):
        if isinstance(state, optax.ApplyIfFiniteState):
            dropped = max(dropped, int(np.max(np.asarray(state.total_notfinite))))
        else:
            count = state.count if isinstance(state, optax.ApplyEvery) else state.mini_step
            gathered = max(gathered, int(np.max(np.asarray(count))))
    return Unapplied(dropped, gathered)


def _wrappers(tree: PyTree) -> Iterator[Any]:
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, _KINDS)):
        if isinstance(node, _KINDS):
            yield node
            yield from _wrappers(list(node))


def with_learning_rate(opt_state: PyTree, learning_rate: float) -> PyTree:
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
    rate = _set_to(learning_rate, holder.hyperparams["learning_rate"])
    changed = holder._replace(hyperparams={**holder.hyperparams, "learning_rate": rate})
    return jax.tree.map(lambda x: changed if x is holder else x, opt_state, is_leaf=_holds_rate)


def injected(opt_state: PyTree) -> list[Any]:
    """The values that `optax.inject_hyperparams` keeps in a state, but for those of schedules."""
    found: list[Any] = []
    _map_injected(lambda value: found.append(value) or value, opt_state)  # type: ignore[func-returns-value]
    return found


def with_injected(opt_state: PyTree, values: Mapping[int, Any]) -> PyTree:
    """Sets some injected values, given by their places in the list that `injected` returns."""
    places = itertools.count()
    return _map_injected(
        lambda old: _set_to(values[place], old) if (place := next(places)) in values else old,
        opt_state,
    )


def _map_injected(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    def visit(node: Any) -> Any:
        if not _is_injected(node):
            return node
        values = {
            name: value if name in node.hyperparams_states else function(value)
            for name, value in sorted(node.hyperparams.items())
        }
        inner = _map_injected(function, node.inner_state)
        return node._replace(hyperparams=values, inner_state=inner)

    return jax.tree.map(visit, tree, is_leaf=_is_injected)


def _set_to(value: Any, old: Any) -> jax.Array:
    is_widened = np.asarray(value).dtype.kind == "f" and old.dtype.kind in "iu"  # It may be `1`.
    return jnp.full_like(old, value, np.float32 if is_widened else old.dtype)


def _is_injected(node: object) -> bool:
    return isinstance(node, optax.InjectStatefulHyperparamsState)


def _holds_rate(node: Any) -> bool:
    return _is_injected(node) and "learning_rate" in node.hyperparams
