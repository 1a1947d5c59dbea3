"""Scoring with an export, of which only the rows that are looked up are read."""

import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.autodiff import call_on_views
from jaxkv.batches import explaining_gaps
from jaxkv.core import (
    LARGE_TABLE,
    AnyArray,
    PathLike,
    PyTree,
    Shaped,
    by_name,
    is_table_like,
    map_with_name,
    types_of,
    warn,
)
from jaxkv.core.tracing import ProgramCache, fresh_jit, is_tracing
from jaxkv.distributed import chunk_bounds
from jaxkv.io.storage import exists
from jaxkv.kernels import Lookup, look_up, take_rows
from jaxkv.kernels.core import called_to_explain, is_stored
from jaxkv.keys import Vocabularies, check_limits, checked_function, rows_of
from jaxkv.sparse import TableView, flat_shape

from . import _quantize, _structure
from ._arrays import is_array
from ._export import file_at
from ._keys import ExportedVocabulary
from ._safetensors import DTYPES, MappedFile


def load(
    path: PathLike, like: PyTree = None, *, model_state_like: PyTree = None
) -> "ExportedModel":
    """Maps a file that `export` wrote. It runs no code from the file, and reads no table.

    Args:
        path: What `export` was given.
        like: The parameters' tree, if that has other nodes than dicts, lists and tuples. Its arrays
            may be `jax.ShapeDtypeStruct`s.
        model_state_like: The same for the model state.

    Raises:
        FileNotFoundError: There is no export at `path`.
        ValueError: The file is cut short or damaged, or `like` does not match it. In a file of more
            than 8 MB, damage to a row is found when that row is first read, or by `verify`.

    Examples:
        >>> import tempfile, jaxkv
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jaxkv.export(path, {"table": np.arange(4.0)})
        ...     load(path).apply(lambda params, ids: params["table"][ids], np.array([3, 1]))
        Array([3., 1.], dtype=float32)
    """
    if not (file := file_at(path)).is_file():
        advice = "Pass the path that was given to `export`."
        if os.path.isdir(path) and exists(file.parent):
            advice = "That is a checkpoint, which `jaxkv.restore` reads."
        raise FileNotFoundError(f"There is no export at {file}. {advice}")
    return ExportedModel(MappedFile(file), like, model_state_like)


class ExportedModel:
    """What `load` returns. Threads may share it.

    Attributes:
        vocabularies: By any of its columns, each vocabulary, with `find(ids)` and `items()`.
        quantized: How each quantized table is stored, by its `jax.tree_util.keystr`.
    """

    def __init__(self, file: MappedFile, like: PyTree, model_state_like: PyTree) -> None:
        self._file, self._params = file, _ExportedTree(file, "params", "like")
        self._model_state_like = model_state_like
        self._fill = self._params.filler(like)
        listed = file.description["vocabularies"]
        members = [ExportedVocabulary(file, x) for x in listed]
        self._vocabularies = Vocabularies([tuple(x["columns"]) for x in listed], members)
        self.vocabularies: Mapping[Any, Any] = self._vocabularies
        self.quantized = {name: x.kind for name, x in self._params.arrays.items() if x.kind}
        self._on_device: dict[str, jax.Array] = {}
        self._programs: ProgramCache[Any] = ProgramCache()
        self._lock = threading.Lock()
        self._damage: Exception | None = None

    @functools.cached_property
    def model_state(self) -> PyTree:
        """What the trainer's state had under this name, as NumPy arrays."""
        self._file.look_for_changes()
        tree = _ExportedTree(self._file, "model_state", "model_state_like")
        return tree.filler(self._model_state_like)({k: x.whole() for k, x in tree.arrays.items()})

    @called_to_explain
    def apply(self, fn: Callable[[PyTree, PyTree], PyTree], batch: PyTree) -> PyTree:
        """Returns `fn(params, batch)`, compiled, reading only the rows that it looks up.

        The batch is as for `Trainer.apply`, raw ids included.
        It is compiled for each `fn` and each shape of batch. A table that `fn` reads whole is put
        on the device once, with a warning.
        """
        if not callable(fn) or is_tracing():
            raise TypeError(
                "Call `apply(fn, batch)` with a function of (params, batch), and outside `jit`. It "
                "compiles that function itself."
            )
        self._file.look_for_changes()
        own = self._vocabularies
        batch = own.with_keys(batch, needs_all=False)
        rows = {name: own[name].find(keys) for name, keys in own.columns_in(batch).items()}
        return self._applied(jax.tree_util.Partial(fn), own.with_columns(batch, rows), rows)

    def params(self) -> PyTree:
        """All parameters, as NumPy arrays of the types that they were exported from."""
        self._file.look_for_changes()
        return self._fill({name: array.whole() for name, array in self._params.arrays.items()})

    def verify(self) -> None:
        """Reads the whole file, and raises `ValueError` if any of it is damaged."""
        self._file.look_for_changes()
        self._file.verify()

    @functools.cached_property
    def _mapped(self) -> dict[str, jax.Array]:
        """The large tables that a kernel can read where they lie in the file."""
        arrays = {name: x.mapped() for name, x in self._params.arrays.items() if not x.is_small}
        return {name: array for name, array in arrays.items() if array is not None}

    def _applied(self, fn: Callable[..., Any], batch: PyTree, rows: Mapping[Any, Any]) -> PyTree:
        """`apply` for a batch that has its vocabularies' `rows` in place of raw ids."""
        leaves, structure = jax.tree.flatten((fn, batch))
        mapped = {} if self._file.may_change or not _runs_on_first_cpu(leaves) else self._mapped
        kind: Any = structure, bool(mapped), *(getattr(x, "dtype", type(x)) for x in leaves)
        make = functools.partial(self._program, mapped, fn, batch)
        with self._lock, explaining_gaps(batch):
            shapes = tuple(map(np.shape, leaves))
            jitted, wholes, uses = self._programs.get(kind, shapes, make, "Batches")
            if uses.float_ids:
                uses.float_ids.check(batch)
        check_limits(self._vocabularies, uses.limits, rows)
        result = jax.block_until_ready(jitted(wholes, mapped, fn, batch))
        if self._damage is not None:
            raise self._damage
        self._file.look_for_changes()
        # A change may have come between the verifying of mapped rows and their reading.
        return self._applied(fn, batch, rows) if mapped and self._file.may_change else result

    def _program(
        self, mapped: dict[str, jax.Array], fn: Callable[..., Any], batch: PyTree
    ) -> tuple[Any, dict[str, jax.Array], Any]:
        """Returns the compiled function, the arrays that it reads whole, and its uses of rows.

        Those arrays are arguments, since constants would be compiled in. Tracing finds them.
        """
        arrays, uses = self._params.arrays, self._uses(fn, batch)
        needed = {name for name, x in arrays.items() if x.is_small} | self._on_device.keys()

        def call(
            wholes: dict[str, jax.Array], mapped: dict[str, jax.Array], fn: Any, batch: PyTree
        ) -> PyTree:
            lazy = arrays.keys() - wholes.keys()
            views = {
                x: _ExportedView(self, arrays[x], functools.partial(needed.add, x), mapped.get(x))
                for x in lazy
            }
            return call_on_views(lambda own: fn(self._fill(own), batch), wholes | views)

        jitted, wholes = fresh_jit(call), None
        while wholes is None or wholes.keys() != needed:
            wholes = {name: self._whole(name) for name in sorted(needed)}
            jitted.trace(wholes, mapped, fn, batch)
        return jitted, wholes, uses

    def _uses(self, fn: Callable[..., Any], batch: PyTree) -> Any:
        """Proves that `fn` uses the vocabularies' rows safely. Arrays go by their labels."""
        arrays, own, facts = self._params.arrays, self._vocabularies, []
        types = {
            x.label: _ExportedView(self, x, lambda: None).type for x in arrays.values() if not x.key
        }
        for name, member, record in zip(own.names, own.members, own.records, strict=True):
            rows = rows_of(name, member.num_rows, member.tables, record)
            rows = rows._replace(
                is_complete=bool(rows.tables) and not record.is_migrated,
                is_trusted=rows.is_trusted or record.is_migrated,
                is_used=not record.is_migrated and not member.is_empty,
                allows_ranges=True,
                states=functools.partial(self._state_tables, rows.tables),
            )
            facts.append(rows)

        def function(params: PyTree, _: None, __: None, batch: PyTree) -> tuple[PyTree, None]:
            named = {k: self._whole(k) if x.key else params[x.label] for k, x in arrays.items()}
            return fn(self._fill(named), batch), None

        keyed = [f"[{arrays[name].label!r}]" for name in self._file.description["keyed"]]
        given = types, None, None, types_of(batch)
        return checked_function(function, given, own, facts, keyed).uses

    def _state_tables(self, tables: Collection[str]) -> list[Any]:
        arrays = _ExportedTree(self._file, "model_state", "model_state_like").arrays.values()
        return [array.whole() for array in arrays if array.label in tables]

    def _whole(self, name: str) -> jax.Array:
        if name not in self._on_device:
            array = self._params.arrays[name]
            shape = array.type.shape
            is_stack = len(shape) > 2 and is_table_like(shape, axis=1)
            if not array.is_small and (is_table_like(shape) or is_stack):
                warn(
                    f"All of params{name} is read from {self._file.path} and kept on the device, "
                    "since it is used in another way than by a lookup."
                )
            with jax.ensure_compile_time_eval():
                self._on_device[name] = jax.device_put(array.whole())
        return self._on_device[name]


def _runs_on_first_cpu(arguments: Sequence[Any]) -> bool:
    """Whether a program runs where mapped tables lie. Anywhere else, it would be sent copies."""
    first = jax.local_devices()[0]
    is_default = jax.config.jax_default_device is None and jax.sharding.get_abstract_mesh().empty  # type: ignore[attr-defined]
    are_there = all(x.devices() == {first} for x in arguments if isinstance(x, jax.Array))
    return first.platform == "cpu" and is_default and are_there


class _ExportedArray:
    """One array of a file, as it was before it was quantized."""

    def __init__(self, file: MappedFile, described: Mapping[str, Any]) -> None:
        self._file, self._tensors = file, described["tensors"]
        self.label = self._tensors[0]
        self.kind, self.key = described["quantize"], described["key"]
        self.type = jax.ShapeDtypeStruct(tuple(described["shape"]), DTYPES[described["dtype"]])
        self.is_small = bool(self.key) or math.prod(self.type.shape) < LARGE_TABLE

    def rows(self, ids: Any, is_flat: bool = False) -> np.ndarray:
        """With `is_flat`, those of the tables that are stacked in it, as one table."""
        if is_flat and self.kind and self.type.ndim == 2:  # These rows are single numbers.
            ids, columns = np.divmod(ids, self.type.shape[1])
            return np.take_along_axis(self.rows(ids), columns[..., None], -1)[..., 0]
        shapes = (self._file.unverified(name).shape or (1,) for name in self._tensors)
        shapes = (flat_shape(shape) if is_flat else shape for shape in shapes)
        parts = [
            self._file.rows(x, ids, shape) for x, shape in zip(self._tensors, shapes, strict=True)
        ]
        return _quantize.decoded(self.kind, parts, self.type)

    def mapped(self) -> jax.Array | None:
        """The stored array without a copy, if kernels read its type and a cast loses nothing."""
        stored = self._file.unverified(self.label).dtype
        is_read = is_stored(stored) and self.type.dtype in (stored, np.float32)
        return self._file.on_device(self.label) if is_read else None

    def verify(self, ids: np.ndarray, shape: tuple[int, ...]) -> None:
        """Verifies some rows of the `mapped` array, taken to have `shape`."""
        self._file.verify_rows(self.label, ids, shape)

    def whole(self) -> AnyArray:
        array: Any = np.empty(self.type.shape or (1,), self.type.dtype)
        for start, stop in chunk_bounds(array):
            array[start:stop] = self.rows(slice(start, stop))
        array = array.reshape(self.type.shape)
        return jax.random.wrap_key_data(array, impl=self.key) if self.key else array


class _ExportedTree:
    """The parameters or the model state in a file.

    Args:
        root: The tree's name in the file.
        option: The name of `load`'s argument for its template.
    """

    def __init__(self, file: MappedFile, root: str, option: str) -> None:
        described, self._option = file.description[root], option
        self._subject = f"The {root} of the export at {file.path}"
        self.structure, self._numbers = described["structure"], described["numbers"]
        self.arrays = {name: _ExportedArray(file, x) for name, x in described["arrays"].items()}

    def filler(self, like: PyTree) -> Callable[[Mapping[str, Any]], Any]:
        """A function from the arrays by name to the tree."""
        if like is None and self.structure is None:
            raise ValueError(
                f"{self._subject} are not plain dicts, lists and tuples, and a file holds no code. "
                f"Give `load` such a tree as `{self._option}=`. Its arrays need no values."
            )
        if like is None:
            return lambda arrays: _structure.rebuilt(self.structure, map(arrays.get, self.arrays))
        leaves = by_name(like)
        problems = [
            f"{name or 'the root'} is not in it" for name in self.arrays if name not in leaves
        ]
        for name, leaf in leaves.items():
            if name not in self.arrays:
                is_lost = is_array(leaf) and name not in self._numbers
                problems += [f"{name} is not in the file"] * is_lost
            elif not self.arrays[name].key and np.shape(leaf) != self.arrays[name].type.shape:
                problems.append(
                    f"{name} has shape {np.shape(leaf)}, not {self.arrays[name].type.shape}"
                )
        if problems:
            raise ValueError(
                f"{self._subject} do not match `{self._option}`: {'; '.join(problems[:8])}. Build "
                "that the way the exported tree was built."
            )
        rest = map_with_name(
            lambda name, x: 0 if name in self.arrays else self._numbers.get(name, x), like
        )
        return lambda arrays: map_with_name(arrays.get, rest)


@dataclasses.dataclass(frozen=True, eq=False)
class _ExportedView(TableView):
    """An exported table inside a program.

    A callback verifies the rows that are read. It also reads them, unless the table is `mapped`.

    Attributes:
        need: Called if the program reads the whole table.
    """

    model: ExportedModel
    array: _ExportedArray
    need: Callable[[], None]
    mapped: jax.Array | None = None
    is_flat: bool = False

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        shape, dtype = self.array.type.shape, jax.dtypes.canonicalize_dtype(self.array.type.dtype)
        return jax.ShapeDtypeStruct(flat_shape(shape) if self.is_flat else shape, dtype)

    @property
    def pools(self) -> bool:  # type: ignore[override]
        return self.mapped is not None

    def rows(self, ids: jax.Array) -> jax.Array:
        like = self.type.update(shape=(len(ids), *self.type.shape[1:]))
        if self.mapped is None:
            return self._from_host(self._read, like, ids)
        table = self.mapped.reshape(self.type.shape)
        return take_rows(table, self._from_host(self._verified, ids, ids)).astype(like.dtype)

    def pooled(self, lookup: Lookup) -> jax.Array:
        assert self.mapped is not None
        ids = self._from_host(self._verified, lookup.ids, lookup.ids)
        table = self.mapped.reshape(self.type.shape)
        return look_up([dataclasses.replace(lookup, table=table, ids=ids, as_written=None)])[0]

    def whole(self) -> jax.Array:
        self.need()
        return jnp.zeros_like(self.type)

    def flattened(self) -> "_ExportedView":
        return dataclasses.replace(self, is_flat=True)

    def _from_host(
        self, function: Callable[[np.ndarray], np.ndarray], like: Shaped, ids: jax.Array
    ) -> jax.Array:
        """`function(ids)`, which has the type `like`. Damage is noted for `apply` to raise."""
        row_shape, dtype = like.shape[ids.ndim :], like.dtype

        def callback(ids: Any) -> np.ndarray:
            try:
                return function(np.asarray(ids)).astype(dtype, copy=False)
            except ValueError as error:  # A program cannot pass it on.
                self.model._damage = error
                return np.zeros(ids.shape + row_shape, dtype)

        return jax.pure_callback(callback, types_of(like), ids, vmap_method="expand_dims")

    def _read(self, ids: np.ndarray) -> np.ndarray:
        return self.array.rows(ids, self.is_flat)

    def _verified(self, ids: np.ndarray) -> np.ndarray:
        shape = self.type.shape
        self.array.verify(ids.clip(0, shape[0] - 1), shape)
        return ids
