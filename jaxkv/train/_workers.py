"""How a trainer goes along with the other workers of its job."""

import abc
import collections
import json
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxkv.core import PyTree, is_function, map_nodes
from jaxkv.core.tracing import ProgramCache
from jaxkv.distributed import (
    Alone,
    ProcessGroup,
    SyncGroup,
    compiling_alike,
    fingerprint,
    from_rank_0,
    kernel_path,
    setting_signature,
)
from jaxkv.kernels import xla_only

from ._given_gradients import gradient_signature, most_entries
from .fit import Requests
from .state import Skeleton
from .step import abstract_batch, batch_signature, join_parts, place_batch

_CPU_STEPS_IN_FLIGHT = 2


class Workers(abc.ABC):
    """A trainer's dealings with the job's other workers. By default it waits for none."""

    def __init__(
        self, mesh: Mesh, group: ProcessGroup, lockstep: ProcessGroup | None = None
    ) -> None:
        """`lockstep` is the part of the `group` that makes every call together."""
        self.mesh, self.group, self.lockstep = mesh, group, lockstep or Alone()

    def requests(self) -> Requests:
        """The requests to stop for a new `fit`. Each thread's `fit` has its own."""
        return Requests(self.lockstep)

    def start(
        self, settings: Mapping[str, object], params: PyTree, small: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Agrees on the parameters, or their function, and on a state's other first values."""
        return params, small

    def agreed(self, call: str, name: str, tree: PyTree) -> PyTree:
        """The arrays that all workers go on with: in lockstep, those of rank 0."""
        return tree

    def agree_on(self, call: str, signature: Mapping[str, str]) -> None:
        """Refuses a call that must be the same on all workers, and is not."""

    def place(self, batch: PyTree, call: str, step: jax.Array) -> PyTree:
        """This worker's batch, as a program takes it. `call` may name the `last` or `next` step."""
        return place_batch(batch, self.mesh)

    def abstract(self, batch: PyTree) -> PyTree:
        """The shapes and shardings of what `place` gives. The batch may be abstract."""
        return abstract_batch(batch, self.mesh)

    def trace(
        self, jitted: Any, *arguments: PyTree
    ) -> tuple[jax.stages.Traced, jax.stages.Lowered]:
        """The program that `run` would run, traced and lowered."""
        traced = jitted.trace(*arguments)
        return traced, traced.lower()

    def capacities(self, trees: list[PyTree], divisor: ArrayLike, step: jax.Array) -> list[int]:
        """For each given gradient, the most entries that any device has."""
        return most_entries(trees)

    @abc.abstractmethod
    def run(self, jitted: Any, *arguments: PyTree) -> PyTree:
        """Runs a program that may hold collectives."""

    def local(self, tree: PyTree) -> PyTree:
        """A program's outputs, as arrays of this process."""
        return tree

    def pace(self, result: jax.Array) -> None:
        """Called with a result of each step that has been started."""


class Independent(Workers):
    """A process by itself, or one whose steps reach servers in any order with others'."""

    def __init__(self, mesh: Mesh, group: ProcessGroup) -> None:
        super().__init__(mesh, group)
        self._shares_threads = mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
        self._in_flight: collections.deque[jax.Array] = collections.deque()

    def start(
        self, settings: Mapping[str, object], params: PyTree, small: PyTree
    ) -> tuple[PyTree, PyTree]:
        if self.group.size == 1:
            return params, small
        runs = self.group.together("init", small["run"].tolist)
        return params, small | {"run": np.array(runs[min(runs)], np.uint32)}

    def pace(self, result: jax.Array) -> None:
        # CPU devices share a pool of threads. With many steps queued, those that wait for their
        # turn can fill it, and the collectives of an earlier step then never finish.
        if self._shares_threads:
            self._in_flight.append(result)

    def run(self, jitted: Any, *arguments: PyTree) -> PyTree:
        while len(self._in_flight) >= _CPU_STEPS_IN_FLIGHT:
            try:
                self._in_flight.popleft().block_until_ready()
            except jax.errors.JaxRuntimeError:
                self._in_flight.clear()  # The steps that came of it would fail another state's.
                raise
        return jitted(*arguments)


class Lockstep(Workers):
    """`"dist_sync"` workers, who have a rendezvous before every program that joins them."""

    group: SyncGroup

    def __init__(self, mesh: Mesh, group: SyncGroup) -> None:
        super().__init__(mesh, group, group)
        self._requests = Requests(group)
        self._programs: ProgramCache[tuple[jax.stages.Compiled, Any]] = ProgramCache()
        self._has_kernels: dict[Hashable, bool] = {}  # For each program that was compared.

    def start(
        self, settings: Mapping[str, object], params: PyTree, small: PyTree
    ) -> tuple[PyTree, PyTree]:
        is_made = is_function(params)
        self.agree_on("init", setting_signature({**settings, "params as a function": is_made}))
        if is_made and len({*self.group.rendezvous("init", {}, _digest(params)).values()}) > 1:
            params = params()  # They would make different values, so rank 0's must travel.
        if not is_function(params):
            skeleton, arrays = Skeleton.strip(params)
            params = skeleton.fill(self.agreed("init", "params", arrays))
        return params, self.agreed("init", "the state's ", small)

    def requests(self) -> Requests:
        self._requests = Requests(self.group)
        return self._requests

    def agreed(self, call: str, name: str, tree: PyTree) -> PyTree:
        return from_rank_0(self.group, call, name, tree)

    def agree_on(self, call: str, signature: Mapping[str, str]) -> None:
        self.group.rendezvous(call, signature)

    def place(self, batch: PyTree, call: str, step: jax.Array) -> PyTree:
        call = call.format(last=int(step), next=int(step) + 1)
        notes = self.group.rendezvous(call, batch_signature(batch), self._requests.note())
        self._requests.hear(notes.values())
        return join_parts(batch, self.mesh)

    def abstract(self, batch: PyTree) -> PyTree:
        return abstract_batch(batch, self.mesh, self.group.size)

    def capacities(self, trees: list[PyTree], divisor: ArrayLike, step: jax.Array) -> list[int]:
        signature = {"batch_size": str(divisor), **gradient_signature(trees[0])}
        call = f"step {int(step) + 1} (apply_gradients)"
        notes = self.group.rendezvous(call, signature, json.dumps(most_entries(trees)).encode())
        return list(map(max, *map(json.loads, notes.values())))

    def trace(
        self, jitted: Any, *arguments: PyTree
    ) -> tuple[jax.stages.Traced, jax.stages.Lowered]:
        return self._traced(jitted, arguments, self._may_use_kernels())

    def run(self, jitted: Any, *arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        kind, programs = (weakref.ref(jitted), structure), self._programs

        def make() -> tuple[jax.stages.Compiled, Any]:
            compiled = self._compiled(jitted, arguments, (jitted.__name__, structure, types))
            # A program may hold large constants, so it is freed when its function is.
            return compiled, weakref.ref(jitted, lambda _: programs.drop(kind, types))

        compiled, _ = programs.get(kind, types, make, None)
        return self.group.wait(lambda: jax.block_until_ready(compiled(*arguments)))

    def _compiled(self, jitted: Any, arguments: PyTree, key: Hashable) -> jax.stages.Compiled:
        """Compiles ahead of the call, and checks that all workers have the same program."""
        # They meet only once, as they may drop a program and compile it again at different times.
        is_new = key not in self._has_kernels
        has_kernels = self._has_kernels.get(key, self._may_use_kernels())
        with compiling_alike(self.mesh):
            traced, lowered = self._traced(jitted, arguments, has_kernels)
            if is_new and has_kernels and not (has_kernels := self.group.compare_kernels()):
                traced, lowered = self._traced(jitted, arguments, has_kernels)
            compiled = lowered.compile()
        if is_new:
            # A rendezvous also helps Gloo, which has a short timeout of its own to connect.
            name = "the digest of the program, with the numbers in its loss and its optimizer,"
            self.agree_on(self.group.connection.call, {name: fingerprint(traced, lowered)})
            self._has_kernels[key] = has_kernels
        return compiled

    def _may_use_kernels(self) -> bool:
        """The workers compare only the kernels of their default devices."""
        return (
            self.group.uses_kernels and self.mesh.devices.flat[0].platform == jax.default_backend()
        )

    def _traced(
        self, jitted: Any, arguments: PyTree, has_kernels: bool
    ) -> tuple[jax.stages.Traced, jax.stages.Lowered]:
        with kernel_path(has_kernels):
            return super().trace(jitted, *arguments)

    def local(self, tree: PyTree) -> PyTree:
        return map_nodes(jax.Array, lambda array: array.addressable_data(0), tree)


def _digest(make: Callable[[], PyTree]) -> bytes:
    """A digest of the program of `make`. Workers with equal ones make equal parameters."""
    with xla_only():
        traced = jax.jit(lambda: Skeleton.strip(make())[1]).trace()
    return fingerprint(traced, traced.lower()).encode()
