"""Summing over synchronous workers, each of which then applies the sums to a copy of its own."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from jaxkv.core import flatten, is_narrow, sum_dtype, widen
from jaxkv.core.tracing import is_tracing
from jaxkv.distributed import SMALL_BYTES, Signature, SyncGroup, all_gather, all_sum, capacity_for
from jaxkv.kernels import kernels_identity

from ._host_rows import HostRows
from ._message import Message
from ._reducer import Messages, Reducer, Values
from ._transfer import outgoing


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerReducer(Reducer):
    """Exchanges messages on the host: at once, or inside `jit` each time that the program runs."""

    group: SyncGroup
    signature: Signature  # What all must agree on, besides the kinds of their messages.

    def reduce(self, values: Values, state: Any) -> tuple[Messages, Any]:
        is_eager = not is_tracing((values, state))
        if is_eager:
            values = {key: outgoing(own, state.get(key)) for key, own in values.items()}
        messages, residuals = self._own_messages(values, state)
        own = [message.leaving() for message in messages.values()]
        is_compiled = not is_eager and is_tracing(own)
        signature = dict(self.signature)
        for key, message in zip(messages, own, strict=True):
            signature[f"the push to {key!r}"] = _describe(message, is_compiled)
        if is_compiled:
            exchange = functools.partial(self._from_program, signature, self.group.uses_kernels)
            sums = io_callback(exchange, list(map(self._sum_type, own)), own, ordered=True)
        else:
            merged = [m.replace(rows=m.rows.merged()) if m.rows else m for m in own]
            sums = self._exchange(signature, False, merged)
        return dict(zip(messages, sums, strict=True)), residuals

    def _from_program(self, signature: Signature, has_kernels: bool, own: list[Message]) -> Any:
        """A running program cannot change its path, so a difference in kernels is refused."""
        kernels = kernels_identity() if has_kernels else "none"
        name = "the set of kernels, which JAXKV_KERNELS=0 turns off,"
        return self._exchange({**signature, name: kernels}, True, own)

    def _exchange(self, signature: Signature, is_compiled: bool, own: list[Message]) -> Any:
        """Sums all workers' messages. Devices sum large dense ones, unless a program is running."""
        dense: list[Any] = [None if m.dense is None else _widened(m.dense) for m in own]
        is_large = [not is_compiled and x is not None and x.nbytes > SMALL_BYTES for x in dense]
        listed = [
            message.replace(dense=None if large or x is None else np.asarray(x)[None])
            for message, x, large in zip(own, dense, is_large, strict=True)
        ]
        arrays, structure = flatten(jax.tree.map(np.asarray, listed))
        connection = self.group.connection
        call = f"step {connection.num_pushes + 1} ({'a compiled' if is_compiled else 'a'} push)"
        gathered = all_gather(self.group, call, signature, arrays, avoids_devices=is_compiled)
        connection.num_pushes += 1  # Not for a refused one, or the workers' counts could differ.
        by_key = zip(*map(structure.unflatten, gathered), strict=True)
        sums = [_joined(everyones, pads=not is_compiled) for everyones in by_key]
        return [
            total.replace(dense=all_sum(self.group, x)) if large else total
            for total, x, large in zip(sums, dense, is_large, strict=True)
        ]

    def _sum_type(self, own: Message) -> Message:
        def from_all(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.group.size * len(x), *x.shape[1:]), x.dtype)

        dense = None if own.dense is None else jax.eval_shape(widen, own.dense)
        return jax.tree.map(from_all, own.replace(dense=None)).replace(dense=dense)


def _widened(value: Any) -> Any:
    return widen(value) if is_narrow(value.dtype) else value


def _joined(everyones: Sequence[Message], pads: bool) -> Message:
    """The sum of one message from each worker. Padding lets the next program be used again."""
    dense, words, rows = zip(*((m.dense, m.words, m.rows) for m in everyones), strict=True)
    capacity = capacity_for(sum(len(part.ids) for part in rows)) if pads and rows[0] else None
    return everyones[0].replace(
        dense=None if dense[0] is None else np.asarray(functools.reduce(np.add, dense)[0]),
        words=None if words[0] is None else np.concatenate(words),
        rows=None if rows[0] is None else HostRows.joined(rows, capacity),
    )


def _describe(message: Message, is_compiled: bool) -> str:
    """Describes what must be the same in all workers' messages.

    Inside a compiled program, that includes the number of rows.
    """
    kinds = []
    if message.dense is not None:
        kinds.append(f"dense {sum_dtype(message.dense.dtype)}")
    if message.words is not None:
        kinds.append(f"{len(message.words)} compressed values")
    if (rows := message.rows) is not None:
        count, dtype = f"{len(rows.ids)} ", rows.values.dtype
        kind = "single rows" if rows.is_stacked else "rows"
        kinds.append(
            f"{count}{kind} of {dtype}" if is_compiled else f"{kind} of {sum_dtype(dtype)}"
        )
    return f"{' and '.join(kinds)} for shape {message.shape}"
