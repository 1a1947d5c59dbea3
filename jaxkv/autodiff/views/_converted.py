"""A table whose casts and copies are put off, so that a lookup pays only for its own rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import sparse
from jaxkv.sparse import TableView, Unordered

from ._gathering import Consumer, DerivedView


@dataclasses.dataclass(frozen=True, eq=False)
class ConvertedView(DerivedView):
    """An array or a view, after the casts and copies that a plan follows it through.

    Attributes:
        source: The table as it came.
        mesh: The mesh that it came on.
        casts: The functions to apply to whatever is read from it.
        trained: If it stands for copies along leading axes, whether a gradient flows through each.
        is_flattened: Whether `source` has stacked tables as one.
    """

    source: jax.Array | TableView
    mesh: jax.sharding.AbstractMesh
    casts: tuple[Callable[[jax.Array], jax.Array], ...] = ()
    trained: jax.Array | None = None
    is_flattened: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether `source` is an array of the shape that the program's equations expect."""
        return self.trained is None and not (
            self.is_flattened or isinstance(self.source, TableView)
        )

    @property
    def axis(self) -> int:
        return 0 if self.trained is None else self.trained.ndim

    @property
    def count(self) -> int:
        return int(sparse.type_of(self.source).shape[0])

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self._converted, sparse.type_of(self.source))

    def rows(self, ids: jax.Array) -> jax.Array:
        return self._converted(sparse.rows_of(self.source, ids))

    def whole(self) -> jax.Array:
        return self._converted(sparse.as_array(self.source))

    def whole_for(self, consumer: Consumer) -> jax.Array:
        return self._converted(consumer.array(self.source))

    def unordered(self) -> Unordered | None:
        found = self.source.unordered() if isinstance(self.source, TableView) else None
        return None if found is None else found._replace(rows=self._converted(found.rows))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def then(self, cast: Callable[[jax.Array], jax.Array]) -> Self:
        """This view with one more cast."""
        return self.replace(casts=(*self.casts, cast))

    def cast(self, values: jax.Array) -> jax.Array:
        for cast in self.casts:
            values = cast(values)
        return values

    def _converted(self, values: jax.Array) -> jax.Array:
        values = self.cast(values)
        if self.trained is None:
            return values
        copies = lax.broadcast(values, self.trained.shape)
        return jnp.where(sparse.per_row(self.trained, copies), copies, lax.stop_gradient(copies))


def as_converted(table: Any) -> ConvertedView:
    """An array or a view, with no casts or copies if it has had none yet."""
    if isinstance(table, ConvertedView):
        return table
    return ConvertedView(table, sparse.mesh_of(table))


def is_view(value: object) -> bool:
    """Whether a value is made from a view, unlike an array and its casts."""
    return isinstance(value.source if isinstance(value, ConvertedView) else value, TableView)


def view_or_array(value: Any, consumer: Consumer) -> Any:
    """A `DerivedView` if the value is a view that has rows, and otherwise its array."""
    if not is_view(value):
        return consumer.array(value)
    if isinstance(value, DerivedView) and not isinstance(value, ConvertedView):
        return value
    view = as_converted(value)
    shape = sparse.type_of(view.source).shape
    return view if shape and shape[0] else consumer.array(view)
