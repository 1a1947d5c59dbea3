"""Training through a store that jaxkv knows only by its interface."""

from typing import Any

import jax

from jaxkv.optim._finite import all_finite
from jaxkv.store._base import KVStoreError
from jaxkv.train import _custom_store, _placement, _update
from jaxkv.train._batches import place_batch
from jaxkv.train._engine import Stepped
from jaxkv.train._gradients import Outcome
from jaxkv.train._on_devices import OnDevices
from jaxkv.train._state import TrainState


class ThroughCustomStore(OnDevices):
    """The engine that calls the store eagerly, between one program and the next."""

    @property
    def updates_on_store(self) -> bool:
        return bool(self._update_on_kvstore)

    def init(self, params: Any, small: dict[str, Any]) -> TrainState:
        skeleton, stored = _placement.place_or_make(params, self._shard, self.mesh, self._run)
        if self.updates_on_store:
            _custom_store.refuse_coupling(self._optimizer, stored)
        store, stored = _custom_store.broadcast(self._store, stored, self.mesh)
        opt_state = None
        if not self.updates_on_store:
            opt_state = _placement.make_opt_state(self._optimizer, stored, self.mesh, self._run)
        return self._first_state(skeleton, stored, opt_state, small).replace(kvstore=store)

    def step(self, state: TrainState, batch: Any) -> Stepped:
        batch = place_batch(batch, self.mesh)
        parts, outcome = self.programs.gradients_of_parts(state.replace(kvstore=None), batch)
        return self._exchange(state, parts, outcome)

    def apply_gradients(self, state: TrainState, parts: list[Any], divisor: Any) -> TrainState:
        return self._exchange(state, _update.divided(parts, divisor), None)[0]

    def set_params(self, state: TrainState, arrays: Any) -> TrainState:
        self._refuse_if_store_updates("set_params")
        return super().set_params(state, arrays)

    def set_learning_rate(self, state: TrainState, learning_rate: float) -> TrainState:
        self._refuse_if_store_updates("set_learning_rate")
        return super().set_learning_rate(state, learning_rate)

    def _closed(self, state: TrainState) -> TrainState:
        return state

    def _exchange(self, state: TrainState, parts: list[Any], outcome: Outcome | None) -> Stepped:
        store, state, grads = state.kvstore, state.replace(kvstore=None), None
        _custom_store.refuse_unsupported(store, parts[0])
        finite = all(map(all_finite, parts)) if outcome is None else bool(outcome.finite)
        if finite:
            store, grads = _custom_store.exchange(store, parts, self.mesh, self.updates_on_store)
        if finite and self.updates_on_store:
            weights = jax.tree.map(_custom_store.as_weight, state.stored_params, grads)
            state, grads = state.replace(stored_params=weights), None
        state, metrics = self.programs.apply_answer(state, finite, outcome, grads)
        return state.replace(kvstore=store), metrics

    def _refuse_if_store_updates(self, call: str) -> None:
        if self.updates_on_store:
            raise KVStoreError(
                f"{call} cannot reach what a custom store holds. Use update_on_kvstore=False."
            )
