"""Keeping a state that catches up right when rows join it from elsewhere."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.optim._catch_up import Backlog, lags
from jaxkv.optim._lagging import Lag
from jaxkv.optim._trees import map_nodes

_NEW_ROW = np.uint32(2**32 - 1)


def with_backlogs_of(new: Any, settled: Any) -> Any:
    """A settled state with the empty histories of a `new` one, which are the same anywhere."""
    is_backlog = lambda node: isinstance(node, Backlog)  # noqa: E731
    return jax.tree.map(lambda a, b: a if is_backlog(a) else b, new, settled, is_leaf=is_backlog)


def restore_with_new_rows(restore: Callable[[Any], Any], template: Any) -> Any:
    """`restore(template)`, where rows that come from the template owe none of the saved steps."""

    def with_last_steps(change: Callable[[Any], Any], tree: Any) -> Any:
        return map_nodes(
            Lag, lambda lag: lag._replace(last_step=jax.tree.map(change, lag.last_step)), tree
        )

    def mark(steps: Any) -> Any:
        return steps if isinstance(steps, jax.ShapeDtypeStruct) else steps | _NEW_ROW

    def admit(backlog: Backlog) -> Backlog:
        now = backlog.history.now
        return with_last_steps(lambda steps: jnp.where(steps == _NEW_ROW, now, steps), backlog)

    if not lags(template):
        return restore(template)
    return map_nodes(Backlog, admit, restore(with_last_steps(mark, template)))
