"""The table whose rows, and whose optimizer's work on them, are on the host."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkv.core import by_name, flatten, is_table_like, map_with_name, warn
from jaxkv.core.tracing import ProgramCache
from jaxkv.distributed import aligned, capacity_for, chunk_bounds, replicated
from jaxkv.distributed.reducers import Message
from jaxkv.optim.catch_up import lags, settle
from jaxkv.sparse import is_row_sparse
from jaxkv.tables import WHOLE, ExternalTable, Feeding, LocalTable, Policy, Source, Wanted

from ._placement import Host, arrays_by_row, filled, host_mesh, types_in
from ._programs import Part, traced

Change = Callable[..., tuple[LocalTable, Any]]
"""Takes a table of plain arrays and further arguments, and gives the next table and a result."""


class OffloadedTable(ExternalTable):
    """Dense parameters and their state are on the device, and all else on the host.

    The optimizer is traced once for the whole tree, and each side runs what its own arrays need of
    that. So a global norm sees all gradients.

    Attributes:
        has_changed: Whether the arrays that it was made of have been used up.
        has_stepped: Whether a push has begun.
        is_as_given: Whether all changes have been taken back.
    """

    def __init__(self, params: Any, opt_state: Any, host: Host, shared: "Shared") -> None:
        self._leaves, self._structure = flatten((params, opt_state))
        self.host, self._shared, self.has_changed = host, shared, False
        self.has_stepped = self.is_as_given = False
        self.policy, self.feeding, self.types = shared.policy, shared.feeding, types_in(params)

    def arrays(self) -> tuple[Any, Any]:
        return self._structure.unflatten(self._leaves)  # type: ignore[no-any-return]

    def with_arrays(self, params: Any, opt_state: Any) -> Self:
        self.forget_prefetch()
        return type(self)(params, opt_state, self.host, self._shared)

    def planned(self, grads: Mapping[str, Any]) -> Self:
        """Laid out for gradients of these types. It raises what a step with them would."""
        named, (params, opt_state) = by_name(self.types), self.arrays()
        tables = [name for name, grad in grads.items() if is_row_sparse(grad)]
        tables += [
            name for name, x in named.items() if name not in grads and is_table_like(x.shape)
        ]
        dense = [name for name, x in named.items() if name not in tables and x.shape]
        resident = {*arrays_by_row(self.types, self.policy, dense), *map([*named].index, dense)}
        program, _ = traced(self._flat(_push), [self._leaves, grads])
        needed = Part(program, resident, self._leaves, replicated(self._shared.mesh)).reads
        # Rows that lag are read through a history, which only the host has.
        is_apart = not lags(opt_state) and arrays_by_row(
            self.types, self.policy, tables
        ).keys().isdisjoint(needed)
        host = dataclasses.replace(self.host, resident=tuple(sorted(resident)) if is_apart else ())
        arrays = host.corrected((params, opt_state), self.policy, tables, self._shared.mesh)
        return type(self)(*arrays, host, self._shared)  # type: ignore[call-arg]

    def changed(self, change: Change, *arguments: Any) -> Any:
        """Runs a function that is its own key in a cache, and returns its result."""
        given, structure = flatten(arguments)
        inputs, count = [*self._leaves, *given], len(self._leaves)
        types = tuple([(type(x), x.shape, x.dtype) for x in inputs])

        def make() -> tuple[list[Part], Any]:
            program, (_, result) = traced(self._flat(change), [self._leaves, *arguments])
            rest = set(range(len(program.out_avals))) - {*self.host.resident}
            sides = (self.host.resident, self._shared.mesh), (rest, host_mesh())
            return [
                Part(program, own, self._leaves, replicated(mesh)) for own, mesh in sides
            ], flatten(result)[1]

        kind = change, structure, self._structure, self.host.resident
        parts, result = self._shared.programs.get(kind, types, make, None)
        fetched = [part.fetch(inputs) for part in parts]
        results: dict[int, Any] = {}
        self.has_changed |= any(index < count for part in parts for index in part.writes)
        for part, own in zip(parts, fetched, strict=True):
            results |= part.run(own, inputs)
        self._leaves = [results.pop(index, leaf) for index, leaf in enumerate(self._leaves)]
        return result.unflatten(results.values())

    def start_pull(self, wanted: Wanted, step: int | None = None) -> Callable[[], dict[str, Any]]:
        return lambda: {source: self._pulled(source, ids) for source, ids in wanted.items()}

    def meanwhile(self, wait: Callable[[], None]) -> None:
        wait()

    def outgoing(self, messages: Mapping[str, Message]) -> Mapping[str, Message]:
        return messages

    def send(self, messages: Mapping[str, Message], step: int | None = None) -> None:
        self.has_stepped = True
        self.changed(_push, messages)

    def reset(self, name: str, ids: Any, rows: Any) -> Self:
        self.forget_prefetch()
        self.changed(_Reset(name), np.asarray(ids), np.asarray(rows))
        return self

    def weights(self) -> Any:
        def copy(name: str, like: Any) -> np.ndarray:
            if not (like.shape and lags(self.arrays()[1])):
                return np.array(self._by_name()[name])
            whole = np.empty(like.shape, like.dtype)
            for start, stop in chunk_bounds(like):
                whole[start:stop] = self._pulled(name, np.arange(start, stop, dtype=np.int32))
            return whole

        return map_with_name(copy, self.types)

    def with_weights(self, weights: Any) -> Self:
        params, opt_state = self.arrays()
        params = jax.tree.map(filled, params, weights)
        if lags(opt_state):
            self.changed(_settle)
        return self.with_arrays(params, self.arrays()[1])

    def _by_name(self) -> dict[str, Any]:
        return dict(zip(by_name(self.types), self._leaves, strict=False))

    def _flat(self, change: Change) -> Callable[..., Any]:
        def flat(leaves: list[Any], *arguments: Any) -> Any:
            params, opt_state = self._structure.unflatten(leaves)
            table, result = change(LocalTable(params, opt_state, self.policy), *arguments)
            return jax.tree.leaves(table.arrays()), result

        return flat

    def _pulled(self, source: Any, ids: Any) -> Any:
        source = source if isinstance(source, Source) else Source(source, False)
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
            return np.array(self.changed(_Pull(source)) if is_lagging else array)
        if is_lagging:
            padded = np.pad(ids, (0, capacity_for(len(ids), sizes_per_doubling=1) - len(ids)))
            return np.asarray(self.changed(_Pull(source), padded.astype(np.int32)))[: len(ids)]
        rows = np.asarray(array).reshape(source.shape(array))
        return rows.take(ids, 0, aligned((len(ids), *rows.shape[1:]), rows.dtype), "clip")


@dataclasses.dataclass
class Shared:
    """What the tables of one trainer have in common, from step to step."""

    policy: Policy
    mesh: Mesh
    programs: ProgramCache = dataclasses.field(default_factory=ProgramCache)
    _threads: threading.local = dataclasses.field(default_factory=threading.local)

    @property
    def feeding(self) -> Feeding:
        """Each thread has its own, since each may train another state."""
        if not hasattr(self._threads, "feeding"):
            self._threads.feeding = Feeding()
        return self._threads.feeding  # type: ignore[no-any-return]


def _push(table: LocalTable, grads: Any) -> tuple[LocalTable, None]:
    return table.push(grads), None


def _settle(table: LocalTable) -> tuple[LocalTable, None]:
    return table.with_arrays(*settle(*table.arrays())), None


@dataclasses.dataclass(frozen=True)
class _Reset:
    name: str

    def __call__(self, table: LocalTable, ids: Any, rows: Any) -> tuple[LocalTable, None]:
        return table.reset(self.name, ids, rows), None


@dataclasses.dataclass(frozen=True)
class _Pull:
    source: Source

    def __call__(self, table: LocalTable, ids: Any = None) -> tuple[LocalTable, Any]:
        name = self.source.name
        return table, table.pull(name) if ids is None else self.source.rows_in(
            by_name(table.views())[name], ids
        )
