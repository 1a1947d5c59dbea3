"""Planning: what is a table and where it lives."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxkv.core import KVStoreError, PyTree, by_name, is_function, types_of
from jaxkv.distributed import meshes, split, type_signature
from jaxkv.distributed.reducers import CustomStoreReducer, MeshReducer, StepReducer
from jaxkv.sparse import is_row_sparse
from jaxkv.store import KVStore, settings_of
from jaxkv.store.servers import AsyncGroup, RemoteTable
from jaxkv.tables import Policy, Runtime, Table
from jaxkv.tables.mesh import Layouts, MeshTable, placement, table_types, whole
from jaxkv.tables.offload import Folder, Host, OffloadedTable, host_mesh

from ._store_choice import is_custom
from ._workers import Workers
from .state import InjectedSettings, Progress, Skeleton, Succession, TrainState

GradientTypes = Callable[[Table, Progress, PyTree], dict[str, Any]]
"""Gives by name the types of the gradients of a step on a batch or on `Parts`."""

_opening_folder = threading.Lock()


@dataclasses.dataclass
class Planner:
    """Makes a first state, and corrects it once the kinds of the gradients are known.

    `init` sees no batch. So every leaf that may be a table starts out laid out as one, with
    `update_on_kvstore=None` the weights start in the store, and compression has no residuals.
    """

    optimizer: optax.GradientTransformation
    store: Any  # A `KVStoreBase`, or None.
    update_on_kvstore: bool | None
    layouts: Layouts
    workers: Workers
    reducer: StepReducer
    offload: bool | Path = False
    cache: float | None = None

    def __post_init__(self) -> None:
        store, choice = self.store, self.update_on_kvstore
        self._mesh, self._is_custom = self.workers.mesh, is_custom(store)
        self._devices = set(self._mesh.devices.flat)
        self.has_servers = isinstance(self.workers.group, AsyncGroup)
        self.updates_on_store = isinstance(store, KVStore) if choice is None else bool(choice)
        # A custom store that updates answers with new weights, which replace the old ones.
        self._policy = Policy() if self._is_custom and choice else Policy(self.optimizer)
        self.runtime = Runtime(self._policy, self._mesh, self.cache)
        self._store_settings = settings_of(store) if type(store) is KVStore else None
        self._gradients: dict[Hashable, dict[str, Any]] = {}
        self._folder: Any = lambda: None  # Only states keep it, and with it the folder's lock.

    def first_state(
        self, params: PyTree, small: dict[str, PyTree], succession: Succession
    ) -> TrainState:
        """The state for `init`. `params` may be a function that makes them, or a `Table`."""
        skeleton, types, source = self._described(params)
        store, is_made, awaits = self.store, is_function(params), bool(self.offload)
        if self.offload:
            host = self._host()
            arrays = host.first_arrays(types, source, is_made, self._policy)
            table: Table = OffloadedTable(*arrays, host, self.runtime)
        elif isinstance(source, Table):
            table = source
        elif self.has_servers:
            table = self._remote_table(types, source, is_made)
        else:
            table, store = self._mesh_table(types, source, is_made)
            awaits = self.layouts.are_open(table.arrays()[0])
        state = self._first(table, store, skeleton, small, meshes.copy_to_all)
        # Until the copies are done, they may still be reading the caller's host arrays.
        return jax.block_until_ready(state.replace(awaits_gradient=awaits, succession=succession))

    def template(self, params: PyTree, small: dict[str, PyTree]) -> TrainState:
        """`first_state` with abstract arrays, for tables that are on the mesh or offloaded."""
        skeleton, types, _ = self._described(params)
        if self.offload:
            host = self._host()
            table: Table = OffloadedTable(*host.template(types, self._policy), host, self.runtime)
        else:
            table = MeshTable(*self.layouts.plan(types, self._policy), self._policy, self._mesh)
        small = jax.eval_shape(meshes.fresh_copies, small)
        state = self._first(table, self.store, skeleton, small, _abstract_on)
        awaits = bool(self.offload) or self.layouts.are_open(table.arrays()[0])
        return state.replace(awaits_gradient=awaits)

    def bound(self, state: TrainState) -> TrainState:
        """The state with its table bound to this trainer. Refuses one that is kept elsewhere."""
        is_on_servers = bool(state.store_settings and state.store_settings.servers)
        if (
            is_on_servers != self.has_servers
            or state.table.is_offloaded != bool(self.offload)
            or getattr(state.step.sharding, "device_set", None) != self._devices
        ):
            raise ValueError(
                "This state is on other devices than the trainer. Move it with `jaxkv.save`, and "
                "`jaxkv.restore` with this trainer's `template`."
            )
        if state.table.policy is self._policy:
            return state
        table = state.table.bound(self.runtime)
        return state if table is state.table else state.replace(table=table)

    def planned(self, state: TrainState, find: GradientTypes, given: PyTree) -> TrainState:
        """The state laid out for the gradients of a step on `given`, a batch or `Parts`.

        `state` stays valid, and may be abstract. The gradients are traced once for each kind of
        `given`, and not at all if there is nothing to decide.
        """
        if state.table.policy is not self._policy:
            _check_optimizer(state.table.policy, self._policy)
        if self.has_servers:
            return state
        may_leave_store = self.update_on_kvstore is None and self.updates_on_store
        changes: dict[str, Any] = {}
        if may_leave_store or state.awaits_gradient or self.reducer.compression:
            grads = self._gradient_types(state, find, given)
            if may_leave_store and any(map(is_row_sparse, grads.values())):
                self.updates_on_store = False
            if state.awaits_gradient:
                own = jax.eval_shape(state.skeleton.for_table, grads)
                table = state.table.planned(own, self.layouts.corrected, self.workers.run)
                changes |= {"table": table, "awaits_gradient": False}
            if self.reducer.compression:
                changes["reducer_state"] = self._residuals(state, grads)
        store_settings = self._store_settings if self.updates_on_store else None
        if state.store_settings is not store_settings:
            changes["store_settings"] = store_settings
        return state.replace(**changes) if changes else state

    def _gradient_types(
        self, state: TrainState, find: GradientTypes, given: PyTree
    ) -> dict[str, Any]:
        model = state.skeleton.structure, state.skeleton.stacks.shapes, *state.table.shapes()
        key = *model, jax.tree.structure(given)
        if key not in self._gradients:
            self._gradients[key] = find(state.table, state.progress, given)
        return self._gradients[key]

    def _host(self) -> Host:
        if not isinstance(self.offload, Path):
            return Host(None)
        with _opening_folder:  # A second `Folder` would be refused as another run's.
            folder = self._folder() or Folder(self.offload)
            self._folder = weakref.ref(folder)
        return Host(folder)

    def _placed(
        self, small: dict[str, PyTree], place: Callable[[PyTree, Mesh], PyTree]
    ) -> dict[str, PyTree]:
        """Puts the small values on the mesh, but offloaded tables' vocabularies on the host."""
        own = (
            place(small["vocabularies"], host_mesh() if self.offload else self._mesh)
            if small["vocabularies"]
            else None
        )
        return place(small | {"vocabularies": None}, self._mesh) | {"vocabularies": own}

    def _described(self, params: PyTree) -> tuple[Skeleton, PyTree, Any]:
        skeleton, types, source = _described(params)
        names = list(by_name(types))
        if unknown := [name for name in self.reducer.uncompressed if name not in names]:
            raise KVStoreError(
                f"Compression excludes {unknown}, but the parameters are named {names}."
            )
        return skeleton, types, source

    def _first(
        self,
        table: Table,
        store: Any,
        skeleton: Skeleton,
        small: dict[str, PyTree],
        place: Callable[[PyTree, Mesh], PyTree],
    ) -> TrainState:
        """`place(tree, mesh)` puts the `small` values on the devices, or says where they go."""
        residuals: Any = None if self.reducer.compression is None else {}
        checksums = InjectedSettings(table).checksums
        return TrainState(
            table=table,
            skeleton=skeleton,
            reducer_state=store if self._is_custom else residuals,
            settings=None if checksums is None else place(checksums, self._mesh),
            store_settings=None if self.update_on_kvstore is False else self._store_settings,
            **self._placed(small, place),
        )

    def _residuals(self, state: TrainState, grads: dict[str, Any]) -> Any:
        assert isinstance(self.reducer, MeshReducer)  # A custom store does not compress.
        held = state.reducer_state if isinstance(state.reducer_state, dict) else None
        if not state.is_abstract:
            return self.reducer.with_residuals(held, grads)
        types = jax.eval_shape(self.reducer.with_residuals, held, grads)
        return jax.tree.map(lambda like: like.update(sharding=split(self._mesh)), types)

    def _mesh_table(self, types: PyTree, source: Any, is_made: bool) -> tuple[Table, Any]:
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

    def _remote_table(self, types: PyTree, source: Any, is_made: bool) -> Table:
        policy, group = settings_of(self.store).policy, self.workers.group
        assert isinstance(group, AsyncGroup)
        table = RemoteTable(group, types, policy)
        signature = type_signature("params", types) | policy.signature
        group.once("init", signature, lambda: table.create(source, is_made))
        return table


def _abstract_on(tree: PyTree, mesh: Mesh) -> PyTree:
    return jax.tree.map(lambda leaf: whole(leaf, mesh), tree)


def _check_optimizer(*policies: Policy) -> None:
    held, own = (policy.signature["the optimizer"] for policy in policies)
    if held != own:
        remedy = "To change it, start again with `trainer.init(trainer.params(state))`."
        raise ValueError(f"This state's table runs {held}, not the trainer's {own}. {remedy}")


def _described(params: PyTree) -> tuple[Skeleton, PyTree, Any]:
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
