"""Running a function on a loaded model, of which only the rows that are looked up are read."""

import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.autodiff import call_on_views
from jaxkv.batches import explaining_gaps
from jaxkv.core import PyTree, Shape, Shaped, is_table_like, types_of, warn
from jaxkv.core.tracing import ProgramCache, fresh_jit
from jaxkv.kernels import Lookup, look_up
from jaxkv.keys import Vocabularies, check_limits, checked_function, key_numbers, rows_of
from jaxkv.sparse import TableView, flat_shape

from ._closures import PartsRead
from ._snapshot import Snapshot

Fill = Callable[[Mapping[str, Any]], PyTree]
"""Makes a tree from its arrays by name."""

Mapped = tuple[jax.Array, jax.Array]
"""A table's stored rows and its appendix."""


class _Versions:
    """The scorers that share programs. A program is told by a number whose rows to read."""

    def __init__(self) -> None:
        self.scorers: Any = weakref.WeakValueDictionary()
        self.numbers = itertools.count()


class Scorer:
    """Compiles and runs functions on one snapshot.

    Args:
        fill: Makes the parameters' tree.
        earlier: The scorer of the snapshot before, whose programs are used if they are still right.
    """

    def __init__(self, snapshot: Snapshot, fill: Fill, earlier: "Scorer | None") -> None:
        self.snapshot, self._fill, self._arrays = snapshot, fill, snapshot.trees["params"]
        columns = [tuple(x.described["columns"]) for x in snapshot.vocabularies]
        self.vocabularies = Vocabularies(columns, snapshot.vocabularies)
        self.damage: Exception | None = None
        self._lock, self._versions = threading.Lock(), _Versions()
        self._programs: ProgramCache[Any] = ProgramCache()
        self._wholes = {name for name, array in self._arrays.items() if array.is_small}
        self.parts_read: PartsRead = earlier.parts_read if earlier else PartsRead()
        if earlier is not None:
            programs = earlier._programs.copy()  # First, so that all their reads are on record.
            if self.parts_read.let_programs_pass(earlier.snapshot, snapshot):
                self._versions, self._programs = earlier._versions, programs
                self._wholes |= earlier._wholes.copy()
        self._number = np.int32(next(self._versions.numbers))
        self._versions.scorers[int(self._number)] = self

    def apply(self, fn: Callable[..., Any], batch: PyTree) -> PyTree:
        batch = self.vocabularies.with_keys(batch, needs_all=False)  # A stream is read only once.
        return self.snapshot.file.unchanged_during(functools.partial(self._applied, fn, batch))

    def _applied(self, fn: Callable[..., Any], batch: PyTree) -> PyTree:
        own = self.vocabularies
        rows = {
            name: own[name].rows_of(key_numbers(keys.array))  # type: ignore[attr-defined]
            for name, keys in own.columns_in(batch).items()
        }
        return self._on_rows(jax.tree_util.Partial(fn), own.with_columns(batch, rows), rows)

    @functools.cached_property
    def _mapped(self) -> dict[str, Mapped]:
        """The large tables that a kernel can read where they lie."""
        arrays = {name: x.mapped() for name, x in self._arrays.items() if not x.is_small}
        return {name: pair for name, pair in arrays.items() if pair is not None}

    @functools.cached_property
    def _capacities(self) -> tuple[Any, ...]:
        return tuple((name, len(appendix)) for name, (_, appendix) in self._mapped.items())

    def _on_rows(self, fn: Callable[..., Any], batch: PyTree, rows: Mapping[Any, Any]) -> PyTree:
        """`apply` for a batch that has its vocabularies' `rows` in place of raw ids."""
        (leaves, structure), file = jax.tree.flatten((fn, batch)), self.snapshot.file
        mapped = {} if file.may_change or not _runs_on_first_cpu(leaves) else self._mapped
        kind: Any = structure, self._capacities if mapped else ()
        kind += tuple(getattr(x, "dtype", type(x)) for x in leaves)

        def make() -> Any:
            with self.parts_read.tracing(self.snapshot):
                return self._program(mapped, fn, batch)

        with self._lock, explaining_gaps(batch):
            shapes = tuple(map(np.shape, leaves))
            jitted, names, uses = self._programs.get(kind, shapes, make, "Batches")
            wholes = {name: self._arrays[name].on_device() for name in names}
            if uses.float_ids:
                uses.float_ids.check(batch)
        check_limits(self.vocabularies, uses.limits, rows)
        result = jax.block_until_ready(jitted(self._number, wholes, mapped, fn, batch))
        if self.damage is not None:
            raise self.damage
        return result

    def _program(
        self, mapped: dict[str, Mapped], fn: Callable[..., Any], batch: PyTree
    ) -> tuple[Any, list[str], Any]:
        """Returns the compiled function, the arrays that it reads whole, and its uses of rows.

        Those arrays are arguments, since constants would be compiled in. Tracing finds them. The
        function holds no snapshot, so that it keeps no old rows alive.
        """
        uses, needed = self._uses(fn, batch), set(self._wholes)
        types = {name: (x.type, x.layout.num_rows) for name, x in self._arrays.items()}
        fill, scorers = self._fill, self._versions.scorers

        def call(number: Any, wholes: Any, mapped: Any, fn: Any, batch: PyTree) -> PyTree:
            views = {
                x: _ExportedView(scorers, number, x, *types[x], needed.add, mapped.get(x))
                for x in types.keys() - wholes.keys()
            }
            return call_on_views(lambda own: fn(fill(own), batch), wholes | views)

        jitted, wholes = fresh_jit(call), None
        while wholes is None or wholes.keys() != needed:
            wholes = {name: self._whole(name) for name in sorted(needed)}
            jitted.trace(self._number, wholes, mapped, fn, batch)
        return jitted, list(wholes), uses

    def _uses(self, fn: Callable[..., Any], batch: PyTree) -> Any:
        """Proves that `fn` uses the vocabularies' rows safely. Arrays go by their labels."""
        arrays, own, facts = self._arrays, self.vocabularies, []
        keys = {name: x.on_device() for name, x in arrays.items() if x.layout.key}
        types = {x.label: _on_device(x.type) for name, x in arrays.items() if name not in keys}
        for name, member, record in zip(own.names, own.members, own.records, strict=True):
            rows = rows_of(name, member.num_rows, member.tables, record)
            rows = rows._replace(
                is_complete=bool(rows.tables) and not record.is_migrated,
                is_trusted=rows.is_trusted or record.is_migrated,
                is_used=not record.is_migrated and member.size > 0,
                allows_ranges=True,
                states=functools.partial(self._state_tables, rows.tables),
            )
            facts.append(rows)

        def function(params: PyTree, _: None, __: None, batch: PyTree) -> tuple[PyTree, None]:
            named = {k: keys[k] if k in keys else params[x.label] for k, x in arrays.items()}
            return fn(self._fill(named), batch), None

        keyed = [f"[{arrays[name].label!r}]" for name in self.snapshot.description["keyed"]]
        given = types, None, None, types_of(batch)
        return checked_function(function, given, own, facts, keyed).uses

    def _state_tables(self, tables: Collection[str]) -> list[Any]:
        arrays = self.snapshot.trees["model_state"].values()
        return [array.whole() for array in arrays if array.label in tables]

    def _whole(self, name: str) -> jax.Array:
        shape = self._arrays[name].type.shape
        is_stack = len(shape) > 2 and is_table_like(shape, axis=1)
        if name not in self._wholes and (is_table_like(shape) or is_stack):
            warn(
                f"All of params{name} is read from {self.snapshot.file.name} and kept on the "
                "device, since it is used in another way than by a lookup. To find the best of all "
                "its rows, call `top_k`."
            )
        self._wholes.add(name)
        return self._arrays[name].on_device()


def _runs_on_first_cpu(arguments: Sequence[Any]) -> bool:
    """Whether a program runs where mapped tables lie. Anywhere else, it would be sent copies."""
    first = jax.local_devices()[0]
    is_default = jax.config.jax_default_device is None and jax.sharding.get_abstract_mesh().empty  # type: ignore[attr-defined]
    are_there = all(x.devices() == {first} for x in arguments if isinstance(x, jax.Array))
    return first.platform == "cpu" and is_default and are_there


def _on_device(like: Shaped) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, jax.dtypes.canonicalize_dtype(like.dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class _ExportedView(TableView):
    """An exported table inside a program.

    A callback finds and verifies the rows that are read. It also reads them, unless the table is
    `mapped`. Bags are summed by one operation either way, and so to the same bits.

    Attributes:
        number: That of the scorer whose rows to read.
        stored: The array's type in the export.
        num_rows: As its layout counts them. `mapped` serves only a view that counts alike.
        need: Is given the name if the program reads the whole table.
    """

    scorers: Mapping[int, Scorer]
    number: jax.Array
    name: str
    stored: jax.ShapeDtypeStruct
    num_rows: int
    need: Callable[[str], None]
    mapped: Mapped | None
    is_flat: bool = False

    pools = True

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        like = _on_device(self.stored)
        return like.update(shape=flat_shape(like.shape)) if self.is_flat else like

    def rows(self, ids: jax.Array) -> jax.Array:
        if not self._is_mapped:
            return self._read(ids)
        return self._in_place(Lookup(self, ids)).astype(self.type.dtype)  # type: ignore[arg-type]

    def pooled(self, lookup: Lookup) -> jax.Array:
        lookup = dataclasses.replace(lookup, as_written=None, indices=())
        if self._is_mapped:
            return self._in_place(lookup)
        ids, count = lookup.ids, self.type.shape[0]
        places = jnp.arange(ids.size).reshape(ids.shape)
        if lookup.fill is not None:
            places = jnp.where((ids >= 0) & (ids < count), places, -1)
        rows = self._read(ids.reshape(-1))
        return look_up([dataclasses.replace(lookup, table=rows, ids=places)])[0]

    def whole(self) -> jax.Array:
        self.need(self.name)
        return jnp.zeros_like(self.type)

    def flattened(self) -> "_ExportedView":
        return dataclasses.replace(self, is_flat=True)

    @property
    def _is_mapped(self) -> bool:
        return self.mapped is not None and self.type.shape[0] == self.num_rows

    def _in_place(self, lookup: Lookup) -> jax.Array:
        assert self.mapped is not None
        fills, like = lookup.fill is not None, jax.ShapeDtypeStruct(lookup.ids.shape, np.int32)

        def find(array: Any, ids: np.ndarray, nearest: np.ndarray) -> np.ndarray:
            places = array.verified_places(nearest)
            return np.where(ids == nearest, places, -1) if fills else places

        (table, appendix), ids = self.mapped, self._from_host(find, like, lookup.ids)
        return look_up([dataclasses.replace(lookup, table=table, appendix=appendix, ids=ids)])[0]

    def _read(self, ids: jax.Array) -> jax.Array:
        shape: Shape = self.type.shape
        like = self.type.update(shape=(len(ids), *shape[1:]))
        return self._from_host(lambda array, _, nearest: array.rows(nearest, shape), like, ids)

    def _from_host(self, function: Callable[..., np.ndarray], like: Shaped, ids: Any) -> jax.Array:
        """`function(array, ids, nearest rows)`, of the type `like`. `apply` raises any damage."""
        row_shape, dtype, last = like.shape[ids.ndim :], like.dtype, self.type.shape[0] - 1
        scorers, name = self.scorers, self.name

        def callback(number: Any, ids: Any) -> np.ndarray:
            scorer, ids = scorers[np.asarray(number).item()], np.asarray(ids)
            array = scorer.snapshot.trees["params"][name]
            try:
                return function(array, ids, ids.clip(0, last)).astype(dtype, copy=False)
            except ValueError as error:  # A program cannot pass it on.
                scorer.damage = error
                return np.zeros(ids.shape + row_shape, dtype)

        return jax.pure_callback(callback, like, self.number, ids, vmap_method="expand_dims")
