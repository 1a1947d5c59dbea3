"""Arrays on `Explicit` mesh axes, where JAX wants to be told how each result is split.

The entries of a RowSparse are whole on every device, since any of them may belong to any row.
On one device, and on `Auto` or `Manual` axes, nothing here adds an operation.
"""

from collections.abc import Hashable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkv.core import AnyArray


def split_of(array: AnyArray) -> tuple[Any, ...]:
    """The `Explicit` mesh axes that each axis of `array` is split over, if any."""
    return tuple(jax.typeof(array).sharding.spec) if isinstance(array, jax.Array) else ()


def sharding_on_mesh_of(array: jax.Array, *split: Any) -> NamedSharding:
    """A sharding over the devices of `array`, which needs no `jax.set_mesh` around it."""
    holder = jax.typeof(array) if isinstance(array, jax.core.Tracer) else array
    return NamedSharding(holder.sharding.mesh, PartitionSpec(*split))  # type: ignore[union-attr]


def unsplit(array: Any) -> Any:
    """Makes an array that is split over `Explicit` axes whole on every device."""
    return jax.reshard(array, sharding_on_mesh_of(array)) if any(split_of(array)) else array


def mesh_of(value: Any) -> AbstractMesh:
    """The abstract mesh of an array, or the current one for a value that has none."""
    mesh = jax.typeof(value).sharding.mesh if isinstance(value, jax.Array) else None
    return jax.sharding.get_abstract_mesh() if mesh is None or mesh.empty else mesh


def moved_to(mesh: AbstractMesh, array: jax.Array) -> jax.Array:
    """Replicates `array` on `mesh`, if that is its own but for which axes are `Explicit`."""
    own = mesh_of(array)
    is_twin = own.axis_names == mesh.axis_names and own.manual_axes == mesh.manual_axes
    if not is_twin or own.explicit_axes == mesh.explicit_axes:
        return array
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.reshard(array, PartitionSpec())


def varying_like(array: Any, *others: Any) -> Any:
    """Inside `shard_map`, types `array` as differing between devices wherever `others` do.

    The branches of a `cond` must agree in that, and so must the turns of a loop.
    """

    def axes(x: Any) -> frozenset[Hashable]:
        typed = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
        return frozenset(getattr(typed.manual_axis_type, "varying", ()))

    if not jax.sharding.get_abstract_mesh().manual_axes:
        return array
    missing = frozenset().union(*map(axes, others)) - axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def rows_sharding(table: jax.Array, ids: jax.Array) -> NamedSharding | None:
    """The `out_sharding` of a lookup: split as the ids are. None where JAX needs none."""
    split = [array for array in (ids, table) if any(split_of(array))]
    return sharding_on_mesh_of(split[0], *split_of(ids)) if split else None
