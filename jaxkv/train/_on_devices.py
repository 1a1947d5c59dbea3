"""Training on the devices of a mesh, with every step one compiled program."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxkv.optim._catch_up import lags
from jaxkv.optim._rates import with_learning_rate
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.store._layout import replicated
from jaxkv.train import _placement
from jaxkv.train._batches import place_batch
from jaxkv.train._engine import Engine, Stepped
from jaxkv.train._given_gradients import stack_on_devices
from jaxkv.train._gradients import Objective
from jaxkv.train._programs import Programs
from jaxkv.train._state import Skeleton, TrainState, shapes_by_name
from jaxkv.train._store_choice import check_excluded, compression_of

_CPU_STEPS_IN_FLIGHT = 2


class OnDevices(Engine):
    """The engine for no store, and for a built-in one, whose work is part of the program."""

    def __init__(
        self,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        store: Any,
        update_on_kvstore: bool | None,
        shard: Any,
    ) -> None:
        self.mesh, self._objective, self._optimizer = objective.mesh, objective, optimizer
        self._store, self._update_on_kvstore, self._shard = store, update_on_kvstore, shard
        self._compression, self._uncompressed = compression_of(store)
        self.programs = Programs(objective, optimizer, self._compression, self._uncompressed)
        self._shares_threads = self.mesh.size > 1 and self.mesh.devices.flat[0].platform == "cpu"
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    @property
    def updates_on_store(self) -> bool:
        if self._update_on_kvstore is None:
            return not self.programs.met_sparse
        return self._update_on_kvstore

    def init(self, params: Any, small: dict[str, Any]) -> TrainState:
        skeleton, stored = _placement.place_or_make(params, self._shard, self.mesh, self._run)
        check_excluded(self._uncompressed, shapes_by_name(stored))
        opt_state = _placement.make_opt_state(self._optimizer, stored, self.mesh, self._run)
        return self._closed(self._first_state(skeleton, stored, opt_state, small))

    def step(self, state: TrainState, batch: Any) -> Stepped:
        return self._step_on_placed(state.opened(), place_batch(batch, self.mesh))

    def apply_gradients(self, state: TrainState, parts: list[Any], divisor: Any) -> TrainState:
        state = state.opened()
        if state.awaits_gradient:
            state = self._with_only_tables_sharded(state, parts[0])
        program, grads = self._reduction_of(parts)
        state = self._run(program, state, divisor, grads)
        if self._shares_threads:  # As in `_step_on_placed`; the next call donates all there is.
            state.step.block_until_ready()
        return self._closed(state)

    def apply(self, fn: Callable[[Any, Any], Any], state: TrainState, batch: Any) -> Any:
        return self._apply_to_placed(fn, state, place_batch(batch, self.mesh))

    def params(self, state: TrainState) -> Any:
        state = _readable(state)
        stored = state.stored_params
        if state.stored_opt_state is not None:
            stored = self.programs.current_params(state)
        return _placement.whole_copies(stored, self.mesh)

    def set_params(self, state: TrainState, arrays: Any) -> TrainState:
        state = state.opened()
        stored = _placement.place_like(arrays, state.stored_params, self.mesh)
        if lags(state.stored_opt_state):  # The new weights owe none of the old ones' steps.
            state = state.replace(stored_opt_state=self.programs.settled(_readable(state))[1])
        return self._closed(state.replace(stored_params=jax.block_until_ready(stored)))

    def set_learning_rate(self, state: TrainState, learning_rate: float) -> TrainState:
        state = state.opened()
        opt_state = with_learning_rate(state.stored_opt_state, learning_rate)
        return self._closed(state.replace(stored_opt_state=opt_state))

    def _run(self, program: Any, *arguments: Any) -> Any:
        """Runs a program that may hold collectives."""
        return program(*arguments)

    def _first_state(
        self, skeleton: Skeleton, stored: Any, opt_state: Any, small: dict[str, Any]
    ) -> TrainState:
        state = TrainState(
            **_placement.copy_to_all(small, self.mesh),
            kvstore=None,
            stored_params=stored,
            stored_opt_state=opt_state,
            residuals=None if self._compression is None else {},
            skeleton=skeleton,
            awaits_gradient=self._shard is True and self.mesh.size > 1,
        )
        # Until the copies are done, they may still be reading the caller's host arrays.
        return jax.block_until_ready(state)

    def _step_on_placed(self, state: TrainState, batch: Any) -> Stepped:
        if state.awaits_gradient:
            grads, _ = jax.eval_shape(self._objective.of_whole_batch, state, batch)
            state = self._with_only_tables_sharded(state, grads)
        # CPU devices share a pool of threads. With many steps queued, those that wait for their
        # turn can fill it, and the collectives of an earlier step then never finish.
        if len(self._in_flight) >= _CPU_STEPS_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        state, metrics = self._run(self.programs.step, state, batch)
        if self._shares_threads:
            self._in_flight.append(metrics["skipped"])
        return self._closed(state), metrics

    def _apply_to_placed(self, fn: Callable[[Any, Any], Any], state: TrainState, batch: Any) -> Any:
        return self._run(self.programs.call, jax.tree_util.Partial(fn), _readable(state), batch)

    def _reduction_of(self, parts: list[Any]) -> tuple[Any, Any]:
        """The program that steps on given gradients, and those gradients as it takes them."""
        is_reduced = len(parts) > 1 if self.mesh.size > 1 else self._compression is not None
        if is_reduced:
            return self.programs.apply_stacked, stack_on_devices(parts, self.mesh)
        return self.programs.apply_sum, jax.device_put(parts, replicated(self.mesh))

    def _closed(self, state: TrainState) -> TrainState:
        in_store = self._store is not None and self.updates_on_store
        return state.moved_into(self._store) if in_store else state

    def _with_only_tables_sharded(self, state: TrainState, grads: Any) -> TrainState:
        named = jax.tree.leaves_with_path(grads, is_row_sparse)  # None decides nothing.
        dense = {jax.tree_util.keystr(path) for path, grad in named if not is_row_sparse(grad)}
        return _placement.unshard(state, dense, self.mesh).replace(awaits_gradient=False)


def _readable(state: TrainState) -> TrainState:
    """No more of a state than reading its weights takes."""
    state = state.opened().replace(kvstore=None, residuals=None)
    return state if lags(state.stored_opt_state) else state.replace(stored_opt_state=None)
