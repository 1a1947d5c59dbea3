"""Keeping an optimizer's state right when rows join it from elsewhere."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.common import holds, map_nodes
from jaxkv.optim.catch_up import Backlog, Lag, lags
from jaxkv.optim.step import Pending

_NEW_ROW = np.uint32(2**32 - 1)


def with_backlogs_of(new: Any, settled: Any) -> Any:
    """A settled state with the empty histories of a `new` one, which are the same anywhere."""
    is_backlog = lambda node: isinstance(node, Backlog)  # noqa: E731
    return jax.tree.map(lambda a, b: a if is_backlog(a) else b, new, settled, is_leaf=is_backlog)


def with_last_steps(change: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `change` to each array that says when the rows of a table were last stepped."""
    return map_nodes(
        Lag, lambda lag: lag._replace(last_step=jax.tree.map(change, lag.last_step)), tree
    )


def with_new_rows_up_to_date(restore: Callable[[Any], Any], template: Any) -> Any:
    """`restore(template)`, where rows that come from the template owe none of the saved steps."""

    def mark(steps: Any) -> Any:
        return steps if isinstance(steps, jax.ShapeDtypeStruct) else steps | _NEW_ROW

    def admit(backlog: Backlog) -> Backlog:
        now = backlog.history.now
        return with_last_steps(lambda steps: jnp.where(steps == _NEW_ROW, now, steps), backlog)

    if not lags(template):
        return restore(template)
    return map_nodes(Backlog, admit, restore(with_last_steps(mark, template)))


def relisted(
    tree: Any, to_host: Callable[[jax.Array], np.ndarray], place: Callable[[np.ndarray, Any], Any]
) -> Any:
    """`tree` in which `accumulate` lists its pending rows at the places where they now are.

    A list does not go by row, so it is wrong once rows have been repeated or split anew. One
    that is right keeps its order, on which the last bits of a resumed run can depend.
    """

    def read(field: Any) -> np.ndarray:
        (array,) = jax.tree.leaves(field)  # Of a sharded table, this is the stored array.
        return to_host(array) if isinstance(array, jax.Array) else np.asarray(array)

    def written(field: Any, values: Any) -> Any:
        def write(old: Any) -> Any:
            host = np.asarray(values, jnp.result_type(old))
            return place(host, old) if isinstance(old, jax.Array) else host

        return jax.tree.map(write, field)

    def relist(pending: Pending) -> Pending:
        counts, touched, count = map(read, (pending.listings, pending.touched, pending.num_touched))
        if counts.ndim != 1 or count.ndim:  # A scalar's, or several under `vmap`.
            return pending
        rows = np.flatnonzero(counts > 0)
        if count == len(rows) and np.array_equal(np.sort(touched[: len(rows)]), rows):
            return pending
        return pending._replace(
            touched=written(pending.touched, np.pad(rows, (0, len(touched) - len(rows)))),
            num_touched=written(pending.num_touched, len(rows)),
        )

    return map_nodes(Pending, relist, tree) if holds(tree, Pending) else tree
