"""The part of an optimizer's state that `sparse_mode="catch_up"` adds, over a tree of leaves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree, flatten, holds, is_narrow, is_trainable
from jaxkv.core.tracing import is_traced
from jaxkv.optim.settings import Options
from jaxkv.optim.step import Block, Context, Rule, Slots, step_leaf
from jaxkv.sparse import aligned_leaves, is_gradient_leaf, over_owners

from . import _exactness, _zero_gradient
from ._history import History, empty_history
from ._lagging import LaggingLeaf, checked_lag, no_lag, step_lagging


class Backlog(NamedTuple):
    """The steps that some leaves have yet to take.

    Attributes:
        history: What those steps do.
        lags: A tree like the parameters: a `Lag` for each of these leaves, and otherwise None.
    """

    history: History
    lags: PyTree

    def emptied(self) -> "Backlog":
        """The backlog of leaves that have all caught up.

        It starts again from step 0, so that rows settled under other histories can join these.
        """
        history = self.history
        now, eps, lags = jax.tree.map(jnp.zeros_like, (history.now, history.eps, self.lags))
        return Backlog(history._replace(now=now, eps=eps), lags)


class CatchUpState(NamedTuple):
    """An `OptimizerState` whose rows may lag, like those of the weights.

    Attributes:
        backlogs: One for each multiple of the weight decay, as a mask makes.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name; it hides `tuple.count`.
    slots: dict[str, PyTree]
    master: PyTree
    scalars: Slots
    backlogs: dict[str, Backlog]


def lags(opt_state: PyTree) -> bool:
    """Whether a state is of an optimizer that catches up. This looks at no array."""
    return holds(opt_state, CatchUpState)


def new_backlogs(
    rule: Rule, options: Options, params: PyTree, settings: Sequence[dict[str, Any]]
) -> dict[str, Backlog]:
    """The backlogs of new weights. `settings` has the per-leaf settings of each."""
    weights, structure = flatten(params, is_gradient_leaf)
    members: dict[str, dict[int, Any]] = {}
    for i, weight in enumerate(weights):
        if not is_trainable(weight):
            continue
        if is_narrow(jnp.result_type(weight)) and not options.multi_precision:
            problem = "weights that are rounded at every step. Use multi_precision=True."
            raise ValueError(_exactness.refusal(problem))
        if jnp.ndim(weight):
            members.setdefault(_backlog_name(settings[i]), {})[i] = weight

    def backlog(own: dict[int, jax.Array]) -> Backlog:
        is_double = any(jnp.result_type(weight) == jnp.float64 for weight in own.values())
        no_steps = _zero_gradient.no_steps(rule, options, jnp.float64 if is_double else jnp.float32)
        own_lags = (no_lag(own[i]) if i in own else None for i in range(len(weights)))
        return Backlog(empty_history(no_steps), structure.unflatten(own_lags))

    return {name: backlog(own) for name, own in members.items()}


def step_leaves(
    structure: Any, work: Sequence[tuple[Context, Any, Block]], backlogs: dict[str, Backlog]
) -> tuple[list[tuple[Any, Block]], dict[str, Backlog]]:
    """Steps leaves, each given with its context and its gradient or None, and records the step."""
    results: dict[int, tuple[Any, Block]] = {}
    new_backlogs = {}
    for name, (history, tree) in backlogs.items():
        leaf_lags = aligned_leaves(structure, tree, "the optimizer's state is for")
        members = [i for i, lag in enumerate(leaf_lags) if lag is not None]
        for i in members:
            context, _, leaf = work[i]
            if leaf.weight is None:
                raise ValueError(
                    'sparse_mode="catch_up" reads the weights. Pass them all: '
                    "`update(grads, state, params)`."
                )
            if _backlog_name(context.settings) != name:
                raise ValueError(
                    "The mask of the weight decay is not the one that the state was made with. "
                    "Call `jaxkv.settle`, and then this optimizer's `init`."
                )
        leaves = [LaggingLeaf(*work[i], checked_lag(leaf_lags[i])) for i in members]
        after_reads = jnp.uint32(0)
        for i, stepped in zip(members, step_lagging(leaves, history), strict=True):
            update, leaf, leaf_lags[i], zero = stepped
            results[i], after_reads = (update, leaf), after_reads + zero
        now = history.now + over_owners(after_reads)
        history = _zero_gradient.record_step(history._replace(now=now), work[members[0]][0])
        new_backlogs[name] = Backlog(history, structure.unflatten(leaf_lags))
    for i, (context, grad, leaf) in enumerate(work):
        if i not in results:
            results[i] = step_leaf(context, grad, leaf)
    return [results[i] for i in range(len(work))], new_backlogs


def _backlog_name(settings: Any) -> str:
    scale = settings.get("decay_scale", 1)
    if is_traced(scale):
        raise TypeError(
            'With sparse_mode="catch_up", the mask of the weight decay sets the shape of the '
            "state, so it cannot be traced. Make it of Python booleans."
        )
    return {1: "decayed", 0: "undecayed"}.get(float(scale), f"decayed_{float(scale)!r}")  # type: ignore[call-overload]
