"""A trainer's compiled programs. Those that return a state consume the one they are given."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import optax

from jaxkv.optim._current import settle
from jaxkv.optim._finite import all_finite
from jaxkv.sparse._evaluate import call_on_views
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.store._compression import Compression
from jaxkv.store._layout import replicated
from jaxkv.store._program_cache import ProgramCache
from jaxkv.train import _update
from jaxkv.train._batches import spread
from jaxkv.train._by_shape import BATCHES, GRADIENTS, ByShape
from jaxkv.train._engine import Stepped
from jaxkv.train._given_gradients import total
from jaxkv.train._gradients import Objective, Outcome
from jaxkv.train._placement import shardings_of
from jaxkv.train._shards import as_stored, as_views, like_shards
from jaxkv.train._state import TrainState


class Programs:
    """Holds the programs, so that each is compiled once for a trainer.

    Attributes:
        met_sparse: Whether any program has been traced with a sparse gradient.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        compression: Compression | None,
        uncompressed: Collection[Any],
    ) -> None:
        self._objective, self._optimizer, self._compression = objective, optimizer, compression
        self._mesh, self._uncompressed = objective.mesh, uncompressed
        self.met_sparse = False
        by_shape = functools.partial(ByShape, ProgramCache())
        self.step = by_shape(self._step, BATCHES, donate_argnums=0)
        self.apply_sum = by_shape(self._apply_sum, GRADIENTS, donate_argnums=0)
        self.apply_stacked = by_shape(self._apply_stacked, GRADIENTS, donate_argnums=0)
        self.apply_answer = by_shape(self._apply_answer, None, donate_argnums=0)
        self.gradients_of_parts = by_shape(self._gradients_of_parts, BATCHES)
        self.call = by_shape(self._call, BATCHES, function_at=0)
        self.settled = jax.jit(self._settled)
        self.current_params = jax.jit(lambda state: self._settled(state)[0])

    def _step(self, state: TrainState, batch: Any) -> Stepped:
        if self._compression is None:
            return self._conclude(state, *self._objective.of_whole_batch(state, batch))
        stacked, outcome = self._objective.of_each_part(state, batch)
        state, grads, finite = self._sum_over_devices(state, stacked, outcome.finite)
        mean = _update.divided(grads, self._mesh.size)
        return self._conclude(state, mean, outcome._replace(finite=finite))

    def _apply_sum(self, state: TrainState, batch_size: jax.Array, parts: list[Any]) -> TrainState:
        grads = total(_update.divided(parts, batch_size))
        return self._conclude(state, grads, None, all_finite(grads))[0]

    def _apply_stacked(self, state: TrainState, batch_size: jax.Array, stacked: Any) -> TrainState:
        state, grads, finite = self._sum_over_devices(state, stacked, True)
        return self._conclude(state, _update.divided(grads, batch_size), None, finite)[0]

    def _apply_answer(
        self, state: TrainState, finite: jax.Array, outcome: Outcome | None, grads: Any
    ) -> Stepped:
        """A custom store's sums may overflow, or hold another worker's NaN."""
        finite &= all_finite(grads)
        outcome = None if outcome is None else outcome._replace(finite=finite)
        return self._conclude(state, grads, outcome, finite)

    def _conclude(
        self, state: TrainState, grads: Any, outcome: Outcome | None, finite: Any = None
    ) -> Stepped:
        """With no `grads` the weights stay; with no `outcome` there was no call of the loss."""
        metrics: dict[str, Any] = {}
        if outcome is not None:
            finite = outcome.finite
            state, metrics = _update.record(state, outcome)
        if grads is not None:
            self.met_sparse |= any(map(is_row_sparse, jax.tree.leaves(grads, is_row_sparse)))
            state = _update.step_weights(state, grads, finite, self._optimizer, self._mesh)
        return _update.finished(state, finite, self._mesh), self._readable_everywhere(metrics)

    def _gradients_of_parts(self, state: TrainState, batch: Any) -> tuple[list[Any], Outcome]:
        """Each device's share of the mean gradient."""
        stacked, outcome = self._objective.of_each_part(state, batch)
        parts = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(self._mesh.size)]
        return _update.divided(parts, self._mesh.size), outcome

    def _settled(self, state: TrainState) -> tuple[Any, Any]:
        stored = state.stored_params, state.stored_opt_state
        settled = like_shards(settle(*as_stored(stored)), stored)
        return jax.lax.with_sharding_constraint(settled, shardings_of(stored, self._mesh))

    def _call(self, fun: Any, state: TrainState, batch: Any) -> Any:
        views = as_views(state.stored_params, state.stored_opt_state, self._mesh)
        batch = spread(batch, self._mesh)
        outputs = call_on_views(lambda params: fun(state.skeleton.fill(params), batch), views)
        return self._readable_everywhere(outputs)

    def _readable_everywhere(self, tree: Any) -> Any:
        """A worker can read only what its own devices hold."""
        if not self._mesh.is_multi_process:
            return tree
        return jax.lax.with_sharding_constraint(tree, replicated(self._mesh))

    def _sum_over_devices(
        self, state: TrainState, stacked: Any, finite: Any
    ) -> tuple[TrainState, Any, jax.Array]:
        return _update.sum_over_devices(
            state, stacked, finite, self._compression, self._uncompressed, self._mesh
        )
