"""Reading the averages of `ema`, wherever its state is kept."""

import sys
from typing import Any

import jax

from jaxkv.core import PyTree, map_nodes
from jaxkv.distributed.streams import ArrayStream, Portable
from jaxkv.optim import wrappers


def averaged(params: PyTree, state: Any) -> PyTree:
    """The moving average that `jaxkv.ema` keeps, at the cost of the whole tables.

    Args:
        params: The present weights. For a trainer, they are `trainer.params(state)`.
        state: The optimizer's state, or a `TrainState`.

    Returns:
        A tree like `params`, of the same types. Leaves that are not averaged come as they are.
    """
    if isinstance(state, Portable):
        state = map_nodes(wrappers.EmaState, _on_host, state.to_portable())
    if nnx := sys.modules.get("flax.nnx"):  # Its optimizer wraps the state's arrays in variables.
        state = map_nodes(nnx.Variable, lambda x: next(iter(jax.tree.leaves(x)), None), state)
    return wrappers.averaged(params, state)


def _on_host(state: wrappers.EmaState) -> wrappers.EmaState:
    """Brings the averages to the host, without reading any other part of the optimizer's state."""
    own = map_nodes(ArrayStream, lambda leaf: leaf.to_host(), state._replace(inner_state=None))
    inner = map_nodes(wrappers.EmaState, _on_host, state.inner_state)
    return jax.device_get(own)._replace(inner_state=inner)
