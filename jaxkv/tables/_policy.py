"""Applying an update, for every kind of table."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxkv.core import KVStoreError, PyTree
from jaxkv.cost import explaining_stock_optax
from jaxkv.distributed import setting_signature
from jaxkv.distributed.reducers import Compression
from jaxkv.optim.core import fused_apply
from jaxkv.optim.state import StateSpec
from jaxkv.sparse import as_current, as_dense, coalesced, is_row_sparse

Updater = Callable[[Any, Any, jax.Array], Any]


@dataclasses.dataclass(frozen=True)
class Policy:
    """How a table treats what is pushed. With no optimizer or updater, that replaces the value.

    A store's compression is here too, since workers must agree on all three.
    """

    optimizer: optax.GradientTransformation | None = None
    updater: Updater | None = None
    compression: Compression | None = None

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:  # Leaves out `_hash`, which holds in one process.
        return Policy, (self.optimizer, self.updater, self.compression)

    @property
    def takes_gradients(self) -> bool:
        """Whether a pushed sum goes through an optimizer or an updater."""
        return self.optimizer is not None or self.updater is not None

    @functools.cached_property
    def signature(self) -> dict[str, str]:
        """What workers must agree on."""
        names = (field.name for field in dataclasses.fields(self))
        return setting_signature({f"the {name}": getattr(self, name) for name in names})

    def with_optimizer(self, optimizer: optax.GradientTransformation) -> "Policy":
        if not isinstance(optimizer, optax.GradientTransformation):
            raise KVStoreError(
                f"Expected an optimizer such as `jaxkv.sgd(0.1)`, but got {optimizer!r}. For a "
                "plain function, use `set_updater`."
            )
        return Policy(optimizer, None, self.compression)

    def with_updater(self, updater: Updater) -> "Policy":
        if not callable(updater) or updater.__hash__ is None:
            raise KVStoreError(
                "An updater must be a hashable function `(key, merged, stored) -> new_stored`, "
                f"but got {updater!r}. For an optimizer, use `set_optimizer`."
            )
        return Policy(None, updater, self.compression)

    def init(self, params: PyTree) -> PyTree:
        """The optimizer's first state, or None."""
        return None if self.optimizer is None else _unaliased(self.optimizer.init(params), params)

    def apply(
        self,
        params: PyTree,
        state: PyTree,
        grads: PyTree,
        finite: jax.Array | bool = True,
        row_ids: Mapping[str, Callable[[jax.Array], jax.Array]] | None = None,
    ) -> tuple[PyTree, PyTree]:
        """The next parameters and state, or the same ones unless `finite`.

        Args:
            params: The weights. The optimizer sees the whole tree at once.
            state: The optimizer's state.
            grads: A tree like `params`, in which None is no gradient.
            finite: Whether to take the step.
            row_ids: For leaves whose rows are not at their ids, the map from places to ids.
        """
        if self.optimizer is None:
            replace = functools.partial(self._replaced, finite)
            return jax.tree.map_with_path(replace, params, grads), state
        grads = as_current(grads)  # A table never hands out rows that lag.
        with explaining_stock_optax(grads):
            return fused_apply(self.optimizer, params, state, grads, finite, row_ids)

    def spec(self, types: PyTree, tables: Collection[str] = ()) -> StateSpec:
        """The state spec for parameters of `types`. An updater counts as a stateless optimizer."""

        def update(grads: PyTree, state: PyTree, params: PyTree) -> Any:
            merged = jax.tree.map(lambda x, grad: x if grad is None else grad, params, grads)
            return self.apply(params, state, merged)

        stateless = optax.GradientTransformation(self.init, update)
        return StateSpec(self.optimizer or stateless, types, tables)

    def _replaced(self, finite: jax.Array | bool, path: KeyPath, stored: Any, merged: Any) -> Any:
        if merged is None:
            return stored
        if self.updater is not None:  # Only a store has one, and its trees are `{key: value}`.
            key, merged = path[0].key, coalesced(merged) if is_row_sparse(merged) else merged
            merged = self.updater(key, merged, stored)
            if getattr(merged, "shape", None) != stored.shape:
                raise KVStoreError(
                    f"The updater must return the new value of the key {key!r}, of shape "
                    f"{stored.shape}, but returned {getattr(merged, 'shape', merged)!r}. Arrays do "
                    "not change in place: write `return stored + merged`."
                )
        new = as_dense(merged, stored.dtype)
        return new if finite is True else jnp.where(finite, new, stored)

    @functools.cached_property
    def _hash(self) -> int:  # Every eager push asks, and hashing an optimizer is slow.
        return hash((self.optimizer, self.updater, self.compression))


def _unaliased(state: PyTree, params: PyTree) -> PyTree:
    """Copies any array of the state that is a weight or a repeat, so that all can be donated."""
    seen = set(map(id, jax.tree.leaves(params)))

    def distinct(leaf: Any) -> Any:
        is_repeat = id(leaf) in seen
        seen.add(id(leaf))
        return jnp.copy(leaf) if is_repeat else leaf

    return jax.tree.map(distinct, state)
