"""Planning: what is a table and where it lives, and how a `TrainState` holds that."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import optax

from jaxkv.common import KVStoreError, by_name, is_function, types_of
from jaxkv.distributed import meshes, type_signature
from jaxkv.reducers import CustomStoreReducer, MeshReducer, StepReducer, refuse_coupling
from jaxkv.servers import AsyncGroup, RemoteTable
from jaxkv.sparse import is_row_sparse
from jaxkv.store import KVStore, held_by, holding, settings_of
from jaxkv.tables import MeshTable, Policy, Table, placement, table_types

from ._state import Progress, Skeleton, TrainState
from ._store_choice import is_custom
from ._workers import Workers


class Planner:
    """Makes a first state, and corrects it once the kinds of the gradients are known.

    `init` sees no batch. So with `shard=True` every leaf starts out split, with
    `update_on_kvstore=None` the weights start in the store, and compression has no residuals.

    Attributes:
        updates_on_store: What `Trainer.update_on_kvstore` reports, if there is a store.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        store: Any,
        update_on_kvstore: bool | None,
        shard: Any,
        workers: Workers,
        reducer: StepReducer,
    ) -> None:
        self._store, self._shard, self._workers, self._reducer = store, shard, workers, reducer
        self._mesh, self._is_custom = workers.mesh, is_custom(store)
        self._is_remote = isinstance(workers.group, AsyncGroup)
        is_built_in = isinstance(store, KVStore)
        self.updates_on_store = (
            is_built_in if update_on_kvstore is None else bool(update_on_kvstore)
        )
        self._first_home = store if is_built_in and self.updates_on_store else None
        self._leaves_store_if_sparse = update_on_kvstore is None and not self._is_remote
        # Such a store answers with new weights, which replace the old ones.
        self._policy = Policy() if self._is_custom and update_on_kvstore else Policy(optimizer)
        self._optimizer = optimizer
        self._gradients: dict[Hashable, dict[str, Any]] = {}

    def first_state(self, params: Any, small: dict[str, Any]) -> TrainState:
        """`params` may also be a function that makes them, or a `Table` that holds them."""
        skeleton, types, source = _described(params)
        names = list(by_name(types))
        if unknown := [name for name in self._reducer.uncompressed if name not in names]:
            raise KVStoreError(
                f"Compression excludes {unknown}, but the parameters are named {names}."
            )
        reducer_state: Any = None if self._reducer.compression is None else {}
        if isinstance(source, Table):
            table = source
        elif self._is_remote:
            table = self._remote_table(types, source, is_function(params))
        else:
            table, reducer_state = self._mesh_table(
                types, source, is_function(params), reducer_state
            )
        progress = Progress(**meshes.copy_to_all(small, self._mesh), skeleton=skeleton)
        awaits_gradient = self._shard is True and self._mesh.size > 1
        state = self._packed(table, progress, reducer_state, awaits_gradient, self._first_home)
        # Until the copies are done, they may still be reading the caller's host arrays.
        return jax.block_until_ready(state)

    def planned(self, state: TrainState, find: Callable[[], Any], batch: Any = None) -> TrainState:
        """`state`, laid out for the gradients that `find` gives. It is called only if they matter.

        Args:
            state: A state, which stays valid.
            find: Returns a tree of gradients, or of their types.
            batch: If finding them takes a trace, the batch. Later ones like it take none.
        """
        may_leave = self._leaves_store_if_sparse and type(state.kvstore) is KVStore
        if not (state.awaits_gradient or may_leave or state.residuals is not None):
            return state
        grads = (
            by_name(find(), is_row_sparse) if batch is None else self._traced(state, find, batch)
        )
        dense = {name: grad for name, grad in grads.items() if not is_row_sparse(grad)}
        table, progress, reducer_state = self.unpacked(state)
        if state.awaits_gradient and isinstance(table, MeshTable):  # No gradient decides nothing.
            table = table.with_arrays(
                *placement.unshard(table.arrays(), dense, self._mesh, self._workers.run)
            )
        if isinstance(self._reducer, MeshReducer):
            reducer_state = self._reducer.with_residuals(reducer_state, dense)
        home = self._home(state)
        if may_leave and len(dense) < len(grads):
            self.updates_on_store, home = False, None
        return self._packed(table, progress, reducer_state, False, home)

    def unpacked(self, state: TrainState) -> tuple[Table, Progress, Any]:
        """The table, the progress and the reducer's state, which are what a step takes."""
        params, opt_state = state.stored_params, state.stored_opt_state
        if type(state.kvstore) is KVStore:
            params, opt_state = held_by(state.kvstore)
        is_table = isinstance(params, Table)
        return (
            params if is_table else MeshTable(params, opt_state, self._policy, self._mesh),
            Progress(state.step, state.model_state, state.loss_scale, state.key, state.skeleton),
            state.kvstore if self._is_custom else state.residuals,
        )

    def repacked(
        self, old: TrainState, table: Table, progress: Progress, reducer_state: Any
    ) -> Any:
        """The inverse of `unpacked`, for the successor of `old`."""
        return self._packed(table, progress, reducer_state, old.awaits_gradient, self._home(old))

    def _home(self, state: TrainState) -> KVStore | None:
        """The store in which the weights stay, if any."""
        follows_state = self._leaves_store_if_sparse or self._is_remote
        return state.kvstore if follows_state and self._first_home else self._first_home

    def _packed(
        self,
        table: Table,
        progress: Progress,
        reducer_state: Any,
        awaits: bool,
        home: KVStore | None,
    ) -> TrainState:
        arrays: tuple[Any, Any] = table.arrays() if isinstance(table, MeshTable) else (table, None)
        store, residuals = (reducer_state, None) if self._is_custom else (None, reducer_state)
        if home is not None:
            store, arrays = holding(home, *arrays), (None, None)
        step, model_state, loss_scale, key, skeleton = progress
        return TrainState(
            step, model_state, loss_scale, store, key, *arrays, residuals, skeleton, awaits
        )

    def _traced(self, state: TrainState, find: Callable[[], Any], batch: Any) -> dict[str, Any]:
        shapes = tuple(state._shapes().values())
        key = state.skeleton.structure, shapes, jax.tree.structure(batch)
        if key not in self._gradients:
            self._gradients[key] = by_name(find(), is_row_sparse)
        return self._gradients[key]

    def _mesh_table(self, types: Any, source: Any, is_made: bool, reducer_state: Any) -> Any:
        mesh, run, reducer = self._mesh, self._workers.run, self._reducer
        plan = placement.plan_params(types, self._shard, mesh)
        params = (
            placement.make_params(source, plan, mesh, run)
            if is_made
            else placement.place_params(source, plan, mesh)
        )
        if isinstance(reducer, CustomStoreReducer):
            if reducer.updates_weights:
                refuse_coupling(self._optimizer, params)
            reducer_state, params = reducer.broadcast(self._store, params)
        opt_state = placement.make_opt_state(self._policy, params, mesh, run)
        return MeshTable(params, opt_state, self._policy, mesh), reducer_state

    def _remote_table(self, types: Any, source: Any, is_made: bool) -> RemoteTable:
        group, policy = self._workers.group, settings_of(self._store).policy
        assert isinstance(group, AsyncGroup)
        table = RemoteTable(group, types, policy)
        signature = type_signature("params", types) | policy.signature
        group.once("init", signature, lambda: table.create(source, is_made))
        return table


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
