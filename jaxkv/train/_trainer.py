"""The same training program on one device, many devices or many hosts."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxkv.optim._loss_scale import DynamicLossScale
from jaxkv.optim._settings import NON_NEGATIVE, POSITIVE, check_number
from jaxkv.store._base import KVStoreBase
from jaxkv.store.servers._store import ServerStore
from jaxkv.train import _fit
from jaxkv.train._engine import Engine
from jaxkv.train._given_gradients import as_parts
from jaxkv.train._gradients import Objective
from jaxkv.train._on_devices import OnDevices
from jaxkv.train._on_hosts import OnHosts
from jaxkv.train._on_servers import OnServers
from jaxkv.train._state import Skeleton, TrainState
from jaxkv.train._store_choice import choose_store, is_custom, job_of, mesh_for
from jaxkv.train._through_custom_store import ThroughCustomStore


class Trainer:
    """Trains `loss_fn(params, batch)` on any number of devices, with the result of one.

    The loss sees the whole batch, of which each `"dist_sync"` worker passes an equal part. Only
    with compression or a custom store does it see one device's part, and those gradients are
    averaged; with `"dist_async"`, each worker's batch is a step of its own. A step whose loss or
    gradient is not finite changes nothing but a dynamic loss scale and the random key.

    Args:
        loss_fn: Returns the loss, or with `has_aux` a pair of it and a dict of further metrics.
            None suits a trainer that is only given gradients.
        optimizer: Any optax transformation that suits the gradients.
        kvstore: A name as for `create`, a store with no keys, or None. On one device, the names
            `"local"` and `"device"` create no store.
        update_on_kvstore: Whether the store holds the weights and the optimizer, or only reduces.
            None means True for a built-in store until a gradient is sparse, and otherwise False.
        devices: This worker's devices; all local ones by default. `"dist_async"` uses the first.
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
        is_sharded = any(jax.tree.leaves(shard))
        store = choose_store(kvstore, update_on_kvstore, devices, optimizer, is_sharded)
        self._store, self._loss_scale, self._mesh = store, loss_scale, mesh_for(store, devices)
        self._devices = set(self._mesh.devices.flat)
        objective = Objective(loss_fn, has_aux, sparse, self._mesh)
        settings = objective, optimizer, store, update_on_kvstore, shard
        self._engine: Engine
        if isinstance(store, ServerStore):
            self._engine = OnServers(objective, store)
        elif job := job_of(store):
            self._engine = OnHosts(*settings, job)
        else:
            self._engine = (ThroughCustomStore if is_custom(store) else OnDevices)(*settings)

    @property
    def kvstore(self) -> KVStoreBase | None:
        """The store that `init` starts from, or None if there is none."""
        return self._store

    @property
    def update_on_kvstore(self) -> bool | None:
        """Whether the store holds the weights and the optimizer, or None if there is no store."""
        return None if self._store is None else self._engine.updates_on_store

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
        small = {"model_state": model_state, "key": key, "loss_scale": self._loss_scale}
        return self._engine.init(params, {"step": np.int32(0), **small})

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Any]]:
        """Takes one step, and consumes `state`. It does not wait for the devices.

        Args:
            state: The state, which is valid afterwards only if this call raises.
            batch: A pytree of NumPy, JAX or pandas arrays. A DataFrame becomes a dict of columns.

        Returns:
            The next state, and metrics: `"loss"`, `"skipped"`, the entries of `loss_fn`'s dict,
            and `"loss_scale"` if there is one.
        """
        return self._engine.step(self._checked(state), batch)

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
        `.state`. Intervals count the batches of this call. It warns of steps that are skipped or
        dropped, unless a loss scale is only finding its size, and of gradients that are left
        accumulated at the end.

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
        state = self._checked(state)
        return _fit.fit(self.step, self._engine, state, batches, steps, progress, *tasks)

    def apply_gradients(self, state: TrainState, grads: Any, batch_size: Any = 1) -> TrainState:
        """Steps on gradients computed elsewhere, and consumes `state`.

        Args:
            state: The state. Its `step` does not rise if a gradient is not finite.
            grads: A tree like the parameters, or a list with one for each device, which are
                summed. None leaves a parameter as it is.
            batch_size: What the sum is divided by.
        """
        check_number("batch_size", batch_size, POSITIVE)
        parts = as_parts(grads, self._checked(state).skeleton)
        return self._engine.apply_gradients(state, parts, np.float32(batch_size))

    def apply(self, fn: Callable[[Any, Any], Any], state: TrainState, batch: Any) -> Any:
        """Returns `fn(params, batch)`, compiled, reading only the rows that it looks up."""
        return self._engine.apply(fn, self._checked(state), batch)

    def params(self, state: TrainState) -> Any:
        """A copy of the parameters, which stays valid after later steps.

        What is sharded or on servers may fit on no device, so it comes as NumPy arrays.
        """
        return self._checked(state).skeleton.fill(self._engine.params(state))

    def set_params(self, state: TrainState, params: Any) -> TrainState:
        """Returns `state` with a copy of other parameters, and its optimizer state as it was.

        Servers hold one set of weights, so with `"dist_async"` the old state has the new ones too.
        """
        return self._engine.set_params(self._checked(state), Skeleton.strip(params)[1])

    def set_learning_rate(self, state: TrainState, learning_rate: float) -> TrainState:
        """Returns `state` with another rate. Nothing is compiled again.

        The rate must be part of the state: make the optimizer with `optax.inject_hyperparams`.
        """
        check_number("learning_rate", learning_rate, NON_NEGATIVE)
        return self._engine.set_learning_rate(self._checked(state), learning_rate)

    def _checked(self, state: Any) -> TrainState:
        if not isinstance(state, TrainState):
            raise TypeError(
                f"Expected a state from `Trainer.init`, but got {type(state).__name__}."
            )
        if isinstance(state.step, jax.core.Tracer):
            raise TypeError("A Trainer compiles its own steps. Call it outside `jit` and `scan`.")
        if state.is_consumed:
            raise ValueError(
                "This state was consumed by an earlier step. Use the one that the step returned, "
                "as in `state, metrics = trainer.step(state, batch)`, or start again with `init`."
            )
        has_servers = isinstance(self._store, ServerStore)
        is_elsewhere = has_servers != (state._remote_tree is not None)
        if is_elsewhere or state.step.sharding.device_set != self._devices:
            raise ValueError(
                "This state is on other devices than the trainer. Move it with `jaxkv.save`, and "
                "`jaxkv.restore` with a template from this trainer's `init`."
            )
        return state


def _check_key(key: Any) -> None:
    if key is None:
        return
    try:
        jax.eval_shape(jax.random.fold_in, key, 0)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be like `jax.random.key(0)`, but got {key!r}.") from error
