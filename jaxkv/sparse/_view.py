"""Tables that are not plain arrays, but can serve the lookups of an unmodified function."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from jaxkv.core import AnyArray, Shape
from jaxkv.core.tracing import jaxprs
from jaxkv.kernels import Lookup, take_rows

from ._stacks import flat_table, rows_of_fields


class Request(NamedTuple):
    """A lookup that has yet to be served. Its ids may have any shape, and are all in range."""

    view: "TableView"
    ids: jax.Array


class Unordered(NamedTuple):
    """All of a table's rows, as they are stored.

    Attributes:
        rows: The rows in any order, and some padding among them.
        ids: The id of each. That of padding is the number of rows or more.
        ordered: Takes an array and its axis that runs over `rows`, and gives it by id.
        order: Equal for tables whose `ids` are the same, which can then be combined as they are.
    """

    rows: jax.Array
    ids: jax.Array
    ordered: Callable[[jax.Array, int], jax.Array]
    order: Hashable = None


class TableView(abc.ABC):
    """Stands for a table among the differentiated arguments. The function sees an array.

    Attributes:
        is_remote: Whether its rows must be fetched from elsewhere.
        pools: Whether it has `pooled`.
    """

    is_remote = pools = False

    @property
    @abc.abstractmethod
    def type(self) -> jax.ShapeDtypeStruct:
        """The table's shape and dtype."""

    @abc.abstractmethod
    def rows(self, ids: jax.Array) -> jax.Array:
        """Reads the rows of a vector of ids, all in range."""

    @abc.abstractmethod
    def whole(self) -> jax.Array:
        """Reads the table, for any use but a lookup."""

    def pooled(self, lookup: Lookup) -> jax.Array:
        """The sums of a lookup's bags of this table, made without writing their rows out."""
        raise NotImplementedError

    def unordered(self) -> Unordered | None:
        """The rows for work that treats each by itself, if that is cheaper than `whole`."""
        return None

    def flattened(self) -> "TableView | jax.Array":
        """The tables that are stacked in this one, as one table."""
        return flat_table(self.whole())

    @classmethod
    def rows_of_each(cls, requests: Sequence[Request]) -> list[jax.Array]:
        """Serves several lookups of one model's remote tables. Each has its ids' axes first."""
        return [
            view.rows(ids.reshape(-1)).reshape(ids.shape + view.type.shape[1:])
            for view, ids in requests
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class StackView(TableView):
    """The view of one table, as a stack of `shape`. Its own rows are whole fields."""

    table: TableView
    shape: Shape

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.table.is_remote

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.table.type.dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        return self.table.rows(rows_of_fields(ids, self.shape)).reshape(len(ids), *self.shape[1:])

    def whole(self) -> jax.Array:
        return self.table.whole().reshape(self.shape)

    def flattened(self) -> TableView:
        return self.table


def serve(requests: Sequence[Request]) -> list[jax.Array]:
    """The rows of several lookups in one model's remote tables, fetched together."""

    def in_table(view: TableView, ids: jax.Array) -> Request:
        if not isinstance(view, StackView):
            return Request(view, ids)
        rows = rows_of_fields(ids, view.shape)
        return Request(view.table, rows.reshape(*ids.shape, view.shape[1]))

    own = [in_table(*request) for request in requests]
    return type(own[0].view).rows_of_each(own) if own else []


def type_of(leaf: ArrayLike | TableView) -> jax.ShapeDtypeStruct | jax.core.ShapedArray:
    """The shape and dtype of an array or a view."""
    return leaf.type if isinstance(leaf, TableView) else jax.typeof(leaf)


def rows_of(leaf: AnyArray | TableView, ids: jax.Array) -> jax.Array:
    """Rows of an array or a view."""
    return leaf.rows(ids) if isinstance(leaf, TableView) else take_rows(leaf, ids)


def flattened(leaf: Any) -> Any:
    """An array or a view of stacked tables, as one table."""
    return leaf.flattened() if isinstance(leaf, TableView) else flat_table(leaf)


def as_array(leaf: Any) -> Any:
    """The array itself, or the whole of a view."""
    return leaf.whole() if isinstance(leaf, TableView) else leaf


class _VaryingView(TableView):
    def __init__(self, view: TableView) -> None:
        self._view = view

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        like = self._view.type
        return jax.eval_shape(lambda: jaxprs.as_varying(jax.numpy.zeros(like.shape, like.dtype)))

    def rows(self, ids: jax.Array) -> jax.Array:
        return jaxprs.as_varying(self._view.rows(ids))

    def whole(self) -> jax.Array:
        return jaxprs.as_varying(self._view.whole())

    def flattened(self) -> Any:
        return as_own(self._view.flattened())


def as_own(leaf: Any) -> Any:
    """`as_varying`, for an array or a view."""
    if not isinstance(leaf, TableView):
        return jaxprs.as_varying(leaf)
    return _VaryingView(leaf) if jax.sharding.get_abstract_mesh().manual_axes else leaf
