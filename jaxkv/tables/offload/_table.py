"""The table whose rows, and whose optimizer's work on them, are on the host."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxkv.core import (
    AnyArray,
    PyTree,
    by_name,
    flatten,
    is_table_like,
    is_trainable,
    map_with_name,
    warn,
)
from jaxkv.distributed import aligned, capacity_for, chunk_bounds, replicated
from jaxkv.distributed.reducers import Message
from jaxkv.kernels.core import note
from jaxkv.optim.catch_up import lags, settle
from jaxkv.optim.state import Unapplied, unapplied
from jaxkv.optim.step import Stacks
from jaxkv.sparse import MAX_ROWS, is_row_sparse
from jaxkv.tables import (
    WHOLE,
    Change,
    ExternalTable,
    Feeding,
    LocalTable,
    LookupTarget,
    Policy,
    Replan,
    Run,
    Runtime,
    Transfer,
    Unforeseeable,
    Wanted,
    flat_arrays,
)
from jaxkv.tables.cache import SWEEP_INTERVAL, Cache, capacities_for, overdue_rows

from ._cached_steps import CachedStep
from ._jobs import Job, Model
from ._placement import Host, arrays_by_row, filled, kept_alike, types_in
from ._programs import PrunedProgram, SidedProgram, host_mesh, moved, traced
from ._pulled_steps import PulledStep


class _Ahead(NamedTuple):
    """The plan that has been started for the next batch."""

    batch: PyTree
    step: CachedStep | PulledStep
    plan: Any


@jax.tree_util.register_pytree_with_keys_class
class OffloadedTable(ExternalTable):
    """Dense parameters and their state are on the device, and all else on the host.

    The optimizer is traced once for the whole tree, and each side runs what its own arrays need of
    that. So a global norm sees all gradients.

    It is a handle, whose arrays a push replaces. As a pytree it is those arrays, so that a state
    can be copied with `jax.tree.map`.

    While it has a cache, the tables among its leaves are out of date. Whatever reads them first has
    the cache write back, and whatever changes them on the host closes it, or borrows the rows.
    """

    is_offloaded = True

    def __init__(self, params: PyTree, opt_state: PyTree, host: Host, runtime: Runtime) -> None:
        self._leaves, self._structure = flatten((params, opt_state))
        self.host, self._runtime, self.policy = host, runtime, runtime.policy
        self._cache: Cache | None = None
        self._ahead: _Ahead | None = None
        self._hit_rate = 0.0

    @classmethod
    def unbound(cls, params: PyTree, opt_state: PyTree, host: Host) -> Self:
        """A table with no optimizer, for a trainer to bind and to step."""
        return cls(params, opt_state, host, Runtime(Policy(), host_mesh()))

    def __reduce__(self) -> tuple[Any, ...]:  # Devices and most optimizers cannot be pickled.
        return self.unbound, (*self.arrays(), self.host)

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[Host, Runtime]]:
        names = map(jax.tree_util.GetAttrKey, ("params", "opt_state"))
        return [*zip(names, self.arrays(), strict=True)], (self.host, self._runtime)

    @classmethod
    def tree_unflatten(cls, static: tuple[Host, Runtime], arrays: tuple[PyTree, PyTree]) -> Self:
        return cls(*arrays, *static)

    @functools.cached_property
    def types(self) -> PyTree:
        return types_in(self._tree()[0])

    @property
    def feeding(self) -> Feeding:
        own = self._runtime.per_thread
        if not hasattr(own, "feeding"):
            own.feeding = Feeding()
        return own.feeding

    def bound(self, runtime: Runtime) -> Self:
        other = type(self)(*self._tree(), self.host, runtime)
        # Both are handles of one table, and see its changes.
        other._leaves, other._cache = self._leaves, self._cache
        return other

    def stored_weights(self) -> PyTree | None:
        params, opt_state = self.arrays()
        return None if lags(opt_state) else params

    def arrays(self) -> tuple[PyTree, PyTree]:
        self._write_back()
        return self._tree()

    def with_arrays(self, params: PyTree, opt_state: PyTree) -> Self:
        self.forget_prefetch()
        return type(self)(params, opt_state, self.host, self._runtime)

    def with_opt_state(self, change: Callable[[PyTree], PyTree]) -> Self:
        params, opt_state = self._tree()
        other = self.with_arrays(params, change(opt_state))
        other._cache = self._cache  # No number that goes by row is changed.
        return other

    def unapplied(self) -> Unapplied:
        return unapplied(self._tree()[1])

    def metrics(self) -> dict[str, np.ndarray]:
        """What the last step adds to a trainer's metrics."""
        return (
            {"cache/hit_rate": np.array(self._hit_rate, np.float32)} if self._runtime.cache else {}
        )

    def planned(self, grads: Mapping[str, Any], replan: Replan, run: Run) -> Self:
        """Moves the dense arrays to the device. It raises what a step with `grads` would."""
        named, (params, opt_state) = by_name(self.types), self.arrays()
        tables = [name for name, grad in grads.items() if is_row_sparse(grad)]
        tables += [
            name for name, x in named.items() if name not in grads and is_table_like(x.shape)
        ]
        dense = [name for name, x in named.items() if name not in tables and x.shape]
        resident = {*arrays_by_row(self.types, self.policy, dense), *map([*named].index, dense)}
        program, _ = traced(self._flat(_push), [self._leaves, grads])
        needed = PrunedProgram(
            program, resident, self._leaves, replicated(self._runtime.mesh)
        ).reads
        # Rows that lag are read through a history, which only the host has.
        is_apart = not lags(opt_state) and arrays_by_row(
            self.types, self.policy, tables
        ).keys().isdisjoint(needed)
        host = Host(self.host.folder, tuple(sorted(resident)) if is_apart else (), tuple(tables))
        arrays = params, opt_state
        if not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self._leaves):
            arrays = host.corrected(arrays, self.policy, tables, self._runtime.mesh)
        return type(self)(*arrays, host, self._runtime)  # type: ignore[call-arg]

    def with_stacks(self, stacks: Stacks, transfer: Transfer) -> Self:
        self.forget_prefetch()
        arrays = flat_arrays(self.arrays(), self.policy.optimizer, stacks, kept_alike, transfer)
        return self.with_arrays(*arrays)

    def computed(self, function: Change, argument: PyTree, run: Run) -> PyTree:
        self._write_back()
        return self._call(function, argument)

    def changed(self, function: Change, argument: PyTree, run: Run) -> Self:
        self.forget_prefetch()
        self.call(function, argument)
        return self

    def call(
        self,
        change: Callable[..., tuple[LocalTable, Any]],
        *arguments: PyTree,
        rows: Mapping[str, np.ndarray] | None = None,
    ) -> Any:
        """Runs `change(table, *arguments)`, keeps the table that it gives, and returns its result.

        Equal functions share their compiled programs. `rows` declares the distinct ids of all the
        rows of tables that it reads or changes. Without that, a cache is closed.
        """
        if rows is None or self._cache is None:
            self._close_cache()
            return self._call(change, *arguments)
        with self._cache.lending(self._leaves, rows):
            return self._call(change, *arguments)

    def foresee(self, job: Job) -> tuple[PyTree] | None:
        """Does a job whose ids can be listed beforehand, and returns its result in a tuple.

        For any other it returns None, and `run` is the way.
        """
        self._hit_rate = 0.0
        size = self._runtime.cache
        if size and self.host.tables and (done := self._through_cache(job, self._capacities(size))):
            self.forget_prefetch()
            return done
        step = self._pulled_step(job)
        return None if step is None else (self._on_pulled_rows(step, job),)

    def lower(self, job: Job, grads: Mapping[str, Any]) -> None:
        """Lowers the programs of a step with gradients of these types, for `explain_kernels`."""
        size = self._runtime.cache
        cached = self._cached_step(job, self._capacities(size)) if size else None
        step = cached or self._pulled_step(job)
        if step is None and self.host.folder and not size:
            step = self._cached_step(*self._pushing_job(grads))
        if step is not None:
            step.lower()
        elif self.host.folder:
            note("stepping rows", "the optimizer cannot step some rows of a file by themselves")
        else:
            self._compiled(_push, (grads,))[0].lower()

    def start_pull(
        self, wanted: Wanted, step: int | None = None
    ) -> Callable[[], dict[str, AnyArray]]:
        return lambda: {source: self._pulled(source, ids) for source, ids in wanted.items()}

    def meanwhile(self, wait: Callable[[], None]) -> None:
        wait()

    def outgoing(self, messages: Mapping[str, Message]) -> Mapping[str, Message]:
        return messages

    def send(self, messages: Mapping[str, Message], step: int | None = None) -> None:
        if not (self.host.folder and not self._runtime.cache and self._push_in_slots(messages)):
            self.call(_push, messages)

    def reset(self, name: str, ids: AnyArray, rows: AnyArray) -> Self:
        self.forget_prefetch()
        self.call(_Reset(name), np.asarray(ids), np.asarray(rows))
        return self

    def weights(self) -> PyTree:
        def copy(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
            if not (like.shape and lags(self._tree()[1])):
                return np.array(self._by_name()[name])
            whole = np.empty(like.shape, like.dtype)
            for start, stop in chunk_bounds(like):
                whole[start:stop] = self._pulled(name, np.arange(start, stop, dtype=np.int32))
            return whole

        self._write_back()
        return map_with_name(copy, self.types)

    def with_weights(self, weights: PyTree) -> Self:
        params, opt_state = self.arrays()
        params = jax.tree.map(filled, params, weights)
        if lags(opt_state):
            self.call(_settle)
        return self.with_arrays(params, self.arrays()[1])

    @functools.cached_property
    def _model(self) -> Model:
        leaves, host = tuple(types_in(self._leaves)), self.host
        placed = host.tables, host.resident, self.policy, self._runtime.mesh
        return Model(self._structure, leaves, *placed)

    @functools.cached_property
    def _lags(self) -> bool:
        return lags(self._tree()[1])

    def _tree(self) -> tuple[PyTree, PyTree]:
        return self._structure.unflatten(self._leaves)

    def _write_back(self) -> None:
        if self._cache is not None:
            with self._cache.undisturbed():
                self._cache.write_back(self._leaves)

    def _close_cache(self) -> None:
        self._write_back()
        self._cache = None

    def _keep(self, changed: Mapping[int, Any]) -> None:
        for index, array in changed.items():
            self._leaves[index] = array

    def _compiled(self, change: Callable[..., Any], arguments: PyTree) -> tuple[SidedProgram, Any]:
        """The program of `call`, and the structure of its result."""
        given, structure = flatten(arguments)
        types = tuple([(type(x), x.shape, x.dtype) for x in (*self._leaves, *given)])

        def make() -> tuple[SidedProgram, Any]:
            program, (_, result) = traced(self._flat(change), [self._leaves, *arguments])
            sided = SidedProgram(program, self._leaves, self.host.resident, self._runtime.mesh)
            return sided, flatten(result)[1]

        kind = change, structure, self._structure, self.host.resident
        return self._runtime.programs.get(kind, types, make, None)

    def _call(self, change: Callable[..., tuple[LocalTable, Any]], *arguments: PyTree) -> Any:
        program, result = self._compiled(change, arguments)
        self.num_changes += program.changes_arrays
        results = program.run([*self._leaves, *jax.tree.leaves(arguments)])
        self._keep({i: results.pop(i) for i in list(results) if i < len(self._leaves)})
        return result.unflatten(results.values())

    def _next_batch(
        self, job: Job, step: CachedStep | PulledStep
    ) -> tuple[PyTree, list[Any]] | None:
        """In a loop, the batch after the job's and its arrays, if a plan can be made for it now."""
        stream = self.feeding.stream
        if not (stream and stream.batch is job.batch):
            return None
        if not (job.is_step and step.foresight.is_from_batch):
            return None
        given = None if (batch := stream.peek()) is None else job.arrays_of(batch)
        return None if given is None else (batch, given)

    def _pulled_step(self, job: Job) -> PulledStep | None:
        # Rows in files are read ahead by Python, and rows that lag need the optimizer's state.
        if self.host.folder or self._lags or not self.host.tables or self._runtime.mesh.size > 1:
            return None

        def make() -> list[PulledStep | None]:
            with contextlib.suppress(Unforeseeable):
                return [PulledStep(job, self._model)]
            return [None]

        return job.programs.get((job.kind, self._model), job.shapes, make, job.what)[0]

    def _on_pulled_rows(self, step: PulledStep, job: Job) -> PyTree:
        if job.is_step:
            self._close_cache()
        else:
            self._write_back()
        following, inputs = self._next_batch(job, step), [*self._leaves, *job.fixed]
        ahead = self._ahead
        if ahead and ahead.batch is job.batch and ahead.step is step:
            plan, self._ahead = ahead.plan, None
        else:
            plan = step.plan(inputs + job.given)
        if following:
            self._ahead = _Ahead(following[0], step, step.plan(inputs + following[1]))
        sent, result = step.run(inputs + job.given, plan, self.feeding.capacities)
        if job.is_step:
            self.forget_prefetch()
            self.num_changes += 1
            self._keep(step.push(self._leaves, sent))
        return result

    def _capacities(self, size: float) -> dict[str, int]:
        """The capacities of the cache, as it is or as it would be opened."""
        if self._cache is not None and self._cache.size == self._runtime.cache:
            return self._cache.capacities
        named = by_name(self.types)
        # `jaxkv.grad` reads an array of integers whole, so slots could not serve it.
        tables = {name: named[name] for name in self.host.tables if is_trainable(named[name])}
        return capacities_for(tables, size)

    def _pushing_job(self, messages: Mapping[str, Any]) -> tuple[Job, dict[str, int]]:
        """A push as a job, and the capacities of a cache that has room for just its rows."""
        job = Job(_push, (), messages, True, self._runtime.programs, None)
        rows = [getattr(message, "rows", message) for message in messages.values()]
        entries = [own.values.shape[0] for own in rows if hasattr(own, "values")]
        return job, self._capacities(capacity_for(max(entries, default=0)))

    def _push_in_slots(self, messages: Mapping[str, Message]) -> bool:
        return bool(self.host.tables and self._through_cache(*self._pushing_job(messages)))

    def _cached_step(self, job: Job, capacities: dict[str, int]) -> CachedStep | None:
        def make() -> list[CachedStep | None]:
            try:
                return [CachedStep(job, self._model, capacities, not self._runtime.cache)]
            except Unforeseeable as reason:
                if self._runtime.cache and job.is_step:
                    warn(f"These steps pass the cache by, and cost as much as with none: {reason}")
                return [None]

        kind = job.kind, self._model, *capacities.values()
        return job.programs.get(kind, job.shapes, make, job.what)[0]

    def _through_cache(self, job: Job, capacities: dict[str, int]) -> tuple[PyTree] | None:
        is_open = self._cache is not None and self._cache.size == self._runtime.cache
        if not (job.is_step or is_open) or not (step := self._cached_step(job, capacities)):
            return None
        # Before any row moves, since the batches' source may itself read this table.
        following = self._next_batch(job, step)
        cache = self._cache if is_open and self._cache else self._open_cache(capacities)
        with cache.undisturbed():
            if job.is_step and cache.steps_to_sweep <= 0:
                self._sweep(cache)
            while True:
                ahead = cache.ahead
                if ahead and ahead.batch is job.batch and ahead.step is step:
                    slots = ahead.plan
                else:
                    cache.move(self._leaves)
                    if (step := self._cached_step(job, cache.capacities)) is None:
                        return None
                    slots = step.plan(cache, cache.in_slots(self._leaves) + job.fixed + job.given)
                if cache.move(self._leaves, may_grow=job.is_step):
                    break
                if not job.is_step:
                    return None
            inputs, self._hit_rate = cache.in_slots(self._leaves) + job.fixed, cache.hit_rate
            if following:
                cache.ahead = _Ahead(following[0], step, step.plan(cache, inputs + following[1]))
            try:
                changed, result = step.run(inputs + job.given, slots, len(self._leaves))
            except BaseException:  # A step that cannot be compiled has used nothing up.
                self.num_changes += any(isinstance(x, jax.Array) and x.is_deleted() for x in inputs)
                raise
            if job.is_step:
                self.num_changes += 1
                cache.take_step(changed)
                self._keep(changed)
        return (result,)

    def _open_cache(self, capacities: dict[str, int]) -> Cache:
        self._close_cache()
        owners, size = arrays_by_row(self.types, self.policy, capacities), self._runtime.cache
        places = replicated(host_mesh()), replicated(self._runtime.mesh if size else host_mesh())
        if size:
            self._keep(
                {i: moved(x, places[1]) for i, x in enumerate(self._leaves) if i not in owners}
            )
        self._cache = Cache(self._leaves, self._structure, owners, capacities, size, places)
        return self._cache

    def _sweep(self, cache: Cache) -> None:
        """Has the rows catch up that would otherwise outlive the history. No weight changes."""
        cache.show_homes(self._leaves)
        num_changes = self.num_changes
        for catch_up, ids in overdue_rows(self._leaves, self._structure, cache.owners):
            self.call(catch_up, ids, rows={catch_up.name: ids[ids < MAX_ROWS]})
        cache.steps_to_sweep, self.num_changes = SWEEP_INTERVAL, num_changes

    def _by_name(self) -> dict[str, Any]:
        return dict(zip(by_name(self.types), self._leaves, strict=False))

    def _flat(self, change: Callable[..., tuple[LocalTable, Any]]) -> Callable[..., Any]:
        def flat(leaves: list[Any], *arguments: Any) -> Any:
            params, opt_state = self._structure.unflatten(leaves)
            table, result = change(LocalTable(params, opt_state, self.policy), *arguments)
            return jax.tree.leaves(table.arrays()), result

        return flat

    def _pulled(self, source: Any, ids: Any) -> Any:
        source = source if isinstance(source, LookupTarget) else LookupTarget(source, False)
        self._write_back()
        index = [*self._by_name()].index(source.name)
        array, is_lagging = self._leaves[index], self._lags
        if ids is WHOLE and index in self.host.resident:
            return array
        if ids is WHOLE:
            if is_table_like(array.shape):
                warn(
                    f"All of the offloaded params{source.name} goes to the device, since it is "
                    "read in another way than by a lookup. Look up a part of its rows at a time."
                )
            return np.array(self._call(_Pull(source)) if is_lagging else array)
        if is_lagging:
            padded = np.pad(ids, (0, capacity_for(len(ids), sizes_per_doubling=1) - len(ids)))
            return np.asarray(self._call(_Pull(source), padded.astype(np.int32)))[: len(ids)]
        rows = np.asarray(array).reshape(source.shape(array))
        return rows.take(ids, 0, aligned((len(ids), *rows.shape[1:]), rows.dtype), "clip")


def _push(table: Any, grads: Any) -> tuple[Any, None]:
    return table.push_if_room(grads, True)[0], None


def _settle(table: LocalTable) -> tuple[LocalTable, None]:
    return table.with_arrays(*settle(*table.arrays())), None


@dataclasses.dataclass(frozen=True)
class _Reset:
    name: str

    def __call__(
        self, table: LocalTable, ids: jax.Array, rows: jax.Array
    ) -> tuple[LocalTable, None]:
        return table.reset(self.name, ids, rows), None


@dataclasses.dataclass(frozen=True)
class _Pull:
    source: LookupTarget

    def __call__(self, table: LocalTable, ids: Any = None) -> tuple[LocalTable, Any]:
        name = self.source.name
        return table, table.pull(name) if ids is None else self.source.rows_in(
            by_name(table.views())[name], ids
        )
