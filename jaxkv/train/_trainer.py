"""The same training program on one device or many."""

import collections
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxkv.optim._current import lags
from jaxkv.optim._finite import all_finite
from jaxkv.optim._loss_scale import DynamicLossScale
from jaxkv.optim._rates import with_learning_rate
from jaxkv.optim._settings import POSITIVE, check_number
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.store._base import KVStoreBase, KVStoreError
from jaxkv.store._layout import replicated
from jaxkv.train import _custom_store, _fit, _placement, _update
from jaxkv.train._batches import place_batch
from jaxkv.train._given_gradients import as_parts, stack_on_devices
from jaxkv.train._gradients import Objective, Outcome
from jaxkv.train._programs import Programs
from jaxkv.train._state import Skeleton, TrainState, shapes_by_name
from jaxkv.train._store_choice import check_excluded, choose_store, compression_of, is_custom

_CPU_STEPS_IN_FLIGHT = 2


class Trainer:
    """Trains `loss_fn(params, batch)` on any number of devices, with the result of one.

    The loss sees the whole batch. Only with compression or a custom store does it see one
    device's part, and those gradients are averaged. A step whose loss or gradient is not finite
    changes nothing but a dynamic loss scale and the random key.

    Args:
        loss_fn: Returns the loss, or with `has_aux` a pair of it and a dict of further metrics.
            None suits a trainer that is only given gradients.
        optimizer: Any optax transformation that suits the gradients.
        kvstore: `"local"`, `"device"`, a store with no keys, or None. On one device, a store
            given by name is not created.
        update_on_kvstore: Whether the store holds the weights and the optimizer, or only reduces.
            None means True for a built-in store until a gradient is sparse, and otherwise False.
        devices: The devices to use; all local ones by default.
        shard: True splits each table that has a sparse gradient, and its optimizer state, over
            the devices by rows. A pytree prefix of booleans picks the tables.
        sparse: As in `jaxkv.grad`.
        has_aux: Whether `loss_fn` also returns a dict.
        loss_scale: The loss scale to start from, for float16.

    Examples:
        >>> import jaxkv
        >>> trainer = Trainer(lambda table, ids: table[ids].sum(), jaxkv.sgd(1.0))
        >>> state, metrics = trainer.step(trainer.init(np.zeros(3)), np.array([0, 2, 2]))
        >>> trainer.params(state).tolist()
        [-1.0, 0.0, -2.0]
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any] | None,
        optimizer: optax.GradientTransformation,
        kvstore: str | KVStoreBase | None = "device",
        update_on_kvstore: bool | None = None,
        devices: Sequence[jax.Device] | None = None,
        shard: Any = False,
        sparse: Any = "auto",
        has_aux: bool = False,
        *,
        loss_scale: DynamicLossScale | None = None,
    ) -> None:
        if not (loss_fn is None or callable(loss_fn)):
            raise TypeError(f"loss_fn must be a function of (params, batch), but got {loss_fn!r}.")
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(f"optimizer must be like `jaxkv.adam(1e-3)`, but got {optimizer!r}.")
        if not isinstance(loss_scale, DynamicLossScale | None):
            raise TypeError(f"loss_scale must be a jaxkv.DynamicLossScale, but got {loss_scale!r}.")
        self._mesh = _mesh_of(jax.local_devices() if devices is None else devices)
        self._devices = set(self._mesh.devices.flat)
        self._shares_threads = self._mesh.size > 1 and self._mesh.devices.flat[0].platform == "cpu"
        self._in_flight: collections.deque[jax.Array] = collections.deque()
        self._optimizer, self._shard, self._loss_scale = optimizer, shard, loss_scale
        is_sharded = any(jax.tree.leaves(shard))
        self._store = choose_store(
            kvstore, update_on_kvstore, self._mesh.size, optimizer, is_sharded
        )
        self._is_custom, self._update_on_kvstore = is_custom(self._store), update_on_kvstore
        self._compression, self._uncompressed = compression_of(self._store)
        self._objective = Objective(loss_fn, has_aux, sparse, self._mesh)
        self._programs = Programs(self._objective, optimizer, self._compression, self._uncompressed)

    @property
    def kvstore(self) -> KVStoreBase | None:
        """The store that `init` starts from, or None if there is none."""
        return self._store

    @property
    def update_on_kvstore(self) -> bool | None:
        """Whether the store holds the weights and the optimizer, or None if there is no store."""
        if self._store is None:
            return None
        if self._update_on_kvstore is None:
            return not (self._is_custom or self._programs.met_sparse)
        return self._update_on_kvstore

    def init(
        self, params: Any, *, key: jax.Array | None = None, model_state: Any = None
    ) -> TrainState:
        """Returns the first state. The arguments are copied, and stay valid.

        Args:
            params: The parameters, or a function of no arguments that makes them. The function
                is compiled, so that a sharded table is never whole on one device.
            key: If given, `loss_fn` is called with a fresh `key=` at each step.
            model_state: If given, `loss_fn` is called with `model_state=`, and returns the next
                one under that name in its dict.
        """
        _check_key(key)
        skeleton, stored = _placement.place_or_make(params, self._shard, self._mesh)
        check_excluded(self._uncompressed, shapes_by_name(stored))
        store = None
        if self._store is not None and self._is_custom:
            if self.update_on_kvstore:
                _custom_store.refuse_coupling(self._optimizer, stored)
            store, stored = _custom_store.broadcast(self._store, stored, self._mesh)
        opt_state = None
        if not (self._is_custom and self.update_on_kvstore):
            opt_state = _placement.make_opt_state(self._optimizer, stored, self._mesh)
        small = {
            "step": np.int32(0),
            "model_state": model_state,
            "key": key,
            "loss_scale": self._loss_scale,
        }
        state = TrainState(
            **_placement.copy_to_all(small, self._mesh),
            kvstore=store,
            stored_params=stored,
            stored_opt_state=opt_state,
            residuals=None if self._compression is None else {},
            skeleton=skeleton,
            awaits_gradient=self._shard is True and self._mesh.size > 1,
        )
        # Until the copies are done, they may still be reading the caller's host arrays.
        return self._closed(jax.block_until_ready(state))

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Any]]:
        """Takes one step, and consumes `state`. It does not wait for the devices.

        Args:
            state: The state, which is valid afterwards only if this call raises.
            batch: A pytree of NumPy, JAX or pandas arrays. A DataFrame becomes a dict of columns.

        Returns:
            The next state, and metrics: `"loss"`, `"skipped"`, the entries of `loss_fn`'s dict,
            and `"loss_scale"` if there is one.
        """
        state, batch = self._opened(state), place_batch(batch, self._mesh)
        if self._is_custom:
            parts, outcome = self._programs.gradients_of_parts(state.replace(kvstore=None), batch)
            return self._through_custom_store(state, parts, outcome)
        if state.awaits_gradient:
            grads, _ = jax.eval_shape(self._objective.of_whole_batch, state, batch)
            state = self._with_only_tables_sharded(state, grads)
        # CPU devices share a pool of threads. With many steps queued, those that wait for their
        # turn can fill it, and the collectives of an earlier step then never finish.
        if len(self._in_flight) >= _CPU_STEPS_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()
        state, metrics = self._programs.step(state, batch)
        if self._shares_threads:
            self._in_flight.append(metrics["skipped"])
        return self._closed(state), metrics

    def fit(
        self,
        state: TrainState,
        batches: Iterable[Any],
        *,
        steps: int | None = None,
        progress: bool = True,
        evaluate: Callable[[TrainState], Any] | None = None,
        evaluate_every: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
    ) -> tuple[TrainState, dict[str, Any]]:
        """Takes a step on each batch, and consumes `state`.

        Ctrl-C makes this return what it has. Any other exception carries the last good state as
        `.state`. Intervals count the batches of this call.

        Args:
            state: The state to start from.
            batches: Any iterable of batches.
            steps: The most steps to take.
            progress: Whether to show a progress bar.
            evaluate: A function from a state to a number or a dict of them, called at the end.
            evaluate_every: Also evaluate at this interval.
            checkpoint: A path at which to `save` the state at the end.
            checkpoint_every: Also save at this interval, over the previous checkpoint.

        Returns:
            The last state, and a dict with a NumPy array over the steps for each metric. With
            `evaluate`, its `"evaluation"` is such a dict too: `"step"`, and the function's
            entries or its `"value"`.
        """
        tasks = evaluate, evaluate_every, checkpoint, checkpoint_every
        return _fit.fit(self.step, state, batches, steps, progress, *tasks)

    def apply_gradients(self, state: TrainState, grads: Any, batch_size: Any = 1) -> TrainState:
        """Steps on gradients computed elsewhere, and consumes `state`.

        Args:
            state: The state. Its `step` does not rise if a gradient is not finite.
            grads: A tree like the parameters, or a list with one for each device, which are
                summed. None leaves a parameter as it is.
            batch_size: What the sum is divided by.
        """
        check_number("batch_size", batch_size, POSITIVE)
        state, divisor = self._opened(state), np.float32(batch_size)
        parts = as_parts(grads, state.skeleton)
        if self._is_custom:
            return self._through_custom_store(state, _update.divided(parts, divisor), None)[0]
        if state.awaits_gradient:
            state = self._with_only_tables_sharded(state, parts[0])
        is_reduced = len(parts) > 1 if self._mesh.size > 1 else self._compression is not None
        if is_reduced:
            state = self._programs.apply_stacked(
                state, stack_on_devices(parts, self._mesh), divisor
            )
        else:
            state = self._programs.apply_sum(
                state, jax.device_put(parts, replicated(self._mesh)), divisor
            )
        return self._closed(state)

    def apply(self, fn: Callable[[Any, Any], Any], state: TrainState, batch: Any) -> Any:
        """Returns `fn(params, batch)`, compiled, reading only the rows that it looks up."""
        state = self._opened(state).replace(kvstore=None, residuals=None)
        if not lags(state.stored_opt_state):
            state = state.replace(stored_opt_state=None)
        return self._programs.call(fn, state, place_batch(batch, self._mesh))

    def params(self, state: TrainState) -> Any:
        """A copy of the parameters, which stays valid after later steps.

        A sharded table may fit on no device, so it comes as a NumPy array.
        """
        state = self._opened(state)
        stored = state.stored_params
        if lags(state.stored_opt_state):
            stored = self._programs.current_params(state.replace(kvstore=None))
        return state.skeleton.fill(_placement.whole_copies(stored, self._mesh))

    def set_params(self, state: TrainState, params: Any) -> TrainState:
        """Returns `state` with a copy of other parameters, and its optimizer state as it was."""
        state = self._opened(state)
        self._refuse_if_store_updates("set_params")
        stored = _placement.place_like(Skeleton.strip(params)[1], state.stored_params, self._mesh)
        if lags(state.stored_opt_state):  # The new weights owe none of the old ones' steps.
            _, opt_state = self._programs.settled(state.replace(kvstore=None))
            state = state.replace(stored_opt_state=opt_state)
        return self._closed(state.replace(stored_params=jax.block_until_ready(stored)))

    def set_learning_rate(self, state: TrainState, learning_rate: float) -> TrainState:
        """Returns `state` with another rate. Nothing is compiled again.

        The rate must be part of the state: make the optimizer with `optax.inject_hyperparams`.
        """
        state = self._opened(state)
        self._refuse_if_store_updates("set_learning_rate")
        opt_state = with_learning_rate(state.stored_opt_state, learning_rate)
        return self._closed(state.replace(stored_opt_state=opt_state))

    def _opened(self, state: Any) -> TrainState:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"Expected a state from `Trainer.init`, but got {type(state).__name__}."
            )
        if isinstance(state.step, jax.core.Tracer):
            raise TypeError("A Trainer compiles its own steps. Call it outside `jit` and `scan`.")
        if state.step.is_deleted():
            raise ValueError(
                "This state was consumed by an earlier step. Use the one that the step returned, "
                "as in `state, metrics = trainer.step(state, batch)`, or start again with `init`."
            )
        if state.step.sharding.device_set != self._devices:
            raise ValueError(
                "This state is on other devices than the trainer. Move it with `jaxkv.save`, and "
                "`jaxkv.restore` with a template from this trainer's `init`."
            )
        return state.opened()

    def _closed(self, state: TrainState) -> TrainState:
        in_store = self.update_on_kvstore and not self._is_custom
        return state.moved_into(self._store) if in_store else state  # type: ignore[arg-type]

    def _with_only_tables_sharded(self, state: TrainState, grads: Any) -> TrainState:
        named = jax.tree.leaves_with_path(grads, is_row_sparse)  # None decides nothing.
        dense = {jax.tree_util.keystr(path) for path, grad in named if not is_row_sparse(grad)}
        return _placement.unshard(state, dense, self._mesh).replace(awaits_gradient=False)

    def _through_custom_store(
        self, state: TrainState, parts: list[Any], outcome: Outcome | None
    ) -> tuple[TrainState, dict[str, Any]]:
        store, state, grads = state.kvstore, state.replace(kvstore=None), None
        _custom_store.refuse_unsupported(store, parts[0])
        finite = all(map(all_finite, parts)) if outcome is None else bool(outcome.finite)
        if finite:
            store, grads = _custom_store.exchange(
                store, parts, self._mesh, bool(self.update_on_kvstore)
            )
        if finite and self.update_on_kvstore:
            weights = jax.tree.map(_custom_store.as_weight, state.stored_params, grads)
            state, grads = state.replace(stored_params=weights), None
        state, metrics = self._programs.apply_answer(state, grads, outcome, finite)
        return state.replace(kvstore=store), metrics

    def _refuse_if_store_updates(self, call: str) -> None:
        if self._is_custom and self.update_on_kvstore:
            raise KVStoreError(
                f"{call} cannot reach what a custom store holds. Use update_on_kvstore=False."
            )


def _check_key(key: Any) -> None:
    if key is None:
        return
    try:
        jax.eval_shape(jax.random.fold_in, key, 0)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be like `jax.random.key(0)`, but got {key!r}.") from error


def _mesh_of(devices: Any) -> Mesh:
    listed = list(devices) if isinstance(devices, Iterable) else []
    if (
        not listed
        or not all(isinstance(d, jax.Device) for d in listed)
        or len(set(listed)) < len(listed)
    ):
        raise ValueError(
            f"devices must list one or more distinct devices, such as `jax.devices()[:2]`, but "
            f"got {devices!r}."
        )
    return Mesh(np.array(listed), ("jaxkv",), axis_types=(jax.sharding.AxisType.Auto,))
