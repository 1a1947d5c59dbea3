"""Where each array of an offloaded model lives, and making it there a few rows at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkv.core import LARGE_TABLE, PyTree, Shaped, by_name, flatten, is_trainable, map_with_name
from jaxkv.core.rowwise import fill_in_chunks, in_pieces
from jaxkv.distributed import chunk_bounds, meshes, placed_like, replicated
from jaxkv.distributed.streams import ArrayStream, DeviceStream, RowStream
from jaxkv.optim.state import Role, first_state_of_rows
from jaxkv.tables import Policy

from ._files import FileArray
from ._folder import Folder
from ._programs import PrunedProgram, host_mesh, traced


@dataclasses.dataclass(frozen=True)
class Host:
    """The host's memory, with a `folder` for the tables or without.

    Before any gradient is seen, all arrays are on the host, and the large ones in the folder.

    Attributes:
        resident: The numbers of the arrays, of the parameters and then the state, on the device.
        tables: The names of the parameters that are read by rows, once a gradient has shown them.
    """

    folder: Folder | None
    resident: tuple[int, ...] = ()
    tables: tuple[str, ...] = ()

    def template(self, types: PyTree, policy: Policy) -> tuple[PyTree, PyTree]:
        """The abstract parameters and optimizer state."""
        arrays = types, jax.eval_shape(lambda x: meshes.fresh_copies(policy.init(x)), types)
        large = {name for name, x in by_name(types).items() if math.prod(x.shape) >= LARGE_TABLE}
        leaves, structure = flatten(arrays)
        rows = arrays_by_row(types, policy, large)
        return structure.unflatten(self._like(x, i in rows) for i, x in enumerate(leaves))

    def first_arrays(
        self, types: PyTree, source: Any, is_made: bool, policy: Policy
    ) -> tuple[PyTree, PyTree]:
        """The initial parameters and optimizer state.

        `source` is the parameters, or, if `is_made`, a function that makes them.
        """
        like, like_state = self.template(types, policy)
        with jax.default_device(host_mesh().devices.item()):
            params = _made(source, like) if is_made else jax.tree.map(filled, like, source)
            return params, _first_state(params, like_state, policy)

    def corrected(
        self, arrays: tuple[PyTree, PyTree], policy: Policy, tables: Collection[str], mesh: Mesh
    ) -> PyTree:
        """The arrays once `tables` are known to be those that have sparse gradients."""
        (leaves, structure), rows = (
            flatten(arrays),
            arrays_by_row(types_in(arrays[0]), policy, tables),
        )

        def place(index: int, leaf: Any) -> Any:
            if index in self.resident:
                return meshes.copy_to_all(np.asarray(leaf), mesh)
            like = self._like(leaf, index in rows)
            is_there = isinstance(like, FileArray) == isinstance(leaf, FileArray)
            return leaf if is_there else filled(like, leaf)

        return structure.unflatten(map(place, range(len(leaves)), leaves))

    def _like(self, like: Shaped, is_by_row: bool) -> FileArray | jax.ShapeDtypeStruct:
        """The abstract form of an array: in a file, or else in memory.

        Counts and lists of rows always stay in memory, since they take only 4 bytes a row.
        """
        if self.folder and is_by_row and is_trainable(like) and math.prod(like.shape):
            return FileArray(self.folder, like)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=replicated(host_mesh()))


def kept_alike(old: Any, like: jax.ShapeDtypeStruct) -> FileArray | jax.ShapeDtypeStruct:
    """An abstract array of another type, in the place of `old`."""
    if isinstance(old, FileArray):
        return FileArray(old.folder, like)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=old.sharding)


def types_in(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def arrays_by_row(types: PyTree, policy: Policy, names: Collection[str]) -> dict[int, str]:
    """The numbers of some parameters and of their state by row, each with the parameter's name."""
    params = by_name(types)
    names = [name for name in names if params[name].shape and is_trainable(params[name])]
    spec = policy.spec(types, names)
    found = {index: name for index, name in enumerate(params) if name in names}
    state = zip(spec.owners, spec.roles, jax.tree.leaves(spec.state_types), strict=True)
    for index, (owner, role, like) in enumerate(state, start=len(params)):
        if role in (Role.ROWS, Role.IDS) and like.shape[0] == params[owner].shape[0]:
            found[index] = owner
    return found


def filled(like: Shaped, array: Any) -> FileArray | jax.Array:
    """A copy of an array in the place of `like`."""
    if not like.shape:
        return placed_like(np.asarray(array, like.dtype), like)
    rows = np.asarray(array) if isinstance(array, FileArray | list) else array
    return _holding(like, RowStream(like, lambda own: rows[own.start : own.stop]))


def _holding(like: Shaped, source: ArrayStream) -> FileArray | jax.Array:
    return (like if isinstance(like, FileArray) else DeviceStream(like)).filled(source)


def _in_chunks(rows_at: Callable[..., jax.Array], like: Shaped, *arrays: Any) -> ArrayStream:
    """`rows_at(ids, *rows)` for all ids, with those rows of `arrays`."""

    def chunk(size: int, start: jax.Array, *rows: jax.Array) -> jax.Array:
        return fill_in_chunks(lambda x: rows_at(start + x, *(own[x] for own in rows)), size)

    make = jax.jit(chunk, static_argnums=0)

    def read_rows(rows: range) -> jax.Array:
        given = (np.asarray(array)[rows.start : rows.stop] for array in arrays)
        return make(len(rows), np.int32(rows.start), *given)

    _, most_rows = chunk_bounds(max([like, *arrays], key=lambda x: math.prod(x.shape)))[0]
    return RowStream(like, read_rows, most_rows)


def _made(make: Callable[[], PyTree], like: PyTree) -> PyTree:
    names, streamed = list(by_name(like)), set()

    def others() -> list[Any]:
        pieces = dict(zip(names, in_pieces(make), strict=True))
        for name, own in by_name(like).items():
            pieces[name].warn_if_whole(f"params{name}")
            if math.prod(own.shape) >= LARGE_TABLE and not pieces[name].obstacle:
                streamed.add(name)
        return [None if name in streamed else piece.whole for name, piece in pieces.items()]

    wholes = dict(zip(names, jax.jit(others)(), strict=True))

    def array(name: str, own: Any) -> Any:
        if name not in streamed:
            return filled(own, wholes.pop(name))
        index = names.index(name)
        return _holding(own, _in_chunks(lambda ids: in_pieces(make)[index].rows(ids), own))

    return map_with_name(array, like)


def _first_state(params: PyTree, like: PyTree, policy: Policy) -> PyTree:
    """The arrays in files are made by rows, and all others by one program."""
    types, named, (leaves, structure) = types_in(params), by_name(params), flatten(like)
    in_files = [name for name, x in named.items() if isinstance(x, FileArray)]
    for index, name in arrays_by_row(types, policy, in_files).items():
        if (own := index - len(named)) >= 0 and isinstance(leaves[own], FileArray):
            rows_at = functools.partial(_state_rows, policy, types, name, own)
            leaves[own] = _holding(leaves[own], _in_chunks(rows_at, leaves[own], named[name]))
    program, _ = traced(lambda x: meshes.fresh_copies(policy.init(x)), [params])
    rest = [index for index, leaf in enumerate(leaves) if not isinstance(leaf, FileArray)]
    part, inputs = PrunedProgram(program, rest, [], replicated(host_mesh())), list(named.values())
    made = part.run(part.fetch(inputs), inputs)
    return structure.unflatten(made.get(index, leaf) for index, leaf in enumerate(leaves))


def _state_rows(policy: Policy, types: PyTree, name: str, index: int, ids: Any, rows: Any) -> Any:
    return first_state_of_rows(policy.optimizer, types, name, [index], ids, rows)[index]
