"""The table whose rows, and whose optimizer's work on them, are on the host."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxkv.core import AnyArray, PyTree, by_name, flatten, is_table_like, map_with_name, warn
from jaxkv.distributed import aligned, capacity_for, chunk_bounds, replicated
from jaxkv.distributed.reducers import Message
from jaxkv.kernels.core import note
from jaxkv.optim.catch_up import lags, settle
from jaxkv.optim.state import Unapplied, unapplied
from jaxkv.optim.step import Stacks
from jaxkv.sparse import is_row_sparse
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
    Wanted,
    flat_arrays,
)
from jaxkv.tables.cache import Cache

from ._jobs import Job, Model
from ._placement import Host, arrays_by_row, filled, kept_alike, types_in
from ._programs import PrunedProgram, SidedProgram, host_mesh, traced
from ._routes import Ahead, Routes, push


@jax.tree_util.register_pytree_with_keys_class
class OffloadedTable(ExternalTable):
    """Dense parameters and their state are on the device, and all else on the host.

    The optimizer is traced once for the whole tree, and each side runs what its own arrays need of
    that. So a global norm sees all gradients.

    It is a handle, whose arrays a push replaces. As a pytree it is those arrays, so that a state
    can be copied with `jax.tree.map`.

    While it has a cache, the tables among its leaves are out of date. Whatever reads them first has
    the cache write back, and whatever changes them on the host closes it, or borrows the rows.

    Attributes:
        leaves: The arrays of the parameters, and then those of the optimizer's state.
        ahead: In a loop without a cache, the plan for the next batch.
        hit_rate: That of the last job.
    """

    is_offloaded = True

    def __init__(self, params: PyTree, opt_state: PyTree, host: Host, runtime: Runtime) -> None:
        self.leaves, self._structure = flatten((params, opt_state))
        self.host, self.runtime, self.policy = host, runtime, runtime.policy
        self.cache: Cache | None = None
        self.ahead: Ahead | None = None
        self.hit_rate = 0.0

    @classmethod
    def unbound(cls, params: PyTree, opt_state: PyTree, host: Host) -> Self:
        """A table with no optimizer, for a trainer to bind and to step."""
        return cls(params, opt_state, host, Runtime(Policy(), host_mesh()))

    def __reduce__(self) -> tuple[Any, ...]:  # Devices and most optimizers cannot be pickled.
        return self.unbound, (*self.arrays(), self.host)

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[Host, Runtime]]:
        names = map(jax.tree_util.GetAttrKey, ("params", "opt_state"))
        return [*zip(names, self.arrays(), strict=True)], (self.host, self.runtime)

    @classmethod
    def tree_unflatten(cls, static: tuple[Host, Runtime], arrays: tuple[PyTree, PyTree]) -> Self:
        return cls(*arrays, *static)

    @functools.cached_property
    def types(self) -> PyTree:
        return types_in(self._tree()[0])

    @property
    def feeding(self) -> Feeding:
        own = self.runtime.per_thread
        if not hasattr(own, "feeding"):
            own.feeding = Feeding()
        return own.feeding

    def bound(self, runtime: Runtime) -> Self:
        other = type(self)(*self._tree(), self.host, runtime)
        # Both are handles of one table, and see its changes.
        other.leaves, other.cache = self.leaves, self.cache
        return other

    def stored_weights(self) -> PyTree | None:
        params, opt_state = self.arrays()
        return None if lags(opt_state) else params

    def arrays(self) -> tuple[PyTree, PyTree]:
        self.write_back()
        return self._tree()

    def with_arrays(self, params: PyTree, opt_state: PyTree) -> Self:
        self.forget_prefetch()
        return type(self)(params, opt_state, self.host, self.runtime)

    def with_opt_state(self, change: Callable[[PyTree], PyTree]) -> Self:
        params, opt_state = self._tree()
        other = self.with_arrays(params, change(opt_state))
        other.cache = self.cache  # No number that goes by row is changed.
        return other

    def unapplied(self) -> Unapplied:
        return unapplied(self._tree()[1])

    def metrics(self) -> dict[str, np.ndarray]:
        """What the last step adds to a trainer's metrics."""
        return {"cache/hit_rate": np.array(self.hit_rate, np.float32)} if self.runtime.cache else {}

    def planned(self, grads: Mapping[str, Any], replan: Replan, run: Run) -> Self:
        """Moves the dense arrays to the device. It raises what a step with `grads` would."""
        named, (params, opt_state) = by_name(self.types), self.arrays()
        tables = [name for name, grad in grads.items() if is_row_sparse(grad)]
        tables += [
            name for name, x in named.items() if name not in grads and is_table_like(x.shape)
        ]
        dense = [name for name, x in named.items() if name not in tables and x.shape]
        resident = {*arrays_by_row(self.types, self.policy, dense), *map([*named].index, dense)}
        program, _ = traced(self._flat(push), [self.leaves, grads])
        needed = PrunedProgram(program, resident, self.leaves, replicated(self.runtime.mesh)).reads
        # Rows that lag are read through a history, which only the host has.
        is_apart = not lags(opt_state) and arrays_by_row(
            self.types, self.policy, tables
        ).keys().isdisjoint(needed)
        host = Host(self.host.folder, tuple(sorted(resident)) if is_apart else (), tuple(tables))
        arrays = params, opt_state
        if not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.leaves):
            arrays = host.corrected(arrays, self.policy, tables, self.runtime.mesh)
        return type(self)(*arrays, host, self.runtime)  # type: ignore[call-arg]

    def with_stacks(self, stacks: Stacks, transfer: Transfer) -> Self:
        self.forget_prefetch()
        arrays = flat_arrays(self.arrays(), self.policy.optimizer, stacks, kept_alike, transfer)
        return self.with_arrays(*arrays)

    def computed(self, function: Change, argument: PyTree, run: Run) -> PyTree:
        self.write_back()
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
        if rows is None or self.cache is None:
            self.close_cache()
            return self._call(change, *arguments)
        with self.cache.lending(self.leaves, rows):
            return self._call(change, *arguments)

    def foresee(self, job: Job) -> tuple[PyTree] | None:
        """Does a job whose ids can be listed beforehand, and returns its result in a tuple.

        For any other it returns None, and `run` is the way.
        """
        return Routes(self).foresee(job)

    def lower(self, job: Job, grads: Mapping[str, Any]) -> None:
        """Lowers the programs of a step with gradients of these types, for `explain_kernels`."""
        if Routes(self).lower(job, grads):
            return
        if self.host.folder:
            note("stepping rows", "the optimizer cannot step some rows of a file by themselves")
        else:
            self._compiled(push, (grads,))[0].lower()

    def start_pull(
        self, wanted: Wanted, step: int | None = None
    ) -> Callable[[], dict[str, AnyArray]]:
        return lambda: {source: self._pulled(source, ids) for source, ids in wanted.items()}

    def meanwhile(self, wait: Callable[[], None]) -> None:
        wait()

    def outgoing(self, messages: Mapping[str, Message]) -> Mapping[str, Message]:
        return messages

    def send(self, messages: Mapping[str, Message], step: int | None = None) -> None:
        if not (
            self.host.folder and not self.runtime.cache and Routes(self).push_in_slots(messages)
        ):
            self.call(push, messages)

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

        self.write_back()
        return map_with_name(copy, self.types)

    def with_weights(self, weights: PyTree) -> Self:
        params, opt_state = self.arrays()
        params = jax.tree.map(filled, params, weights)
        if lags(opt_state):
            self.call(_settle)
        return self.with_arrays(params, self.arrays()[1])

    @functools.cached_property
    def model(self) -> Model:
        leaves, host = tuple(types_in(self.leaves)), self.host
        placed = host.tables, host.resident, self.policy, self.runtime.mesh
        return Model(self._structure, leaves, *placed)

    @functools.cached_property
    def has_lags(self) -> bool:
        return lags(self._tree()[1])

    def _tree(self) -> tuple[PyTree, PyTree]:
        return self._structure.unflatten(self.leaves)

    def write_back(self) -> None:
        if self.cache is not None:
            with self.cache.undisturbed():
                self.cache.write_back(self.leaves)

    def close_cache(self) -> None:
        self.write_back()
        self.cache = None

    def keep(self, changed: Mapping[int, Any]) -> None:
        for index, array in changed.items():
            self.leaves[index] = array

    def _compiled(self, change: Callable[..., Any], arguments: PyTree) -> tuple[SidedProgram, Any]:
        """The program of `call`, and the structure of its result."""
        given, structure = flatten(arguments)
        types = tuple([(type(x), x.shape, x.dtype) for x in (*self.leaves, *given)])

        def make() -> tuple[SidedProgram, Any]:
            program, (_, result) = traced(self._flat(change), [self.leaves, *arguments])
            sided = SidedProgram(program, self.leaves, self.host.resident, self.runtime.mesh)
            return sided, flatten(result)[1]

        kind = change, structure, self._structure, self.host.resident
        return self.runtime.programs.get(kind, types, make, None)

    def _call(self, change: Callable[..., tuple[LocalTable, Any]], *arguments: PyTree) -> Any:
        program, result = self._compiled(change, arguments)
        self.num_changes += program.changes_arrays
        results = program.run([*self.leaves, *jax.tree.leaves(arguments)])
        self.keep({i: results.pop(i) for i in list(results) if i < len(self.leaves)})
        return result.unflatten(results.values())

    def _by_name(self) -> dict[str, Any]:
        return dict(zip(by_name(self.types), self.leaves, strict=False))

    def _flat(self, change: Callable[..., tuple[LocalTable, Any]]) -> Callable[..., Any]:
        def flat(leaves: list[Any], *arguments: Any) -> Any:
            params, opt_state = self._structure.unflatten(leaves)
            table, result = change(LocalTable(params, opt_state, self.policy), *arguments)
            return jax.tree.leaves(table.arrays()), result

        return flat

    def _pulled(self, source: Any, ids: Any) -> Any:
        source = source if isinstance(source, LookupTarget) else LookupTarget(source, False)
        self.write_back()
        index = [*self._by_name()].index(source.name)
        array, is_lagging = self.leaves[index], self.has_lags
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
