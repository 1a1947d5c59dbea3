"""Planning: what is a table and where it lives, and how a `TrainState` holds that."""

import dataclasses
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import optax

from jaxkv.core import KVStoreError, by_name, is_function, types_of
from jaxkv.distributed import meshes, split, type_signature
from jaxkv.distributed.reducers import CustomStoreReducer, MeshReducer, StepReducer
from jaxkv.sparse import is_row_sparse
from jaxkv.store import KVStore, settings_of
from jaxkv.store.servers import AsyncGroup, RemoteTable
from jaxkv.tables import Policy, Table
from jaxkv.tables.mesh import Layouts, MeshTable, is_shards, placement, table_types, whole
from jaxkv.tables.offload import Folder, Host, OffloadedTable, Shared, host_mesh

from ._state import Progress, Skeleton, TrainState
from ._store_choice import is_custom
from ._workers import Workers
from .runs import Settings

_opening_folder = threading.Lock()


@dataclasses.dataclass
class Planner:
    """Makes a first state, and corrects it once the kinds of the gradients are known.

    `init` sees no batch. So every leaf that may be a table starts out laid out as one, with
    `update_on_kvstore=None` the weights start in the store, and compression has no residuals.
    """

    optimizer: optax.GradientTransformation
    store: Any
    update_on_kvstore: bool | None
    layouts: Layouts
    workers: Workers
    reducer: StepReducer
    offload: bool | Path = False

    def __post_init__(self) -> None:
        store, choice = self.store, self.update_on_kvstore
        self._mesh, self._is_custom = self.workers.mesh, is_custom(store)
        self.has_servers = isinstance(self.workers.group, AsyncGroup)
        self.updates_on_store = isinstance(store, KVStore) if choice is None else bool(choice)
        # A custom store that updates answers with new weights, which replace the old ones.
        self._policy = Policy() if self._is_custom and choice else Policy(self.optimizer)
        self._gradients: dict[Hashable, Any] = {}
        self._shared = Shared(self._policy, self._mesh)
        self._folder: Any = lambda: None  # Only states keep it, and with it the folder's lock.

    def first_state(self, params: Any, small: dict[str, Any]) -> TrainState:
        """`params` may also be a function that makes them, or a `Table` that holds them."""
        skeleton, types, source = self._described(params)
        table, store = source, self.store
        if self.offload:
            host = self._host()
            arrays = host.first_arrays(types, source, is_function(params), self._policy)
            table = OffloadedTable(*arrays, host, self._shared)
        elif not isinstance(source, Table):
            make = self._remote_table if self.has_servers else self._mesh_table
            table, store = make(types, source, is_function(params))
        state = self._first(table, store, skeleton, self._placed(small, meshes.copy_to_all))
        # Until the copies are done, they may still be reading the caller's host arrays.
        return jax.block_until_ready(state)

    def template(self, params: Any, small: dict[str, Any]) -> TrainState:
        """The same of abstract arrays, for tables that are on the mesh."""
        skeleton, types, _ = self._described(params)
        if self.offload:
            host = self._host()
            table: Table = OffloadedTable(*host.template(types, self._policy), host, self._shared)
        else:
            table = MeshTable(*self.layouts.plan(types, self._policy), self._policy, self._mesh)
        small = jax.eval_shape(meshes.fresh_copies, small)
        small = self._placed(small, _abstract_on)
        return self._first(table, self.store, skeleton, small)

    def planned(self, state: TrainState, find: Any, given: Any) -> tuple[Table, Progress]:
        """As `unpacked`, laid out for the gradients of `find(table, progress, given)`.

        `state` stays valid, and may be abstract. The gradients are traced once for each kind of
        `given`, and not at all if there is nothing to decide.
        """
        table, progress = self.unpacked(state)
        if isinstance(table, OffloadedTable) and state.awaits_gradient:
            return table.planned(find(table, progress, given)), progress
        if not isinstance(table, MeshTable):
            _check_optimizer(table.policy, self._policy)
            return table, progress
        may_leave = self.update_on_kvstore is None and self.updates_on_store
        if not (may_leave or state.awaits_gradient or self.reducer.compression):
            return table, progress
        shapes = [leaf.shape for leaf in jax.tree.leaves(table.params, is_shards)]
        key = state.skeleton.structure, *shapes, jax.tree.structure(given)
        if key not in self._gradients:
            self._gradients[key] = find(table, progress, given)
        grads = self._gradients[key]
        dense = {name: grad for name, grad in grads.items() if not is_row_sparse(grad)}
        if may_leave and len(dense) < len(grads):
            self.updates_on_store = False
        if state.awaits_gradient:  # A leaf with no gradient stays as it is.
            arrays = self.layouts.corrected(table.arrays(), dense)
            if not state.is_abstract:
                arrays = placement.moved(table.arrays(), arrays, self._mesh, self.workers.run)
            table = table.with_arrays(*arrays)
        if isinstance(self.reducer, MeshReducer):
            progress = progress._replace(reducer_state=self._residuals(self.reducer, state, dense))
        return table, progress

    def unpacked(self, state: TrainState) -> tuple[Table, Progress]:
        """What a step takes."""
        state = state.opened()
        if state.host:
            table: Any = OffloadedTable(
                state.stored_params, state.stored_opt_state, state.host, self._shared
            )
        elif not isinstance(table := state.stored_params, Table):
            table = MeshTable(table, state.stored_opt_state, self._policy, self._mesh)
        small = state.step, state.model_state, state.loss_scale, state.key, state.skeleton
        carried = state.kvstore if self._is_custom else state.residuals
        return table, Progress(*small, carried, state.vocabularies)

    def repacked(
        self, old: TrainState, table: Table, progress: Progress, is_planned: bool = False
    ) -> TrainState:
        """The inverse of `unpacked`, for the successor of `old`."""
        home = old.kvstore if self.has_servers else self.store if self.updates_on_store else None
        awaits = old.awaits_gradient and not is_planned
        state = self._packed(table, progress, awaits, home, old.keyed, old.run, old.settings)
        return state.succeeding(old.succession) if state.step is old.step else state

    def _host(self) -> Host:
        if not isinstance(self.offload, Path):
            return Host(None)
        with _opening_folder:  # A second `Folder` would be refused as another run's.
            folder = self._folder() or Folder(self.offload)
            self._folder = weakref.ref(folder)
        return Host(folder)

    def _placed(self, small: dict[str, Any], place: Any) -> dict[str, Any]:
        """A vocabulary lives where its tables do."""
        own = (
            place(small["vocabularies"], host_mesh() if self.offload else self._mesh)
            if small["vocabularies"]
            else None
        )
        return place(small | {"vocabularies": None}, self._mesh) | {"vocabularies": own}  # type: ignore[no-any-return]

    def _described(self, params: Any) -> tuple[Skeleton, Any, Any]:
        skeleton, types, source = _described(params)
        names = list(by_name(types))
        if unknown := [name for name in self.reducer.uncompressed if name not in names]:
            raise KVStoreError(
                f"Compression excludes {unknown}, but the parameters are named {names}."
            )
        return skeleton, types, source

    def _first(self, table: Table, store: Any, skeleton: Skeleton, small: Any) -> TrainState:
        residuals: Any = None if self.reducer.compression is None else {}
        carried = store if self._is_custom else residuals
        run, checksums = small.pop("run"), Settings(table).checksums
        progress = Progress(**small, skeleton=skeleton, reducer_state=carried)
        awaits = isinstance(table, MeshTable) and self.layouts.are_open(table.params)
        awaits |= isinstance(table, OffloadedTable)
        home = None if self.update_on_kvstore is False else self.store
        place = meshes.copy_to_all if isinstance(run, jax.Array) else _abstract_on
        settings = None if checksums is None else place(checksums, self._mesh)
        return self._packed(table, progress, awaits, home, frozenset(), run, settings)

    def _residuals(self, reducer: MeshReducer, state: TrainState, dense: dict[str, Any]) -> Any:
        if not state.is_abstract:
            return reducer.with_residuals(state.residuals, dense)
        types = jax.eval_shape(reducer.with_residuals, state.residuals, dense)
        return jax.tree.map(lambda like: like.update(sharding=split(self._mesh)), types)

    def _packed(
        self, table: Table, progress: Progress, awaits: bool, home: Any, *kept: Any
    ) -> TrainState:
        step, model_state, loss_scale, key, skeleton, carried, vocabularies = progress
        store, residuals = (carried, None) if self._is_custom else (None, carried)
        is_open, host = isinstance(table, MeshTable | OffloadedTable), getattr(table, "host", None)
        params, opt_state = table.arrays() if is_open else (table, None)
        rest = key, params, opt_state, residuals, skeleton, awaits, vocabularies, host
        return TrainState(step, model_state, loss_scale, store, *rest, *kept).moved_into(home)

    def _mesh_table(self, types: Any, source: Any, is_made: bool) -> tuple[Table, Any]:
        mesh, run, store = self._mesh, self.workers.run, self.store
        plan, state_plan = self.layouts.plan(types, self._policy)
        if is_made:
            params = placement.make_params(source, plan, mesh, run)
        else:
            params = placement.place_params(source, plan, mesh)
        if isinstance(self.reducer, CustomStoreReducer):
            store, params = self.reducer.broadcast(store, params, self.optimizer)
        opt_state = placement.make_opt_state(self._policy, params, state_plan, mesh, run)
        return MeshTable(params, opt_state, self._policy, mesh), store

    def _remote_table(self, types: Any, source: Any, is_made: bool) -> tuple[Table, Any]:
        policy, group = settings_of(self.store).policy, self.workers.group
        assert isinstance(group, AsyncGroup)
        table = RemoteTable(group, types, policy)
        signature = type_signature("params", types) | policy.signature
        group.once("init", signature, lambda: table.create(source, is_made))
        return table, self.store


def _abstract_on(tree: Any, mesh: Any) -> Any:
    return jax.tree.map(lambda leaf: whole(leaf, mesh), tree)


def _check_optimizer(*policies: Policy) -> None:
    held, own = (policy.signature["the optimizer"] for policy in policies)
    if held != own:
        remedy = "To change it, start again with `trainer.init(trainer.params(state))`."
        raise ValueError(f"This state's table runs {held}, not the trainer's {own}. {remedy}")


def _described(params: Any) -> tuple[Skeleton, Any, Any]:
    """The skeleton, the arrays' types, and the arrays or what gives them."""
    if isinstance(params, Table):
        leaves, structure = jax.tree.flatten(params.types)
        return Skeleton(structure, (None,) * len(leaves)), params.types, params
    if not is_function(params):
        skeleton, given = Skeleton.strip(params)
        return skeleton, types_of(given), given
    make = jax.jit(lambda: Skeleton.strip(params()))  # Traced once, for its shapes and its values.
    skeleton, types = jax.eval_shape(make)
    return skeleton, table_types(types), lambda: make()[1]
