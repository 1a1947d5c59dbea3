"""The rows that were pulled from an external table, and how a compiled program reads them."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxkv.core import PyTree, map_with_name
from jaxkv.core.tracing import Equation, evaluate, jaxprs
from jaxkv.distributed import aligned, capacity_for, constrained, replicated
from jaxkv.distributed.reducers import as_message
from jaxkv.sparse import MAX_ROWS, TableView, merge, mesh_of, take_rows

from ._lookup_target import LookupTarget

WHOLE = "whole"
"""Asks for all of an array, where a pull otherwise gives ids."""

Wanted = dict[Any, Any]
"""By an array's name, `WHOLE` or ids. Single rows of stacked tables go by a flat `LookupTarget`."""
StartPull = Callable[[Wanted], Callable[[], Any]]

# Programs find their rows by a ticket, so that they hold no table and serve any of its shapes.
_serving: dict[int, Callable[[str, np.ndarray], Any]] = {}
_HEARD = "jaxkv_heard_"
_tickets = itertools.cycle(range(2**16))


class PulledRows:
    """Some rows of a table, each id once and in order. Any not `wanted` is pulled when read."""

    def __init__(self, types: PyTree, wanted: Wanted) -> None:
        self._types, self.wanted = types, wanted
        self._rows: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._wholes: dict[str, np.ndarray] = {}
        self._arriving: list[tuple[Wanted, Callable[[], Any]]] = []
        self._failure: Exception | None = None

    def request(self, wanted: Wanted, start_pull: StartPull) -> None:
        """Asks for rows, which will be put over any that are here."""
        self._arriving.append((wanted, start_pull(wanted)))

    def wait(self) -> None:
        while self._arriving:
            wanted, arrive = self._arriving.pop(0)
            for name, rows in arrive().items():
                self._add(name, wanted[name], rows)

    def run(
        self,
        program: Callable[..., Any],
        start_pull: StartPull,
        capacities: dict[Hashable, int],
        meanwhile: Callable[[], object],
    ) -> PyTree:
        """Runs a program to its end, on a `PulledTable` that holds these rows."""
        held = {name: _padded(*own, capacities, name) for name, own in self._rows.items()}
        serve = functools.partial(self._read, start_pull)
        result = _run(program, serve, self._types, self._wholes, held, meanwhile)
        if self._failure is not None:
            raise self._failure
        return result

    def _add(self, name: str, ids: Any, rows: np.ndarray) -> None:
        if ids is WHOLE:
            self._wholes[name] = rows
            return
        if name in self._rows and self._holds(name, ids).all():
            known, old = self._rows[name]
            old = old if old.flags.writeable else old.copy()
            old[np.searchsorted(known, ids)] = rows
            ids, rows = known, old
        elif name in self._rows:  # `unique` keeps the first of a repeat, which is the new one.
            old_ids, old_rows = self._rows[name]
            ids, first = np.unique(np.concatenate([ids, old_ids]), return_index=True)
            rows = np.concatenate([rows, old_rows]).take(first, axis=0)
        self._rows[name] = ids, rows

    def _read(self, start_pull: StartPull, name: str, ids: np.ndarray) -> np.ndarray | None:
        try:
            if len(missing := ids[~self._holds(name, ids)]):
                self.request({name: np.unique(missing)}, start_pull)
                self.wait()
            if len(ids):
                known, rows = self._rows[name]
                return rows.take(np.searchsorted(known, ids), axis=0)
        except Exception as error:  # A program cannot pass it on.
            self._failure = error
        return None

    def _holds(self, name: str, ids: np.ndarray) -> np.ndarray:
        known = self._rows[name][0] if name in self._rows else ids[:0]
        if not len(known):
            return np.zeros(len(ids), bool)
        return known.take(np.searchsorted(known, ids), mode="clip") == ids


def _padded(
    ids: np.ndarray, rows: np.ndarray, capacities: dict[Hashable, int], name: Hashable
) -> tuple[np.ndarray, np.ndarray]:
    """Pads pulled ids and rows to a size that is likely to recur, since each size is compiled."""
    count, before = len(ids), capacities.get(name, 0)
    size = capacities[name] = capacity_for(count if count <= before else count + count // 8, before)
    padded = np.full(size, MAX_ROWS, np.int32), aligned((size, *rows.shape[1:]), rows.dtype)
    padded[0][:count], padded[1][:count], padded[1][count:] = ids, rows, 0
    return padded


def _distinct(parts: list[np.ndarray]) -> np.ndarray:
    """`np.unique`, which takes several times as long as sorting."""
    ids = np.sort(np.concatenate(parts))
    return ids[np.append(True, ids[1:] != ids[:-1])] if len(ids) else ids


def wanted_by(program: Callable[["PulledTable"], object], types: PyTree) -> Wanted:
    """What a program reads, as far as that does not depend on the weights."""
    heard = collections.defaultdict(list)
    table, _ = _run(program, lambda name, ids: heard[name].append(ids.copy()), types, None, {})
    for name, ids in zip(table.sources, table.rows, strict=True):
        heard[name].append(np.asarray(ids))
    rows = {name: _distinct(ids) for name, ids in heard.items()}
    return rows | dict.fromkeys(table.wholes, WHOLE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PulledTable:
    """An external table inside a program.

    Attributes:
        wholes: The arrays that are read whole, by name.
        rows: For each of the `sources`, the sorted ids of the rows that are here, and those rows.
        pushed: The messages of a push and whether to send them, once there has been one.
        types: The parameters' structure, and their shapes and dtypes.
        is_listening: Whether all reads as zeros, and is only noted. XLA drops all but the ids.
    """

    ticket: jax.Array | np.int32
    wholes: dict[str, Any]
    rows: list[Any]
    pushed: Any
    sources: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    types: PyTree = dataclasses.field(metadata={"static": True})
    is_listening: bool = dataclasses.field(metadata={"static": True})
    # A push can still fail after the program, and must then leave the state as it was.
    in_program: ClassVar[bool] = False

    @functools.cached_property
    def listened(self) -> list[Any]:
        """While a listening program is traced, what each of its lookups reads."""
        return []

    def having_heard(self, read: Callable[[], Any]) -> "PulledTable":
        """Traces `read`, and returns a table whose `rows` are the ids that it looks up.

        A listening view reports its ids by a callback, which takes longer than the rest of a step.
        So each callback outside loops and branches is dropped, and its ids become a result.
        """
        sources, heard = [], []

        def apply(equation: Equation, operands: list[Any]) -> list[Any]:
            if equation.outvars:
                return jaxprs.bind(equation, operands)
            if found := re.search(rf"{_HEARD}(\d+)", str(equation.source_info.name_stack)):
                sources.append(self.listened[int(found[1])])
                heard.append(operands[-1])
            return []

        evaluate(jax.make_jaxpr(lambda: [read(), None][1])(), [], apply)
        return dataclasses.replace(self, rows=heard, sources=tuple(sources))

    def views(self) -> PyTree:
        def view(name: str, like: jax.ShapeDtypeStruct) -> TableView | jax.Array:
            return self.wholes[name] if name in self.wholes else _PulledView(self, name, like)

        structure, leaves = self.types
        return map_with_name(view, structure.unflatten(leaves))

    def push(self, grads: Mapping[str, Any], finite: jax.Array | bool = True) -> "PulledTable":
        messages = {name: as_message(grad) for name, grad in grads.items()}
        return dataclasses.replace(self, wholes={}, rows=[], sources=(), pushed=(messages, finite))

    def push_if_room(
        self, grads: Mapping[str, Any], finite: jax.Array | bool
    ) -> tuple["PulledTable", jax.Array | bool]:
        return self.push(grads, finite), finite


class _PulledView(TableView):
    """Reads the rows that were pulled. Others, as those that weights choose, take a callback."""

    def __init__(self, table: PulledTable, name: Any, like: jax.ShapeDtypeStruct) -> None:
        self._table, self._name, self._like = table, name, like

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return self._like

    def rows(self, ids: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct((len(ids), *self._like.shape[1:]), self._like.dtype)
        ticket, serve = self._table.ticket, functools.partial(_serve, self._name)
        if self._table.is_listening:
            self._table.listened.append(self._name)
            with jax.named_scope(f"{_HEARD}{len(self._table.listened) - 1}"):
                jax.debug.callback(functools.partial(serve, None), ticket, ids)
            return jnp.zeros_like(like)

        def from_host() -> jax.Array:
            read = functools.partial(serve, like)
            whole = functools.partial(_whole, mesh_of(ids))
            return whole(
                jax.pure_callback(read, like, ticket, whole(ids), vmap_method="sequential")
            )

        if self._name not in self._table.sources:
            return from_host()
        known, rows = self._table.rows[self._table.sources.index(self._name)]
        # On a CPU, merging the two lists is ten times as quick as a binary search.
        count, segments = len(known), merge(jnp.concatenate([known, ids]), MAX_ROWS).segments
        firsts = jnp.full(len(segments) + 1, count, jnp.int32)
        places = firsts.at[segments[:count]].set(jnp.arange(count, dtype=jnp.int32))[
            segments[count:]
        ]
        are_here = jnp.all(places < count)
        return jax.lax.cond(are_here, lambda: take_rows(rows, places), from_host)

    def flattened(self) -> "_PulledView":
        source = LookupTarget(self._name, is_flat=True)
        return _PulledView(self._table, source, self._like.update(shape=source.shape(self._like)))

    def whole(self) -> jax.Array:
        # Listening notes the array here. A later program is given it whole, and gets no view of it.
        assert self._table.is_listening
        self._table.wholes[self._name] = ()
        return jnp.zeros_like(self._like)


def _whole(mesh: Mesh | AbstractMesh, array: jax.Array) -> jax.Array:
    """Replicates an array for a callback, which runs on one device. XLA would otherwise warn."""
    return constrained(array, replicated(mesh)) if mesh.size and not mesh.manual_axes else array


def _serve(name: str, like: jax.ShapeDtypeStruct, ticket: np.ndarray, ids: np.ndarray) -> Any:
    rows = _serving[int(ticket)](name, np.asarray(ids))
    return np.zeros(like.shape, like.dtype) if like is not None and rows is None else rows


def _run(
    program: Callable[..., Any],
    serve: Callable[..., Any],
    types: PyTree,
    wholes: dict[str, Any] | None,
    held: Any,
    meanwhile: Callable[[], object] = lambda: None,
) -> PyTree:
    """Runs a program on a `PulledTable`, and waits for it.

    If `wholes` is None, the program only reports which ids it would read.
    """
    leaves, structure = jax.tree.flatten(types)
    _serving[ticket := next(_tickets)] = serve
    sources = tuple(sorted(held, key=str))
    rows, static = (
        [held[name] for name in sources],
        (sources, (structure, (*leaves,)), wholes is None),
    )
    try:
        result = program(PulledTable(np.int32(ticket), wholes or {}, rows, None, *static))
        meanwhile()
        result = jax.block_until_ready(result)
        jax.effects_barrier()
        return result
    finally:
        del _serving[ticket]
