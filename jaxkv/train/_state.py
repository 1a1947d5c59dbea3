"""The state of a training run."""

import dataclasses
from typing import Any, Self

import jax

from jaxkv.sparse._ids import refuse_masked
from jaxkv.sparse._trace import differentiable
from jaxkv.store._kvstore import KVStore
from jaxkv.store.servers._remote_tree import RemoteTree
from jaxkv.store.servers._store import ServerStore
from jaxkv.train._checkpoint_protocol import Portable
from jaxkv.train._checkpoint_servers import PortableTree
from jaxkv.train._residuals import TrainerResidual
from jaxkv.train._shards import is_shards

PARAMS_KEY = "params"


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """The parameters' tree, and its leaves that are not arrays, such as a model's functions."""

    structure: Any
    others: tuple[Any, ...]

    @classmethod
    def strip(cls, params: Any) -> tuple["Skeleton", Any]:
        """Returns the skeleton, and the parameters with None for all but their arrays."""
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        for leaf in leaves:
            refuse_masked(leaf, "A parameter")
        pairs = list(zip(leaves, differentiable(params), strict=True))
        skeleton = cls(structure, tuple(None if is_array else x for x, is_array in pairs))
        return skeleton, structure.unflatten(x if is_array else None for x, is_array in pairs)

    def fill(self, arrays: Any) -> Any:
        """The inverse of `strip`."""
        pairs = zip(self.structure.flatten_up_to(arrays), self.others, strict=True)
        return self.structure.unflatten(array if other is None else other for array, other in pairs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState(Portable):
    """All that changes while training. Read the weights with `Trainer.params`.

    Attributes:
        step: The number of steps taken, not counting skipped ones.
        model_state: What the loss function last returned under that name, or None.
        loss_scale: The present `DynamicLossScale`, or None.
        kvstore: The store, if it holds the weights or is a custom one; otherwise None.
    """

    step: jax.Array
    model_state: Any
    loss_scale: Any
    kvstore: Any
    key: Any
    stored_params: Any
    stored_opt_state: Any
    # What compression has yet to send, by parameter name, with a first axis over the devices.
    residuals: dict[str, jax.Array] | None
    skeleton: Skeleton = dataclasses.field(metadata={"static": True})
    # With `shard=True`, every leaf is split until a first gradient shows which are tables.
    awaits_gradient: bool = dataclasses.field(metadata={"static": True})

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def is_consumed(self) -> bool:
        """Whether a step has used this state up."""
        return getattr(self.step, "is_deleted", lambda: False)()

    @property
    def _remote_tree(self) -> RemoteTree | None:
        """The weights and their optimizer state, if they are on servers."""
        return self.kvstore._held if isinstance(self.kvstore, ServerStore) else None

    def opened(self) -> Self:
        """This state with the weights and their optimizer state taken out of a built-in store."""
        if type(self.kvstore) is not KVStore:
            return self
        params, opt_state = self.kvstore._held(PARAMS_KEY)
        return self.replace(kvstore=None, stored_params=params, stored_opt_state=opt_state)

    def moved_into(self, store: KVStore) -> Self:
        """The inverse of `opened`."""
        store = store._holding(PARAMS_KEY, self.stored_params, self.stored_opt_state)
        return self.replace(kvstore=store, stored_params=None, stored_opt_state=None)

    def to_portable(self) -> Any:
        state = self.opened()
        if self._remote_tree is not None:
            params, opt_state = PortableTree(self._remote_tree).to_portable()
            state = self.replace(kvstore=None, stored_params=params, stored_opt_state=opt_state)
        if state.stored_opt_state is None and jax.tree.leaves(state.kvstore) == [state.kvstore]:
            raise TypeError(
                f"The optimizer's state is inside a {type(state.kvstore).__name__}, which is not "
                "a pytree and cannot be saved. Register it as one, or use update_on_kvstore=False."
            )
        shapes = {} if state.residuals is None else shapes_by_name(state.stored_params)
        return {
            "step": state.step,
            "params": state.stored_params,
            "opt_state": state.stored_opt_state,
            "model_state": state.model_state,
            "key": state.key,
            "loss_scale": state.loss_scale,
            "kvstore": state.kvstore,
            "residuals": {
                name: TrainerResidual((state.residuals or {}).get(name), shape, state.step)
                for name, shape in shapes.items()
            },
        }

    def from_portable(self, tree: Any) -> Self:
        residuals = {name: value for name, value in tree["residuals"].items() if value is not None}
        state = self.replace(
            **{
                name: tree[name] for name in ("step", "model_state", "key", "loss_scale", "kvstore")
            },
            stored_params=tree["params"],
            stored_opt_state=tree["opt_state"],
            residuals=None if self.residuals is None else residuals,
        )
        if self._remote_tree is not None:
            PortableTree(self._remote_tree).from_portable(None)
            return state.replace(kvstore=self.kvstore, stored_params=None, stored_opt_state=None)
        return state.moved_into(self.kvstore) if type(self.kvstore) is KVStore else state

    def __repr__(self) -> str:
        progress = "consumed" if self.is_consumed else f"step={self.step}"
        params = self._remote_tree.types if self._remote_tree else self.opened().stored_params
        return f"TrainState({progress}, params={shapes_by_name(params)})"


def shapes_by_name(tree: Any) -> dict[str, tuple[int, ...]]:
    """The shape of each array or sharded table in a tree."""
    named = jax.tree.leaves_with_path(tree, is_shards)
    return {jax.tree_util.keystr(path): getattr(leaf, "shape", ()) for path, leaf in named}
