"""The rows that batches have touched since an accumulating optimizer last stepped."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import sparse
from jaxkv.optim.step import pending_rows
from jaxkv.sparse import Gradient, RowSparse, RowStep

_Carry = TypeVar("_Carry")
_LEAST_ROUND = 1024  # The batch that ends a window may be far smaller than those before it.


class Window(NamedTuple):
    """A list of distinct rows, which is emptied without a write to any of them.

    Attributes:
        marks: For each row, the number of the last batch that touched it.
        touched: The ids, in its first `num_touched` places.
        num_touched: How many there are.
        opened: The number of the last batch before the window.
        latest: The number of the latest batch.
    """

    marks: jax.Array
    touched: jax.Array
    num_touched: jax.Array
    opened: jax.Array
    latest: jax.Array

    @classmethod
    def of(cls, sums: jax.Array) -> Self:
        """The window of the rows in which some sums are not zero. It reads them all."""
        flags = jnp.any(sums != 0, axis=tuple(range(1, sums.ndim)))
        ids, count = jnp.flatnonzero(flags, size=len(flags)), jnp.sum(flags, dtype=jnp.int32)
        return cls(
            flags.astype(jnp.int32), ids.astype(jnp.int32), count, jnp.int32(0), jnp.int32(1)
        )

    def including(self, grad: Gradient) -> Self:
        """The window after one more batch."""
        latest, num_rows = self.latest + 1, len(self.marks)
        if not isinstance(grad, RowSparse):
            every = jnp.arange(num_rows, dtype=jnp.int32)
            marks = jnp.full_like(self.marks, latest)
            return type(self)(marks, every, jnp.int32(num_rows), self.opened, latest)

        def mark(ids: jax.Array, *block: jax.Array) -> tuple[jax.Array, jax.Array]:
            old = block[-1]
            return jnp.where(old <= self.opened, ids, num_rows), jnp.maximum(old, latest)

        [(new, marks)] = sparse.visit_rows([RowStep(grad, None, self.marks, mark)], "listing rows")
        [(touched, count)] = pending_rows.appended([(self, new)])
        return type(self)(marks, touched, count, self.opened, latest)

    def earlier(self, condition: jax.Array, size: int) -> "Rounds":
        """If `condition` holds, the rows that the latest batch left out, about `size` at a time."""
        size = min(max(size, _LEAST_ROUND), len(self.marks))
        return Rounds(self, jnp.where(condition, -(-self.num_touched // size), 0), size)

    def emptied_if(self, condition: jax.Array) -> Self:
        return self._replace(
            num_touched=jnp.where(condition, 0, self.num_touched),
            opened=jnp.where(condition, self.latest, self.opened),
        )


class Rounds(NamedTuple):
    """A window's rows but for those of its latest batch, in `number` rounds of `size` places."""

    window: Window
    number: jax.Array
    size: int

    def fold(self, function: Callable[[jax.Array, _Carry], _Carry], first: _Carry) -> _Carry:
        """Calls `function` on the ids of each round, which have padding among them."""
        window = self.window

        def one(index: jax.Array, carry: _Carry) -> _Carry:
            ids = pending_rows.listed_ids(window, index * self.size, self.size)
            is_earlier = sparse.take_rows(window.marks, ids) < window.latest
            return function(jnp.where(is_earlier, ids, len(window.marks)), carry)

        return lax.fori_loop(jnp.int32(0), self.number, one, first)
