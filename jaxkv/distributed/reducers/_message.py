"""The one form in which values travel: between devices, between workers, and to servers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv.core import sum_dtype
from jaxkv.sparse import RowSparse, concatenate, is_row_sparse

from ._compression import Compression
from ._host_rows import HostRows
from ._sums import Value, sum_list
from ._transfer import receive

# Inlined, these serve eager calls and compiled ones alike.
_encode = jax.jit(Compression.encode_each, static_argnums=0, inline=True)
_decode = jax.jit(Compression.decode_sum, static_argnums=(0, 2), inline=True)
_sum = jax.jit(sum_list, inline=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Message:
    """Several values of one shape, to be summed. The fields of absent kinds of value are None.

    Attributes:
        dense: The sum of the dense values.
        words: In place of that, a row of compressed words for each of them.
        rows: The entries of the sparse values: a `RowSparse`, or `HostRows` on the way to a host.
        divisor: What the sum is divided by. It comes last, so compression sees the values as given.
    """

    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dense: Any = None
    words: Any = None
    rows: Any = None
    divisor: Any = None
    compression: Compression | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(
        cls,
        values: Sequence[Any],
        compression: Compression | None = None,
        residual: jax.Array | None = None,
    ) -> tuple["Message", jax.Array | None]:
        """Returns the message and the new residual. With no residual, nothing is compressed."""
        dense = {i: x for i, x in enumerate(values) if not isinstance(x, RowSparse | HostRows)}
        sparse = [x for i, x in enumerate(values) if i not in dense]
        shape, rows = values[0].shape, None
        if sparse:
            rows = concatenate(sparse) if is_row_sparse(sparse[0]) else HostRows.joined(sparse)
        if dense and residual is not None:
            words, residual = _encode(compression, dense, residual)
            return cls(shape, words=words, rows=rows, compression=compression), residual
        own = list(dense.values())
        return cls(shape, _sum(own) if len(own) > 1 else next(iter(own), None), rows=rows), residual

    @property
    def is_sparse(self) -> bool:
        return self.dense is None and self.words is None

    def is_valid_for(self, shape: tuple[int, ...]) -> bool:
        """Whether this is a well-formed message on the host for an array of `shape`."""
        dense, words, rows, codec = self.dense, self.words, self.rows, self.compression
        return (
            self.shape == shape
            and (
                dense is None or (dense.shape == shape and jnp.issubdtype(dense.dtype, jnp.number))
            )
            and (words is None or bool(codec and words.shape[1:] == (codec.num_words(shape),)))
            and (not self.is_sparse if rows is None else rows.is_valid_for(shape))
        )

    def replace(self, **changes: Any) -> "Message":
        return dataclasses.replace(self, **changes)

    def leaving(self) -> "Message":
        """This message in a form that can leave a compiled program."""
        return self.replace(rows=HostRows.of(self.rows)) if is_row_sparse(self.rows) else self

    def terms(self) -> list[Any]:
        """The values to sum, of which one at most is dense."""
        dense = self.dense
        if self.words is not None:
            dense = _decode(self.compression, self.words, self.shape)
        return [term for term in (dense, self.rows) if term is not None]

    def total(self) -> Value:
        """The sum over the divisor: rows if all values were sparse, or else float32 or wider."""
        return divided(sum_list([receive(term) for term in self.terms()]), self.divisor)


def as_message(gradient: Value | Message) -> Message:
    """A gradient or a message, in a form that can leave a compiled program."""
    return (gradient if isinstance(gradient, Message) else Message.of([gradient])[0]).leaving()


def as_gradient(gradient: Any) -> Any:
    """A gradient as it is, or the total of a message."""
    return gradient.total() if isinstance(gradient, Message) else gradient


def divided(value: Any, divisor: ArrayLike | None) -> Any:
    """Divides in float32 or wider, where small gradients cannot underflow. None is no divisor."""
    return value if divisor is None else value.astype(sum_dtype(value.dtype)) / divisor
