"""Training on the devices of all workers, which meet before every program that joins them."""

import json
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import jax
import optax

from jaxkv.optim._trees import is_function
from jaxkv.store._membership import setting_fact
from jaxkv.store.sync._fingerprint import fingerprint
from jaxkv.store.sync._init import agreed
from jaxkv.store.sync._job import Job
from jaxkv.train._batches import batch_facts, join_parts, on_host
from jaxkv.train._by_shape import ByShape
from jaxkv.train._engine import Stepped
from jaxkv.train._given_gradients import entry_counts, kinds_of, stack_on_devices
from jaxkv.train._gradients import Objective
from jaxkv.train._on_devices import OnDevices
from jaxkv.train._state import Skeleton, TrainState


class OnHosts(OnDevices):
    """The engine for `"dist_sync"`. What it returns, but for the state, is local to the worker."""

    def __init__(
        self,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        store: Any,
        update_on_kvstore: bool | None,
        shard: Any,
        job: Job,
    ) -> None:
        super().__init__(objective, optimizer, store, update_on_kvstore, shard)
        self._job = job
        self._compiled: MutableMapping[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
        self._compared: set[Any] = set()
        self._entry_counts: list[int] = []
        self._is_interrupted = False

    def init(self, params: Any, small: dict[str, Any]) -> TrainState:
        settings = {
            "the optimizer": self._optimizer,
            "the compression": (self._compression, sorted(self._uncompressed)),
            "shard": self._shard,
            "sparse": self._objective.sparse,
            "whether params is a function": is_function(params),
        }
        self._job.meet("init", {name: setting_fact(value) for name, value in settings.items()})
        if is_function(params) and len(set(self._job.meet("init", {}, _fingerprint(params)))) > 1:
            params = params()  # They would make different values, so rank 0's must travel.
        if not is_function(params):
            skeleton, arrays = Skeleton.strip(params)
            params = skeleton.fill(agreed(self._job, "init", "params", arrays))
        return super().init(params, agreed(self._job, "init", "the state's ", small))

    def step(self, state: TrainState, batch: Any) -> Stepped:
        batch = self._whole_batch(f"step {int(state.step) + 1}", batch)
        state, metrics = self._step_on_placed(state.opened(), batch)
        return state, _local(metrics)

    def apply_gradients(self, state: TrainState, parts: list[Any], divisor: Any) -> TrainState:
        facts = {"batch_size": str(divisor), **kinds_of(parts[0])}
        call, counts = f"step {int(state.step) + 1} (apply_gradients)", entry_counts(parts)
        notes = self._job.meet(call, facts, json.dumps(counts).encode())
        self._entry_counts = list(map(max, *map(json.loads, notes)))
        return super().apply_gradients(state, parts, divisor)

    def apply(self, fn: Callable[[Any, Any], Any], state: TrainState, batch: Any) -> Any:
        batch = self._whole_batch(f"apply after step {int(state.step)}", batch)
        return _local(self._apply_to_placed(fn, state, batch))

    def params(self, state: TrainState) -> Any:
        return _local(super().params(state))

    def set_params(self, state: TrainState, arrays: Any) -> TrainState:
        return super().set_params(state, agreed(self._job, "set_params", "params", arrays))

    def set_learning_rate(self, state: TrainState, learning_rate: float) -> TrainState:
        self._job.meet("set_learning_rate", {"the rate": repr(float(learning_rate))})
        return super().set_learning_rate(state, learning_rate)

    def feed(self, state: TrainState, batches: Iterable[Any]) -> Iterable[Any]:
        self._is_interrupted = False
        return batches

    def defers_interrupt(self) -> bool:
        is_first, self._is_interrupted = not self._is_interrupted, True
        return is_first

    def is_first_worker(self) -> bool:
        return self._job.rank == 0

    def _run(self, program: Any, *arguments: Any) -> Any:
        jitted = program.jitted_for(*arguments) if isinstance(program, ByShape) else program
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        known = self._compiled.setdefault(jitted, {})
        if signature not in known:
            traced = jitted.trace(*arguments)
            lowered = traced.lower()
            compiled = lowered.compile()
            # Only once, since workers may drop a program and compile it again at different times.
            if (program, signature) not in self._compared:
                # Meeting again also helps Gloo, which has a short timeout of its own to connect.
                name = "the digest of the program, with the numbers in its loss and its optimizer,"
                self._job.meet(self._job.call, {name: fingerprint(traced, lowered)})
                self._compared.add((program, signature))
            known[signature] = compiled
        compiled = known[signature]
        return self._job.wait(lambda: jax.block_until_ready(compiled(*arguments)))

    def _whole_batch(self, call: str, batch: Any) -> Any:
        part = on_host(batch)
        if any(self._job.meet(call, batch_facts(part), b"interrupted" * self._is_interrupted)):
            self._is_interrupted = False
            raise KeyboardInterrupt
        return join_parts(part, self.mesh)

    def _reduction_of(self, parts: list[Any]) -> tuple[Any, Any]:
        if len(parts) == 1:  # This worker's sum; its other devices add nothing.
            zeros = jax.tree.map(jax.numpy.zeros_like, parts[0])
            parts = parts + [zeros] * (len(self.mesh.local_devices) - 1)
        return self.programs.apply_stacked, stack_on_devices(parts, self.mesh, self._entry_counts)


def _local(tree: Any) -> Any:
    """This worker's copy of each replicated array."""
    return jax.tree.map(lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else x, tree)


def _fingerprint(make: Callable[[], Any]) -> bytes:
    """Equal on workers whose functions make equal parameters."""
    traced = jax.jit(lambda: Skeleton.strip(make())[1]).trace()
    return fingerprint(traced, traced.lower()).encode()
