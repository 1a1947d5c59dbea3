"""The state of a training run."""

import dataclasses
import functools
from numbers import Number
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxkv.autodiff import differentiable
from jaxkv.batches import read_batch
from jaxkv.core import by_name, flatten, labels_of, shapes_by_name
from jaxkv.distributed import split
from jaxkv.distributed.reducers import SavedResidual
from jaxkv.distributed.streams import Portable
from jaxkv.io.checkpoint import TableMark
from jaxkv.sparse import refuse_masked
from jaxkv.store import KVStore, weights_of, with_weights
from jaxkv.tables import Table
from jaxkv.tables.mesh import is_shards

from .runs import Lineage, SavedLineage, SavedSettings, Succession

_SMALL = "step", "model_state", "key", "loss_scale", "kvstore", "vocabularies"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """The parameters' tree, and its leaves that are not arrays, such as a model's functions."""

    structure: Any
    others: tuple[Any, ...]

    @classmethod
    def strip(cls, params: Any) -> tuple["Skeleton", Any]:
        """Returns the skeleton, and the parameters with None for all but their arrays."""
        leaves, structure = flatten(params)
        for leaf in leaves:
            refuse_masked(leaf, "A parameter")
        pairs = list(zip(leaves, differentiable(params), strict=True))
        skeleton = cls(structure, tuple(None if is_array else x for x, is_array in pairs))
        return skeleton, structure.unflatten(x if is_array else None for x, is_array in pairs)

    def code(self) -> Any:
        """The tree of the leaves that are neither arrays nor numbers."""
        kept = (None if isinstance(x, Number | np.generic) else x for x in self.others)
        return by_name(self.structure.unflatten(kept))

    def fill(self, arrays: Any) -> Any:
        """The inverse of `strip`."""
        pairs = zip(self.structure.flatten_up_to(arrays), self.others, strict=True)
        return self.structure.unflatten(array if other is None else other for array, other in pairs)


class Progress(NamedTuple):
    """All of a `TrainState` but its table."""

    step: Any
    model_state: Any
    loss_scale: Any
    key: Any
    skeleton: Skeleton
    reducer_state: Any
    vocabularies: Any = None

    def bare(self) -> "Progress":
        """Without the reducer's state, which may be a custom store that no program can take."""
        return self._replace(reducer_state=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState(Portable):
    """All that changes while training. Read the weights with `Trainer.params`.

    Attributes:
        step: The number of steps taken, not counting skipped ones.
        model_state: What the loss function last returned under that name, or None.
        loss_scale: The present `DynamicLossScale`, or None.
        kvstore: The store, if it holds the weights or is a custom one; otherwise None.
        vocabularies: Each present `Vocabulary` by any of its columns, or None.
        run: Which run it belongs to, and how far that run's script is. `init` draws it at random.
    """

    step: jax.Array
    model_state: Any
    loss_scale: Any
    kvstore: Any
    key: Any
    stored_params: Any  # A `MeshTable`'s weights, or a whole `Table` of any other kind.
    stored_opt_state: Any
    # What compression has yet to send, by parameter name, with a first axis over the devices.
    residuals: dict[str, jax.Array] | None
    skeleton: Skeleton = dataclasses.field(metadata={"static": True})
    # Leaves are split and packed as tables, until a first gradient shows which are none.
    awaits_gradient: bool = dataclasses.field(metadata={"static": True})
    vocabularies: Any = None
    host: Any = dataclasses.field(default=None, metadata={"static": True})  # If it is offloaded.
    # The parameters that steps have looked up with a vocabulary's rows.
    keyed: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    run: Any = None
    settings: Any = None  # Checksums of those that the optimizer was made with and has injected.

    @functools.cached_property
    def succession(self) -> Succession:
        """Shared by the states that a step uses up together."""
        return Succession()

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        other = dataclasses.replace(self, **changes)
        return other.succeeding(self.succession) if other.step is self.step else other

    def succeeding(self, succession: Succession) -> Self:
        """For a state that has just been made."""
        vars(self)["succession"] = succession
        return self

    def newest(self) -> Self:
        """The last state that came of this one if it is used up, and otherwise itself."""
        return (self.succession.newest() or self) if self.is_consumed else self

    def become(self, other: Self) -> None:
        """Takes the arrays of a state of the same values, since its own have been used up."""
        vars(self).update(vars(other))

    @property
    def is_consumed(self) -> bool:
        """Whether a step has used this state up."""
        return getattr(self.step, "is_deleted", lambda: False)()

    @property
    def is_lost(self) -> bool:
        """Whether it is used up, or comes of a step that failed as it ran. This waits."""
        try:
            jax.block_until_ready(None if self.is_consumed else self.step)
        except (jax.errors.JaxRuntimeError, ValueError):
            return True
        return self.is_consumed

    @property
    def is_untouched(self) -> bool:
        """Whether a step that is ended now leaves this state as it was."""
        arrays = (leaf for leaf in jax.tree.leaves(self) if isinstance(leaf, jax.Array))
        return not self.host and not any(array.is_deleted() for array in arrays)

    @property
    def is_abstract(self) -> bool:
        """Whether this is a template, which has no values."""
        return isinstance(self.step, jax.ShapeDtypeStruct)

    def with_keys(self, batch: Any, needs_all: bool = True) -> Any:
        """A batch of arrays, with keys in place of the raw ids in the vocabularies' columns."""
        if not self.vocabularies:
            return read_batch(batch)
        return self.vocabularies.with_keys(batch, needs_all)

    def opened(self) -> Self:
        """This state with the weights and their optimizer state taken out of a built-in store."""
        if type(self.kvstore) is not KVStore:
            return self
        params, opt_state = weights_of(self.kvstore)
        return self.replace(kvstore=None, stored_params=params, stored_opt_state=opt_state)

    def moved_into(self, store: Any) -> Self:
        """The inverse of `opened`, if `store` is a built-in one."""
        if type(store) is not KVStore:
            return self
        store = with_weights(store, self.stored_params, self.stored_opt_state)
        return self.replace(kvstore=store, stored_params=None, stored_opt_state=None)

    def to_portable(self) -> Any:
        state = self.opened()
        params, opt_state = state.stored_params, state.stored_opt_state
        if opt_state is None and jax.tree.leaves(state.kvstore) == [state.kvstore]:
            raise TypeError(
                f"The optimizer's state is inside a {type(state.kvstore).__name__}, which is not "
                "a pytree and cannot be saved. Register it as one, or use update_on_kvstore=False."
            )
        params, opt_state = params.arrays() if isinstance(params, Table) else (params, opt_state)
        saved = {"params": params, "opt_state": opt_state, "residuals": self._saved_residuals()}
        saved["keyed"] = self._marks("params", params, self.keyed)
        saved["keyed_state"] = self._marks("model_state", self.model_state, None)
        saved["code"] = self.skeleton.code()  # `save` looks for arrays in it.
        saved["run"] = None if self.run is None else SavedLineage(self.run)
        saved["settings"] = None if self.settings is None else SavedSettings(self.settings)
        return saved | {name: getattr(state, name) for name in _SMALL}

    def from_portable(self, tree: Any) -> Self:
        params, opt_state = tree["params"], tree["opt_state"]
        if isinstance(table := self.opened().stored_params, Table):
            params, opt_state = table.with_arrays(params, opt_state), None
            if token := params.restore_token():  # No first step is the same for all its workers.
                run = Lineage.of(tree["run"]).branched(token, int(tree["step"]))
                tree = tree | {"run": run.array(tree["step"])}
        residuals = {name: value for name, value in tree["residuals"].items() if value is not None}
        return self.replace(
            **{name: tree[name] for name in (*_SMALL, "run", "settings")},
            keyed=frozenset(name for name, is_keyed in tree["keyed"].items() if is_keyed),
            stored_params=params,
            stored_opt_state=opt_state,
            residuals=None if self.residuals is None else residuals,
        ).moved_into(self.kvstore)

    def __repr__(self) -> str:
        progress = "consumed" if self.is_consumed else f"step={self.step}"
        return f"TrainState({progress}, params={self._shapes()})"

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        params = self.opened().stored_params
        return shapes_by_name(params.types if isinstance(params, Table) else params, is_shards)

    def _marks(self, root: str, tree: Any, keyed: frozenset[str] | None) -> dict[str, TableMark]:
        """For each array of a tree, whose table it is. A template cannot know that."""
        if not self.vocabularies:
            return {}
        pairs = zip(self.vocabularies.names, self.vocabularies.records, strict=True)
        owners = {label: f"[{name!r}]" for name, record in pairs for label in record.tables}
        marks = {}
        for name, label in labels_of(root, tree, is_shards).items():
            is_keyed = label in owners if keyed is None else name in keyed
            owner = f"['vocabularies']{owners.get(label, '')}" if is_keyed else None
            marks[name] = TableMark(owner)
        return marks

    def _saved_residuals(self) -> dict[str, SavedResidual]:
        """One for every parameter, since a template has none until it has been planned."""
        if self.residuals is None:
            return {}
        mesh, saved = self.step.sharding.mesh, {}  # type: ignore[attr-defined]
        for name, shape in self._shapes().items():
            like = jax.ShapeDtypeStruct((mesh.size, *shape), np.float32, sharding=split(mesh))
            saved[name] = SavedResidual(self.residuals.get(name), like, is_mean=True)
        return saved
