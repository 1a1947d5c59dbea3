"""The state of a training run."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Set
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxkv.batches import read_batch
from jaxkv.core import KVStoreError, PyTree, by_name, holds, labels_of, shapes_by_name
from jaxkv.distributed import split
from jaxkv.distributed.reducers import SavedResidual
from jaxkv.distributed.streams import ArrayStream, Portable
from jaxkv.io.checkpoint import StackMark, TableMark
from jaxkv.keys import Vocabularies
from jaxkv.optim.state import stacked_types
from jaxkv.optim.step import StackedState, Stacks
from jaxkv.optim.wrappers import DynamicLossScale
from jaxkv.store import KVStoreBase, StoreSettings, store_around
from jaxkv.tables import LocalTable, Table, Transfer, streamed_as_stacks
from jaxkv.train.vocabularies import after_growth

from ._lineage import Lineage, SavedLineage
from ._names import SparseNames
from ._settings import SavedSettings
from ._skeleton import NewStacks, Skeleton
from ._succession import Succession

_Result = TypeVar("_Result")
_SAVED_AS_THEY_ARE = "step", "model_state", "loss_scale", "key", "vocabularies"


class Progress(NamedTuple):
    """What a step's program takes of a `TrainState` besides its table, and gives back."""

    step: jax.Array
    model_state: PyTree
    loss_scale: DynamicLossScale | None
    key: jax.Array | None
    skeleton: Skeleton
    reducer_state: PyTree
    vocabularies: Vocabularies | None = None

    def bare(self) -> "Progress":
        """Without the reducer's state, which may be a custom store that no program can take."""
        return self._replace(reducer_state=None)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[*_SAVED_AS_THEY_ARE, "table", "reducer_state", "run", "settings"],
    meta_fields=["skeleton", "store_settings", "awaits_gradient", "keyed", "sparse"],
    drop_fields=["succession"],
)
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState(Portable):
    """All that changes while training. Read the weights with `Trainer.params`.

    Attributes:
        step: The number of steps taken, not counting skipped ones.
        model_state: What the loss function last returned under that name, or None.
        loss_scale: The present `DynamicLossScale`, or None.
        vocabularies: Each present `Vocabulary` by any of its columns, or None.
        run: Which run it belongs to, and how far that run's script is. `init` draws it at random.
    """

    table: Table  # The weights and the optimizer's state, wherever they are kept.
    # The next seven are the fields of `Progress`, in its order.
    step: jax.Array
    model_state: PyTree
    loss_scale: DynamicLossScale | None
    key: jax.Array | None
    skeleton: Skeleton
    # A custom store, or what compression has yet to send: by parameter name, with a first axis
    # over the devices. None with neither.
    reducer_state: KVStoreBase | dict[str, jax.Array] | None
    vocabularies: Vocabularies | None
    run: jax.Array
    # Checksums of the values that the optimizer was made with and has injected into its state.
    settings: jax.Array | None = None
    # Those of the built-in store that `kvstore` shows the table in, or None.
    store_settings: StoreSettings | None = None
    # Whether the layout is provisional, until a first gradient shows which arrays are tables.
    awaits_gradient: bool = False
    # The names of the parameters that this state's steps have treated as a vocabulary's tables. A
    # vocabulary's own record may name others, if it was trained with another model.
    keyed: frozenset[str] = frozenset()
    sparse: SparseNames = dataclasses.field(default=SparseNames())
    # Shared by the states that have the same `step` array, which a step uses up together.
    succession: Succession = dataclasses.field(default_factory=Succession, compare=False)

    @property
    def kvstore(self) -> KVStoreBase | None:
        """The store, if it holds the weights or is a custom one; otherwise None."""
        if self.store_settings is None:
            return self._custom_store
        table, stacks, form = self.table, self.skeleton.flat, self.skeleton.flat_state
        if form and not holds(table.arrays()[0], ArrayStream):  # A copy, in the stacks' shapes.
            params, opt_state = table.arrays()
            table = LocalTable(stacks.as_stacks(params), form.holding(opt_state), table.policy)
        return store_around(self.store_settings, table)

    @property
    def progress(self) -> Progress:
        small = self.step, self.model_state, self.loss_scale, self.key, self.skeleton
        return Progress(*small, self.reducer_state, self.vocabularies)

    @property
    def types(self) -> PyTree:
        """The shapes and dtypes of the parameters' arrays, as the loss sees them."""
        return self.skeleton.flat.as_stacks(self.table.types)

    def with_stacks(self, found: Stacks, transfer: Transfer) -> Self:
        """The state in which these parameters train by single rows.

        A `MOVE` takes their arrays from this state. A template has no values to transfer.
        """
        skeleton, optimizer = self.skeleton, self.table.policy.optimizer
        if not (new := found - skeleton.stacks):
            return self
        table = self.table.with_stacks(new, Transfer.NONE if self.is_abstract else transfer)
        stacks = skeleton.stacks | new
        skeleton = dataclasses.replace(skeleton, stacks=stacks)
        if table.flattens_stacks:
            state = optimizer and stacked_types(optimizer, table.types, stacks).holding(None)
            skeleton = dataclasses.replace(skeleton, flat=stacks, flat_state=state)
        return self.replace(table=table, skeleton=skeleton)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. `kvstore` can be changed only if it is a custom one."""
        if "kvstore" in changes:
            if self._custom_store is None:
                raise KVStoreError(
                    "A built-in store only shows this state's weights. Change them with "
                    "`trainer.set_params`, and the rate with `trainer.set_learning_rate`."
                )
            changes["reducer_state"] = changes.pop("kvstore")
        if changes.get("step", self.step) is not self.step:
            changes.setdefault("succession", Succession())
        return dataclasses.replace(self, **changes)

    def stepped(
        self, table: Table, progress: Progress, succession: Succession, sparse: Set[str]
    ) -> Self:
        """The state after a step, whose trainer has seen gradients of the `sparse` parameters."""
        kept = self.run, self.settings, self.store_settings, self.awaits_gradient, self.keyed
        return type(self)(table, *progress, *kept, self.sparse.including(sparse), succession)

    def newest(self) -> Self:
        """The last state that came of this one if it is used up, and otherwise itself."""
        return (self.succession.newest() or self) if self.is_consumed else self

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
    def lacks_arrays(self) -> bool:
        """Whether a program has reused the memory of any of its arrays."""
        return any(x.is_deleted() for x in jax.tree.leaves(self) if isinstance(x, jax.Array))

    @property
    def is_untouched(self) -> bool:
        """Whether a step that is ended now leaves this state, or one that stands in for it."""
        return not (self.table.is_offloaded or self.newest().lacks_arrays)

    @property
    def is_abstract(self) -> bool:
        """Whether this is a template, which has no values."""
        return isinstance(self.step, jax.ShapeDtypeStruct)

    def with_keys(self, batch: PyTree, needs_all: bool = True) -> PyTree:
        """A batch of arrays, with keys in place of the raw ids in the vocabularies' columns."""
        if not self.vocabularies:
            return read_batch(batch)
        return self.vocabularies.with_keys(batch, needs_all)

    def to_portable(self) -> PyTree:
        (params, opt_state), store = self.table.arrays(), self._custom_store
        if opt_state is None and jax.tree.leaves(store) == [store]:
            raise TypeError(
                f"The optimizer's state is inside a {type(store).__name__}, which is not "
                "a pytree and cannot be saved. Register it as one, or use update_on_kvstore=False."
            )
        params, stacks = streamed_as_stacks(params, self.skeleton.flat), self.skeleton.stacks
        if self.skeleton.flat_state:
            opt_state = self.skeleton.flat_state.holding(opt_state)
        elif isinstance(opt_state, StackedState):  # Another worker may have told the servers.
            stacks = opt_state.stacks
        saved = {"params": params, "opt_state": opt_state, "kvstore": store}
        saved["stacks"] = {name: StackMark() for name in stacks.by_name}
        saved["residuals"] = self._saved_residuals()
        saved["keyed"] = self._marks("params", self.table.types, self.keyed)
        saved["keyed_state"] = self._marks("model_state", self.model_state, None)
        saved["sparse"] = self.sparse
        saved["code"] = self.skeleton.code()  # `save` looks for arrays in it.
        saved["run"] = None if self.run is None else SavedLineage(self.run)
        saved["settings"] = None if self.settings is None else SavedSettings(self.settings)
        return saved | {name: getattr(self, name) for name in _SAVED_AS_THEY_ARE}

    def expecting(self, is_saved: Callable[[str], bool], needs_values: bool) -> Self:
        named = by_name(self.types)
        names = [x for x in named if is_saved(f"['stacks'][{x!r}]") and named[x].ndim > 1]
        transfer = Transfer.COPY if needs_values else Transfer.NONE
        return self.with_stacks(Stacks.among(self.types, names), transfer)

    def from_portable(self, tree: PyTree) -> Self:
        opt_state = tree["opt_state"].inner_state if self.skeleton.flat_state else tree["opt_state"]
        table, run = self.table.with_arrays(tree["params"], opt_state), tree["run"]
        if token := table.restore_token():  # No first step is the same for all its workers.
            run = Lineage.of(run).branched(token, int(tree["step"])).array(tree["step"])
        residuals = {name: value for name, value in tree["residuals"].items() if value is not None}
        fields = {name: tree[name] for name in (*_SAVED_AS_THEY_ARE, "settings", "sparse")}
        keyed = frozenset(name for name, is_keyed in tree["keyed"].items() if is_keyed)
        if keyed and (own := fields["vocabularies"]):
            table, fields["vocabularies"] = after_growth(
                table, fields["model_state"], own, tree["step"]
            )
        reducer_state = residuals if isinstance(self.reducer_state, dict) else tree["kvstore"]
        return self.replace(
            **fields, table=table, reducer_state=reducer_state, run=run, keyed=keyed
        )

    def row_owners(self, tables: Collection[str]) -> dict[str, str]:
        types = self.table.types
        own = {name: path for name in by_name(types) if (path := f"['params']{name}") in tables}
        spec = self.table.policy.spec(types, own)
        state = zip(by_name(spec.state_types), spec.owners, strict=True)
        owners = {f"['opt_state']{name}": own[owner] for name, owner in state if owner in own}
        return owners | {f"['residuals'][{name!r}]": path for name, path in own.items()}

    def __repr__(self) -> str:
        progress = "consumed" if self.is_consumed else f"step={self.step}"
        return f"TrainState({progress}, params={shapes_by_name(self.types)})"

    @property
    def _custom_store(self) -> KVStoreBase | None:
        return self.reducer_state if isinstance(self.reducer_state, KVStoreBase) else None

    def _marks(self, root: str, tree: PyTree, keyed: frozenset[str] | None) -> dict[str, TableMark]:
        """For each array of a tree, a mark that says which vocabulary's table it is, if any."""
        if not self.vocabularies:
            return {}
        pairs = zip(self.vocabularies.names, self.vocabularies.records, strict=True)
        owners = {label: f"[{name!r}]" for name, record in pairs for label in record.tables}
        marks = {}
        for name, label in labels_of(root, tree).items():
            is_keyed = label in owners if keyed is None else name in keyed
            owner = f"['vocabularies']{owners.get(label, '')}" if is_keyed else None
            marks[name] = TableMark(owner)
        return marks

    def _saved_residuals(self) -> dict[str, SavedResidual]:
        """Compression's residuals as they are saved.

        Every parameter gets an entry, since a template does not yet know which have a residual.
        """
        if not isinstance(residuals := self.reducer_state, dict):
            return {}
        mesh, saved = self.step.sharding.mesh, {}  # type: ignore[attr-defined]
        for name, shape in shapes_by_name(self.types).items():
            like = jax.ShapeDtypeStruct((mesh.size, *shape), np.float32, sharding=split(mesh))
            saved[name] = SavedResidual(residuals.get(name), like, is_mean=True)
        return saved


def knowing_stacks(
    attempt: Callable[[TrainState], _Result],
    state: TrainState,
    with_stacks: Callable[[TrainState, Stacks], TrainState],
) -> _Result:
    """`attempt(state)`, tried again with each stack that it finds while it traces a step.

    `init` has seen no batch. A model without stacks pays nothing for this way of finding them.
    """
    while True:
        try:
            return attempt(state)
        except NewStacks as found:
            stacks = found.stacks
        state = with_stacks(state.newest(), stacks)
