"""Reading weights that `sparse_mode="catch_up"` has left behind."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkv.autodiff import call_on_views
from jaxkv.core import PyTree, Shape, map_nodes
from jaxkv.optim.step import Block, declared_stacks
from jaxkv.sparse import StackView, TableView, refuse_views

from ._backlog import CatchUpState, lags
from ._history import History
from ._lagging import Lag, checked_lag, current_rows, current_whole, settle_leaf

_Path = tuple[Any, ...]
_CHAINS = (tuple, OrderedDict)  # The states of `optax.chain` and `optax.named_chain`.


class _Current(TableView):
    """A view that a user holds."""

    shape: Shape
    dtype = property(lambda self: self.type.dtype)

    def __getitem__(self, index: Any) -> jax.Array:
        return call_on_views(lambda table: table[index], self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.whole(), dtype)

    def __repr__(self) -> str:  # JAX quotes this when it is handed a view.
        return f"<view of {self.dtype}{list(self.shape)} for jaxkv.grad; jaxkv.settle gives arrays>"


class CurrentTable(_Current):
    """A lagging table that brings each row up to date as it is read."""

    def __init__(self, leaf: Block, lag: Lag, history: History) -> None:
        self._parts, self.shape = (leaf, lag, history), leaf.weight.shape

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self._parts[0].weight.dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        return current_rows(*self._parts, ids)

    def whole(self) -> jax.Array:
        return current_whole(*self._parts)


class CurrentStack(_Current, StackView):
    """The same for a stack that `jaxkv.stacked` has declared."""


def current(params: PyTree, opt_state: PyTree) -> PyTree:
    """The up-to-date parameters, to hand to `jaxkv.grad` at the cost of the rows it reads.

    Each leaf that `sparse_mode="catch_up"` may have left behind becomes a view. A view can be
    indexed, but is no array: call this inside `jit`, give `update` and `apply_updates` the stored
    `params`, and get arrays from `settle`. With any other optimizer, this returns `params`.

    Examples:
        >>> import jaxkv, optax
        >>> optimizer = jaxkv.sgd(0.5, weight_decay=1.0, sparse_mode="catch_up")
        >>> table = jnp.ones(3)
        >>> grad = jaxkv.RowSparse([0], [0.0], table.shape)
        >>> updates, state = optimizer.update(grad, optimizer.init(table), table)
        >>> table = optax.apply_updates(table, updates)
        >>> float(table[2]), float(current(table, state)[2])
        (1.0, 0.5)
    """
    _refuse_swapped(params)
    if not (states := list(_states(opt_state))):
        return params
    stacks, views = declared_stacks(opt_state), {}
    for state in states:
        for path, leaf, lag, history in _lagging_leaves(stacks.as_tables(params), state):
            table = CurrentTable(leaf, lag, history)
            shape = stacks.shape_of(jax.tree_util.keystr(path))
            views[path] = CurrentStack(table, shape) if shape else table
    return _with_leaves(params, views) if views else params


def settle(params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
    """Brings every row up to date, at the cost of the whole tables, and returns both arguments.

    Training goes on the same from either pair. Settle before evaluating or exporting the weights,
    changing them by hand, or changing the optimizer. Without `sparse_mode="catch_up"`, this
    returns its arguments.
    """
    _refuse_swapped(params)
    if not list(_states(opt_state)):
        return params, opt_state
    stacks, weights = declared_stacks(opt_state), {}
    params = stacks.as_tables(params)

    def settled(state: CatchUpState) -> CatchUpState:
        lagging = _lagging_leaves(params, state)
        new = {path: settle_leaf(leaf, lag, history) for path, leaf, lag, history in lagging}
        weights.update({path: leaf.weight for path, leaf in new.items()})
        return state._replace(
            slots={
                name: _with_leaves(tree, {path: leaf.slots[name] for path, leaf in new.items()})
                for name, tree in state.slots.items()
            },
            master=_with_leaves(state.master, {path: leaf.master for path, leaf in new.items()}),
            backlogs={name: backlog.emptied() for name, backlog in state.backlogs.items()},
        )

    opt_state = map_nodes(CatchUpState, settled, opt_state)
    return stacks.as_stacks(_with_leaves(params, weights)), opt_state


def _refuse_swapped(params: PyTree) -> None:
    if lags(params):
        raise TypeError("The parameters come first, and then the optimizer's state. Swap them.")


def _states(opt_state: PyTree) -> Iterator[CatchUpState]:
    """The states that catch up. Refuses one whose updates a later link of a chain may change."""
    is_node = lambda node: type(node) in (CatchUpState, *_CHAINS)  # noqa: E731
    for node in jax.tree.leaves(opt_state, is_node):
        if isinstance(node, CatchUpState):
            yield node
        elif type(node) in _CHAINS:
            for i, link in enumerate(node.values() if isinstance(node, dict) else node):
                if lags(link) and i + 1 < len(node):
                    raise ValueError(
                        'An optimizer with sparse_mode="catch_up" must come last in a chain: a '
                        "later link would not see the steps that absent rows take. Move that link "
                        "before it, fold it into the learning rate, or use jaxkv.partition. If "
                        "the tuple is your own, pass only the optimizer's state."
                    )
                yield from _states(link)


def _lagging_leaves(
    params: PyTree, state: CatchUpState
) -> Iterator[tuple[_Path, Block, Lag, History]]:
    """Yields each leaf that may lag, with its path, its lag and its history.

    Leaves are matched by path, since under `partition` a state has only some of them.
    """
    weights, masters = _by_path(params), _by_path(state.master)
    refuse_views(weights.values())
    slots = {name: _by_path(tree) for name, tree in state.slots.items()}
    for history, tree in state.backlogs.values():
        for path, lag in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Lag)):
            weight = weights.get(path)
            if getattr(weight, "shape", ())[:1] != checked_lag(lag).last_step.shape:
                raise ValueError(
                    f"The optimizer's state is for {len(lag.last_step)} rows at "
                    f"params{jax.tree_util.keystr(path)}, but the shape there is "
                    f"{getattr(weight, 'shape', None)}. Pass the tree that `init` was called on."
                )
            own = {name: by_path[path] for name, by_path in slots.items()}
            yield path, Block(jnp.asarray(weight), masters.get(path), own), lag, history


def _by_path(tree: PyTree) -> dict[_Path, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def _with_leaves(tree: PyTree, new: dict[_Path, Any]) -> PyTree:
    return jax.tree.map_with_path(lambda path, leaf: new.get(path, leaf), tree)
