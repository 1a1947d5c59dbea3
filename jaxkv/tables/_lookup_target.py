"""What a lookup reads rows of."""

from typing import NamedTuple

import jax

from jaxkv.core import Shaped
from jaxkv.sparse import flat_shape, flattened, rows_of

from ._layout import RowLayout


class LookupTarget(NamedTuple):
    """A parameter by its name, or if it `is_flat`, the tables stacked in it as one table.

    A stack is read so on servers, and by `Trainer.apply` before a step has made one table of it.
    """

    name: str
    is_flat: bool

    def shape(self, like: Shaped) -> tuple[int, ...]:
        """The shape of what is looked up, given the parameter's type."""
        return flat_shape(like.shape) if self.is_flat else tuple(like.shape)

    def layout(self, layout: RowLayout, like: Shaped) -> RowLayout:
        """The layout of what is looked up, given the parameter's layout."""
        return layout.of_stack(like.shape) if self.is_flat else layout

    def rows_in(self, parameter: jax.Array, ids: jax.Array) -> jax.Array:
        return rows_of(flattened(parameter) if self.is_flat else parameter, ids)
