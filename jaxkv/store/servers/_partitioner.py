"""Splitting arrays, ids and messages among the servers, and refusing what cannot be split."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv.core import KVStoreError, PyTree, Shape, Shaped, by_name, map_with_name
from jaxkv.distributed.reducers import Compression, HostRows, Message
from jaxkv.optim.state import StateSpec
from jaxkv.optim.step import Stacks
from jaxkv.optim.wrappers import stacked, without_declaration
from jaxkv.tables import WHOLE, LookupTarget, Policy, RowLayout

_select = jax.jit(Compression.select, static_argnums=(0, 2, 3))


@dataclasses.dataclass(frozen=True)
class Partitioner:
    """Splits an array by rows. If it has fewer rows than there are servers, each holds a copy."""

    num_servers: int

    def layout(self, like: Shaped | Message) -> RowLayout:
        rows = like.shape[0] if like.shape else 0
        return RowLayout(rows, self.num_servers if rows >= self.num_servers else 1)

    def split_layouts(self, types: PyTree) -> dict[str, RowLayout]:
        """The layout of each parameter that is split, by name."""
        layouts = {name: self.layout(like) for name, like in by_name(types).items()}
        return {name: layout for name, layout in layouts.items() if layout.num_shards > 1}

    def block_shape(self, like: Shaped | Message, server: int) -> Shape:
        layout = self.layout(like)
        is_whole = layout.num_shards == 1
        return like.shape if is_whole else (len(layout.ids_of(server)), *like.shape[1:])

    def split_message(self, message: Message) -> list[Message]:
        """Each server's part of a message on the host. Each row is sent once."""
        layout, rows = self.layout(message), message.rows
        if layout.num_shards == 1:
            return [message.replace(rows=rows and rows.merged())] * self.num_servers
        parts = [self._dense_part(message, layout, server) for server in range(self.num_servers)]
        if rows is None:
            return parts
        layout = layout.of_stack(rows.shape) if rows.is_stacked else layout
        rows = rows.merged(layout.places(rows.ids))
        owners, ids = layout.locate(rows.ids)
        starts = np.searchsorted(owners, np.arange(self.num_servers + 1))
        return [
            part.replace(
                rows=HostRows(
                    ids[a:b], rows.counts[a:b], rows.values[a:b], part.shape, rows.is_stacked
                )
            )
            for part, (a, b) in zip(parts, itertools.pairwise(starts), strict=True)
        ]

    def split_request(self, source: LookupTarget, like: Shaped, wanted: Any) -> list[Any]:
        """What to ask each server for: nothing (None), `WHOLE`, or some of its rows."""
        layout = source.layout(self.layout(like), like)
        if wanted is None or wanted is WHOLE or layout.num_shards == 1:
            return [wanted if s < layout.num_shards else None for s in range(self.num_servers)]
        owners, rows = layout.locate(wanted)
        return [rows[owners == server] for server in range(self.num_servers)]

    def join_answers(
        self, source: LookupTarget, like: Shaped, wanted: Any, blocks: Sequence[np.ndarray]
    ) -> np.ndarray:
        """The rows that were wanted, from the answers of those that `split_request` asked."""
        layout = source.layout(self.layout(like), like)
        if wanted is WHOLE or layout.num_shards == 1:
            return layout.interleaved(blocks)
        rows = np.empty((len(wanted), *source.shape(like)[1:]), like.dtype)
        owners, _ = layout.locate(wanted)
        for server, block in enumerate(blocks):
            rows[owners == server] = block
        return rows

    def _dense_part(self, message: Message, layout: RowLayout, server: int) -> Message:
        dense, words, ids = message.dense, message.words, layout.ids_of(server)
        if dense is not None:
            dense = np.asarray(layout.block(dense, server), order="C")
        if words is not None:
            words = np.asarray(_select(message.compression, words, message.shape, ids))
        return message.replace(shape=self.block_shape(message, server), dense=dense, words=words)


def checked_spec(policy: Policy, types: PyTree, partitioner: Partitioner) -> StateSpec:
    """The state spec of a policy, if that is known to go row by row for dense pushes."""
    layouts = partitioner.split_layouts(types)
    spec = policy.spec(types, layouts)
    if not (layouts and policy.takes_gradients):
        return spec
    sizes = [  # The first server has the most rows, and the last the fewest.
        {name: len(layout.ids_of(server)) for name, layout in layouts.items()}
        for server in (0, partitioner.num_servers - 1)
    ]
    try:
        _refuse(spec.probe.dense_dependence(sizes))
    except (AttributeError, jax.errors.JAXTypeError) as error:
        if policy.updater is None:
            raise
        raise KVStoreError(
            "Several servers each compile the updater for their own rows, so it must be a pure "
            "function that also takes a dense sum and does not go by row ids. Use num_servers=1, "
            "or an optimizer."
        ) from error
    if not spec.goes_by_row(sizes[0]):
        raise KVStoreError(
            "The optimizer's state does not go row by row, so it cannot be split over servers. "
            "Use num_servers=1."
        )
    return spec


def undeclared(policy: Policy) -> tuple[Policy, Callable[[PyTree], Stacks]]:
    """The policy without `jaxkv.stacked` around its optimizer, and what gives that one's stacks."""
    optimizer, declared = without_declaration(policy.optimizer)
    return dataclasses.replace(policy, optimizer=optimizer), declared


def declaring(policy: Policy, params: PyTree, stacks: Collection[str]) -> Policy:
    """The policy whose optimizer knows that the parameters named are stacks of tables."""
    flags = map_with_name(lambda name, _: name in stacks, params)
    return policy.with_optimizer(stacked(policy.optimizer, flags))


def check_sparse_push(spec: StateSpec, sparse: Collection[str]) -> None:
    """Refuses an optimizer that mixes rows when the leaves named in `sparse` get only rows."""
    _refuse(spec.sparse_mixing(sparse, may_mix_entries=False))


def _refuse(dependence: str | None) -> None:
    if dependence:
        raise KVStoreError(
            f"This update {dependence}, but each server sees only its own rows, under other ids. "
            "Use num_servers=1, or a rule that treats each row alike and by itself; norms and "
            "checks for NaN do not. Choose masks and labels by name."
        )
