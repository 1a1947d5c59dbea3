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
from jaxkv.optim.catch_up import lags, settle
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

from ._placement import Host, arrays_by_row, filled, host_mesh, kept_alike, types_in
from ._programs import PrunedProgram, traced


@jax.tree_util.register_pytree_with_keys_class
class OffloadedTable(ExternalTable):
    """Dense parameters and their state are on the device, and all else on the host.

    The optimizer is traced once for the whole tree, and each side runs what its own arrays need of
    that. So a global norm sees all gradients.

    It is a handle, whose arrays a push replaces. As a pytree it is those arrays, so that a state
    can be copied with `jax.tree.map`.
    """

    is_offloaded = True

    def __init__(self, params: PyTree, opt_state: PyTree, host: Host, runtime: Runtime) -> None:
        self._leaves, self._structure = flatten((params, opt_state))
        self.host, self._runtime, self.policy = host, runtime, runtime.policy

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
        return types_in(self.arrays()[0])

    @property
    def feeding(self) -> Feeding:
        own = self._runtime.per_thread
        if not hasattr(own, "feeding"):
            own.feeding = Feeding()
        return own.feeding

    def bound(self, runtime: Runtime) -> Self:
        other = type(self)(*self.arrays(), self.host, runtime)
        other._leaves = self._leaves  # Both are handles of one table, and see its changes.
        return other

    def stored_weights(self) -> PyTree | None:
        params, opt_state = self.arrays()
        return None if lags(opt_state) else params

    def arrays(self) -> tuple[PyTree, PyTree]:
        return self._structure.unflatten(self._leaves)

    def with_arrays(self, params: PyTree, opt_state: PyTree) -> Self:
        self.forget_prefetch()
        return type(self)(params, opt_state, self.host, self._runtime)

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
        host = dataclasses.replace(self.host, resident=tuple(sorted(resident)) if is_apart else ())
        arrays = host.corrected((params, opt_state), self.policy, tables, self._runtime.mesh)
        return type(self)(*arrays, host, self._runtime)  # type: ignore[call-arg]

    def with_stacks(self, stacks: Stacks, transfer: Transfer) -> Self:
        self.forget_prefetch()
        arrays = flat_arrays(self.arrays(), self.policy.optimizer, stacks, kept_alike, transfer)
        return self.with_arrays(*arrays)

    def computed(self, function: Change, argument: PyTree, run: Run) -> PyTree:
        return self.call(function, argument)

    def changed(self, function: Change, argument: PyTree, run: Run) -> Self:
        self.forget_prefetch()
        self.call(function, argument)
        return self

    def call(self, change: Callable[..., tuple[LocalTable, Any]], *arguments: PyTree) -> Any:
        """Runs `change(table, *arguments)`, keeps the table that it gives, and returns its result.

        Equal functions share their compiled programs.
        """
        given, structure = flatten(arguments)
        inputs, count = [*self._leaves, *given], len(self._leaves)
        types = tuple([(type(x), x.shape, x.dtype) for x in inputs])

        def make() -> tuple[list[PrunedProgram], Any]:
            program, (_, result) = traced(self._flat(change), [self._leaves, *arguments])
            rest = set(range(len(program.out_avals))) - {*self.host.resident}
            sides = (self.host.resident, self._runtime.mesh), (rest, host_mesh())
            return [
                PrunedProgram(program, own, self._leaves, replicated(mesh)) for own, mesh in sides
            ], flatten(result)[1]

        kind = change, structure, self._structure, self.host.resident
        parts, result = self._runtime.programs.get(kind, types, make, None)
        fetched = [part.fetch(inputs) for part in parts]
        results: dict[int, Any] = {}
        self.num_changes += any(index < count for part in parts for index in part.writes)
        for part, own in zip(parts, fetched, strict=True):
            results |= part.run(own, inputs)
        self._leaves[:] = [results.pop(index, leaf) for index, leaf in enumerate(self._leaves)]
        return result.unflatten(results.values())

    def start_pull(
        self, wanted: Wanted, step: int | None = None
    ) -> Callable[[], dict[str, AnyArray]]:
        return lambda: {source: self._pulled(source, ids) for source, ids in wanted.items()}

    def meanwhile(self, wait: Callable[[], None]) -> None:
        wait()

    def outgoing(self, messages: Mapping[str, Message]) -> Mapping[str, Message]:
        return messages

    def send(self, messages: Mapping[str, Message], step: int | None = None) -> None:
        self.call(_push, messages)

    def reset(self, name: str, ids: AnyArray, rows: AnyArray) -> Self:
        self.forget_prefetch()
        self.call(_Reset(name), np.asarray(ids), np.asarray(rows))
        return self

    def weights(self) -> PyTree:
        def copy(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
            if not (like.shape and lags(self.arrays()[1])):
                return np.array(self._by_name()[name])
            whole = np.empty(like.shape, like.dtype)
            for start, stop in chunk_bounds(like):
                whole[start:stop] = self._pulled(name, np.arange(start, stop, dtype=np.int32))
            return whole

        return map_with_name(copy, self.types)

    def with_weights(self, weights: PyTree) -> Self:
        params, opt_state = self.arrays()
        params = jax.tree.map(filled, params, weights)
        if lags(opt_state):
            self.call(_settle)
        return self.with_arrays(params, self.arrays()[1])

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
        index = [*self._by_name()].index(source.name)
        array, is_lagging = self._leaves[index], lags(self.arrays()[1])
        if ids is WHOLE and index in self.host.resident:
            return array
        if ids is WHOLE:
            if is_table_like(array.shape):
                warn(
                    f"All of the offloaded params{source.name} goes to the device, since it is "
                    "read in another way than by a lookup. Look up a part of its rows at a time."
                )
            return np.array(self.call(_Pull(source)) if is_lagging else array)
        if is_lagging:
            padded = np.pad(ids, (0, capacity_for(len(ids), sizes_per_doubling=1) - len(ids)))
            return np.asarray(self.call(_Pull(source), padded.astype(np.int32)))[: len(ids)]
        rows = np.asarray(array).reshape(source.shape(array))
        return rows.take(ids, 0, aligned((len(ids), *rows.shape[1:]), rows.dtype), "clip")


def _push(table: LocalTable, grads: Any) -> tuple[LocalTable, None]:
    return table.push(grads), None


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
