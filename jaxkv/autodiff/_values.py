"""The interpreter's values: arrays, tables whose casts are put off, and `Deferred` work."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import sparse
from jaxkv.sparse import TableView

from .deferred import Cause, Deferred, of_view


class LazyTable(NamedTuple):
    """A table whose casts and copies are put off, so that a lookup pays only for its rows.

    Attributes:
        array: The table as it came.
        mesh: The mesh that it came on.
        casts: The functions to apply to whatever is read from it.
        trained: If it stands for a stack of copies, whether a gradient flows through each.
        is_flattened: Whether `array` has stacked tables as one.
    """

    array: jax.Array | TableView
    mesh: jax.sharding.AbstractMesh
    casts: tuple[Callable[[jax.Array], jax.Array], ...] = ()
    trained: jax.Array | None = None
    is_flattened: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether `array` has the form that the program's equations expect."""
        return self.trained is None and not (self.is_flattened or isinstance(self.array, TableView))

    def then(self, cast: Callable[[jax.Array], jax.Array]) -> "LazyTable":
        return self._replace(casts=(*self.casts, cast))

    def cast(self, values: jax.Array) -> jax.Array:
        for cast in self.casts:
            values = cast(values)
        return values

    def whole(self, cause: Cause) -> jax.Array:
        return self._finished(cause.whole(self.array))

    def deferred(self) -> Deferred:
        assert isinstance(self.array, TableView)
        return of_view(self.array, self._finished, 0 if self.trained is None else self.trained.ndim)

    def _finished(self, values: jax.Array) -> jax.Array:
        values = self.cast(values)
        if self.trained is None:
            return values
        copies = lax.broadcast(values, self.trained.shape)
        return jnp.where(sparse.per_row(self.trained, copies), copies, lax.stop_gradient(copies))


def as_table(value: Any) -> LazyTable:
    return value if isinstance(value, LazyTable) else LazyTable(value, sparse.mesh_of(value))


def is_put_off(value: Any) -> bool:
    """Whether a value is a view, or work on one."""
    return isinstance(value.array if isinstance(value, LazyTable) else value, TableView | Deferred)


def as_deferred(value: Any, cause: Cause) -> Any:
    """A `Deferred` if the value is put off, and otherwise its array."""
    if isinstance(value, Deferred):
        return value
    table = as_table(value)
    is_view = isinstance(table.array, TableView) and _has_rows(table.array)
    return table.deferred() if is_view else table.whole(cause)


def _has_rows(view: TableView) -> bool:
    return view.type.ndim > 0 and view.type.shape[0] > 0


def as_arrays(values: Sequence[Any], cause: Cause) -> list[Any]:
    return [(x if isinstance(x, Deferred) else as_table(x)).whole(cause) for x in values]


def is_uncopied_view(value: Any) -> bool:
    """Whether a value is a view with its rows along the first axis, as a plan's inputs have."""
    table = as_table(value)
    return isinstance(table.array, TableView) and table.trained is None


def may_enter(value: Any) -> bool:
    """Whether a value may be taken as it is into a `while`, or a function with its own derivative.

    A view whose reads have effects is only noting ids, and reads zeros. Those effects would keep
    a loop in the program, and on zeros it might never end.
    """
    if isinstance(value, Deferred):
        return value.order is not None
    view, ids = as_table(value).array, jax.ShapeDtypeStruct((1,), jnp.int32)
    if not isinstance(view, TableView) or not _has_rows(view):
        return False
    return view.is_remote or not jax.make_jaxpr(lambda ids: view.rows(ids))(ids).effects
