"""Looking at the later links of the `optax.chain` that is calling an optimizer.

optax tells a link nothing of the others, and in a loop of the user's own jaxkv sees no more than
that one call. So this reads the chain's variables from the stack. It is all that depends on optax's
private names. If they change it finds no chain, and a test fails.
"""

import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkv.sparse import is_row_sparse

from ._final import ROUNDED, changed_finals, named_final

_CHAIN = optax.chain(optax.identity()).update.__code__
_NAMED_CHAIN = optax.named_chain(("link", optax.identity())).update.__code__


def refuse_later_links(rounded: Collection[str], error: str = ROUNDED) -> None:
    """Refuses a chain that goes on to change the dense updates of the leaves named."""
    for links, variables in _running_chains():
        if links and any(changed_finals(functools.partial(_rest, links, variables, rounded))):
            raise ValueError(error)


def _running_chains() -> Iterator[tuple[list[tuple[Any, Any]], dict[str, Any]]]:
    """For each chain on the stack, the update and state of its links yet to run, and its names."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is _rest.__code__:  # The chains beyond it are being looked at already.
            return
        if frame.f_code not in (_CHAIN, _NAMED_CHAIN):
            continue
        names = dict(frame.f_locals)
        if frame.f_code is _CHAIN:
            links = list(zip(names.get("update_fns", ()), names["state"], strict=False))
        else:
            links = [(tx.update, names["state"][name]) for name, tx in names.get("transforms", ())]
        yield links[len(names.get("new_state", links)) + 1 :], names


def _rest(links: list[tuple[Any, Any]], variables: dict[str, Any], rounded: Collection[str]) -> Any:
    """What the later links make of updates like those that the present one will return."""

    def like_update(path: Any, grad: Any) -> Any:
        if jax.tree_util.keystr(path) not in rounded:
            return grad
        return named_final(jnp.zeros(getattr(grad, "shape", ()), jnp.float32))

    updates = jax.tree.map_with_path(like_update, variables["updates"], is_leaf=is_row_sparse)
    for update, state in links:
        updates, _ = update(updates, state, variables["params"], **variables.get("extra_args", {}))
    return updates
