"""Summing through a store that jaxkv knows only by its interface."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxkv.core import KVStoreError, PyTree, Shape, by_name, flatten, is_trainable
from jaxkv.core.tracing import live_variables
from jaxkv.distributed import meshes, replicated
from jaxkv.optim.analysis import update_as_arrays
from jaxkv.optim.wrappers import all_finite
from jaxkv.sparse import (
    as_dense,
    as_flat,
    concatenate,
    entries,
    entry_counts,
    flat_table,
    from_merged,
    in_shape,
    is_row_sparse,
    is_stacked,
)

from ._message import Message, divided
from ._reducer import Messages, Parts, StepReducer, Values


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomStoreReducer(StepReducer):
    """Calls the store eagerly, once for each parameter. Its state is the store."""

    updates_weights: bool  # Whether the store runs the optimizer, and answers with new weights.
    is_compiled: ClassVar[bool] = False

    def takes_parts(self) -> bool:
        return True

    def broadcast(
        self, store: Any, params: PyTree, optimizer: optax.GradientTransformation | None
    ) -> tuple[Any, Any]:
        """Gives the store each parameter under its name, and takes what the store answers."""
        if self.updates_weights:
            _refuse_coupling(optimizer, params)
        weights = []
        for name, weight in by_name(params).items():
            store, answer = self._ask(store, "broadcast", name, weight, weight.shape)
            weights.append(as_dense(answer, weight.dtype))
        return store, jax.tree.unflatten(jax.tree.structure(params), weights)

    def reduce(self, values: Values, state: Any) -> tuple[Messages, Any]:
        messages, store = {}, state
        for key, own in values.items():
            store, answer = self._ask(store, "pushpull", key, own, own[0].shape)
            if is_row_sparse(own[0]) and not is_row_sparse(answer) and not self.updates_weights:
                answer = _listed_rows(answer, jax.device_put(own, replicated(self.mesh)))
            messages[key], _ = Message.of([answer])
        return messages, store

    def of_devices(self, stacked: PyTree) -> Parts:
        trees = [jax.tree.map(operator.itemgetter(i), stacked) for i in range(self.mesh.size)]
        return self.given(trees, self.mesh.size, [])

    def given(
        self, trees: Sequence[PyTree], divisor: ArrayLike | None, capacities: list[int]
    ) -> Parts:
        """Divides the gradients first, since a store that runs the optimizer must get the mean."""
        return Parts.of(jax.tree.map(lambda x: divided(x, divisor), trees, is_leaf=is_row_sparse))

    def mean(self, parts: Parts, state: Any, finite: jax.Array | bool) -> tuple[Any, Any, Any]:
        sparse = [name for name, grad in parts.firsts().items() if is_row_sparse(grad)]
        if sparse and not state.supports_sparse:
            raise ValueError(
                f"The gradients of {sparse} are sparse, but {type(state).__name__} does not "
                "support sparse gradients. Use a store that does, or make them dense with "
                "sparse=False."
            )
        by_device = zip(*parts.values.values(), strict=True)
        if not (all(map(all_finite, by_device)) if finite is True else finite):
            return None, state, np.False_
        answers, store = self.reduce(parts.values, state)
        # A sum may overflow or hold another worker's NaN, and so may the weights made from it.
        if _are_finite(answers):
            return answers, store, np.True_
        if self.updates_weights and store is state:
            raise KVStoreError(
                f"{type(store).__name__}.pushpull has made weights that are not finite, and it "
                "changes the store in place, so the step cannot be taken back. Restore a "
                "checkpoint. To have such steps skipped, return a new store from `pushpull`."
            )
        return None, state if self.updates_weights else store, np.False_

    def _ask(self, store: Any, call: str, key: str, value: Any, shape: Shape) -> tuple[Any, Any]:
        store, answer = getattr(store, call)(key, value)
        if (found := getattr(answer, "shape", type(answer).__name__)) != shape:
            raise KVStoreError(
                f"{type(store).__name__}.{call} must return the store and one array of shape "
                f"{shape} for the key {key!r}, but gave {found}."
            )
        return store, meshes.copy_to_all(answer, self.mesh)


@jax.jit
def _are_finite(answers: dict[str, Message]) -> jax.Array:
    return all_finite([message.total() for message in answers.values()])


def _refuse_coupling(optimizer: optax.GradientTransformation, params: PyTree) -> None:
    """Refuses an optimizer under which one parameter's gradient affects another's update."""
    leaves, structure = flatten(params)

    def update(grads: list[jax.Array], params: PyTree) -> list[jax.Array]:
        pairs = zip(grads, leaves, strict=True)
        tree = structure.unflatten(grad if is_trainable(leaf) else None for grad, leaf in pairs)
        updates, _ = update_as_arrays(optimizer, tree, optimizer.init(params), params)
        updates = structure.flatten_up_to(updates)
        return [jnp.zeros(()) if update is None else update for update in updates]

    jaxpr = jax.make_jaxpr(update)(leaves, params).jaxpr
    for bit in range((len(leaves) - 1).bit_length()):  # Any two positions differ in some bit.
        chosen = [bool(index >> bit & 1) for index in range(len(leaves))]
        live = live_variables(jaxpr, chosen)
        if any(grad in live and not own for grad, own in zip(jaxpr.invars, chosen, strict=False)):
            raise KVStoreError(
                "A custom store updates each parameter by itself, but this optimizer combines "
                "their gradients, as clipping by a global norm does. Use update_on_kvstore=False."
            )


@jax.jit
def _listed_rows(total: jax.Array, pushed: Sequence[Any]) -> Any:
    """Makes a dense answer sparse again: the rows listed here, and those that others added to."""
    listed, shape = concatenate(pushed), total.shape
    total, listed = flat_table(total) if is_stacked(listed) else total, as_flat(listed)
    rows = len(total)
    counts = jax.ops.segment_sum(entry_counts(listed), entries(listed)[0], rows)
    touched = (counts > 0) | jnp.any(total != 0, axis=tuple(range(1, total.ndim)))
    ids = jnp.where(touched, jnp.arange(rows), rows)
    return in_shape(from_merged(ids, total, jnp.maximum(counts, 1), listed.shape), shape)
