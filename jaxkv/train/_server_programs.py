"""The compiled programs of a worker whose weights are on servers."""

import collections
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.optim._finite import all_finite
from jaxkv.optim._trees import check_gradient
from jaxkv.sparse._evaluate import call_on_views
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.store._compression import Compression
from jaxkv.store._program_cache import ProgramCache
from jaxkv.store.servers._blocks import Parcel
from jaxkv.store.servers._holding import WHOLE
from jaxkv.store.servers._link import Link
from jaxkv.train import _update
from jaxkv.train._by_shape import BATCHES, GRADIENTS, ByShape
from jaxkv.train._given_gradients import total
from jaxkv.train._gradients import Objective
from jaxkv.train._pulled_rows import ListeningTable, PulledRows, PulledTable, Wanted
from jaxkv.train._state import TrainState


class ServerPrograms:
    """For parameters of one structure and shapes. A state comes here without its store."""

    def __init__(
        self,
        objective: Objective,
        types: Any,
        link: Link,
        compression: Compression | None,
        uncompressed: Collection[Any],
    ) -> None:
        self._objective, self._types, self._dealer = objective, types, link.dealer
        self._part = link.team.rank if link.team.size > 1 else None
        self._compression, self._uncompressed = compression, uncompressed
        self._structure: Any = jax.tree.structure(types)
        self._heard: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        self._pulled: Any = None
        by_shape = functools.partial(ByShape, ProgramCache())
        self._listen = by_shape(self._listening, None, function_at=0)
        self.step = by_shape(self._step, BATCHES)
        self.call = by_shape(self._call, BATCHES, function_at=1)
        self.pack_sum = by_shape(self._pack_sum, GRADIENTS)

    def wanted(self, fn: Any, state: TrainState, batch: Any, steps_ahead: int = 0) -> Wanted:
        """What the loss, or else `fn`, will read, as far as that does not depend on the weights."""
        self._heard.clear()
        wholes, done = self._listen(fn, state, np.int32(steps_ahead), batch)
        done.block_until_ready()
        jax.effects_barrier()
        rows = {index: np.unique(np.concatenate(ids)) for index, ids in self._heard.items()}
        return rows | dict.fromkeys(wholes, WHOLE)

    def run(self, program: Any, pulled: PulledRows, *arguments: Any) -> Any:
        """Runs `step` or `call` to its end, on pulled rows."""
        self._pulled = pulled
        try:
            result = jax.block_until_ready(program(pulled.wholes, *arguments))
        finally:
            self._pulled = None
        if pulled.failure is not None:
            raise pulled.failure
        return result

    def _listening(self, fn: Any, state: TrainState, steps_ahead: Any, batch: Any) -> Any:
        wholes: dict[int, Any] = {}

        def hear(index: int, ids: Any) -> None:
            self._heard[index].append(np.array(ids))

        leaves = enumerate(jax.tree.leaves(self._types))
        views = self._structure.unflatten(ListeningTable(i, x, hear, wholes) for i, x in leaves)
        state = state.replace(step=state.step + steps_ahead)
        if fn is None:
            self._objective.of_views(state, views, batch, self._part)
        else:
            _call_on(fn, state, views, batch)
        return wholes, state.step

    def _views(self, wholes: dict[int, Any]) -> Any:
        def read(index: int, ids: Any) -> np.ndarray:
            return self._pulled.read(index, ids)

        return self._structure.unflatten(
            wholes[index] if index in wholes else PulledTable(index, like, read, wholes)
            for index, like in enumerate(jax.tree.leaves(self._types))
        )

    def _step(self, wholes: dict[int, Any], state: TrainState, batch: Any) -> Any:
        grads, outcome = self._objective.of_views(state, self._views(wholes), batch, self._part)
        state, metrics = _update.record(state, outcome)
        return *self._packed(state, grads, outcome.finite), metrics

    def _call(self, wholes: dict[int, Any], fn: Any, state: TrainState, batch: Any) -> Any:
        return _call_on(fn, state, self._views(wholes), batch)

    def _pack_sum(self, state: TrainState, divisor: Any, parts: list[Any]) -> Any:
        grads = total(_update.divided(parts, divisor))
        finite = all_finite(grads)
        return *self._packed(state, grads, finite), finite

    def _packed(self, state: TrainState, grads: Any, finite: Any) -> tuple[TrainState, list[Any]]:
        """The state after a step, and a parcel for each array."""
        parcels, residuals = [], dict(state.residuals or {})
        named = jax.tree.leaves_with_path(self._types)
        for (path, like), grad in zip(named, self._structure.flatten_up_to(grads), strict=True):
            name, old = jax.tree_util.keystr(path), None
            if grad is None:
                parcels.append(Parcel())
                continue
            check_gradient(name, grad, like)
            if self._compression and not is_row_sparse(grad) and name not in self._uncompressed:
                old = residuals.get(name, jnp.zeros((1, *like.shape), jnp.float32))
            parcel, new = self._dealer.pack([grad], self._compression, old)
            parcels.append(parcel)
            if old is not None:
                residuals[name] = jnp.where(finite, new, old)
        state = state.replace(residuals=None if self._compression is None else residuals)
        return _update.finished(state, finite, self._objective.mesh), parcels


def _call_on(fn: Any, state: TrainState, views: Any, batch: Any) -> Any:
    return call_on_views(lambda params: fn(state.skeleton.fill(params), batch), views)
