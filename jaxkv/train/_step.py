"""The one training step: differentiate, reduce, apply. A table's `run` prepares for it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxkv.autodiff import call_on_views
from jaxkv.distributed import constrained, replicated
from jaxkv.reducers import Parts, StepReducer
from jaxkv.tables import Run
from jaxkv.tracing import ProgramCache

from ._batches import spread
from ._objective import Objective, Outcome
from ._program import BATCHES, GRADIENTS, Program
from ._state import Progress

Stepped = tuple[Any, tuple[Progress, Any, dict[str, Any]]]
"""The next table; and the next progress, the reducer's next state, and the metrics."""

_NO_STEP = 2**32 - 1  # Folded into a key, it gives one that no step is handed.


class TrainingStep:
    """A trainer's compiled programs. Each takes a table first, as `Table.run` hands it over.

    Args:
        objective: The loss.
        reducer: How gradients are summed.
        run: What calls a program.
        consumes: Whether a step reuses the memory of all that it changes.

    Attributes:
        on_batch: Takes the table, the progress, the reducer's state and a batch.
        on_gradients: The same, with None and `Parts` in place of the batch.
        call: Takes the table, a function of the parameters and a batch, the progress and the batch.
        listen: Only reads the table as `call` would, or with no function as `on_batch` would.
    """

    def __init__(self, objective: Objective, reducer: StepReducer, run: Run, consumes: bool):
        self._objective, self._reducer, self._mesh = objective, reducer, objective.mesh
        program = functools.partial(Program, ProgramCache(), run)
        self.call, self.listen = program(self._call, BATCHES), program(self._listen, None)
        donated = (0, 1, 2) if consumes else ()
        self.on_batch: Callable[..., Stepped] = self._step
        self.on_gradients: Callable[..., Stepped] = self._learn
        self._gradients: Callable[..., Any] = self._differentiate
        self._update: Callable[..., Any] = self._apply
        if reducer.is_compiled:
            self.on_batch = program(self._step, BATCHES, donated)
            self.on_gradients = program(self._learn, GRADIENTS, donated)
        else:  # The same code runs in Python, with a program on either side of the reducer.
            self._gradients = program(self._differentiate, BATCHES)
            self._update = program(self._apply, None, donated[:2])

    def _step(self, table: Any, progress: Progress, reducer_state: Any, batch: Any) -> Stepped:
        parts, outcome = self._gradients(table, progress, batch)
        return self._learn(table, progress, reducer_state, outcome, parts)

    def _learn(
        self, table: Any, progress: Progress, reducer_state: Any, outcome: Any, parts: Parts
    ) -> Stepped:
        """With no `outcome`, the gradients are a caller's."""
        finite = True if outcome is None else outcome.finite
        grads, reducer_state, finite = self._reducer.mean(parts, reducer_state, finite)
        table, progress, metrics = self._update(table, progress, outcome, finite, grads)
        return table, (progress, reducer_state, metrics)

    def _differentiate(self, table: Any, progress: Progress, batch: Any) -> tuple[Parts, Outcome]:
        if self._reducer.takes_parts:
            stacked, outcome = self._objective.of_each_part(table, progress, batch)
            return self._reducer.of_devices(stacked), outcome
        grads, outcome = self._objective.of_whole_batch(table, progress, batch)
        return Parts.of([grads]), outcome

    def _apply(self, table: Any, progress: Progress, outcome: Any, finite: Any, grads: Any) -> Any:
        metrics = {"skipped": ~finite}
        if grads is not None:
            table = table.push(grads, finite)
        if outcome is not None:
            progress, metrics = _after(progress, outcome, finite), outcome.metrics | metrics
        count = jnp.where(finite, optax.safe_increment(progress.step), progress.step)
        progress = constrained(progress._replace(step=count), replicated(self._mesh))
        return table, progress, self._readable_everywhere(metrics)

    def _call(self, table: Any, fn: Any, progress: Progress, batch: Any) -> Any:
        fill, batch = progress.skeleton.fill, spread(batch, self._mesh)
        return self._readable_everywhere(call_on_views(lambda x: fn(fill(x), batch), table.views()))

    def _listen(self, table: Any, fn: Any, progress: Progress, steps_ahead: Any, batch: Any) -> Any:
        progress = progress._replace(step=progress.step + steps_ahead)
        if fn is None:
            self._differentiate(table, progress, batch)
        else:
            self._call(table, fn, progress, batch)
        return table, progress.step

    def _readable_everywhere(self, tree: Any) -> Any:
        """A worker can read only what its own devices hold."""
        return constrained(tree, replicated(self._mesh)) if self._mesh.is_multi_process else tree


def _after(progress: Progress, outcome: Outcome, finite: jax.Array) -> Progress:
    """Moves on all that a call of the loss changes besides the weights and the count."""
    keep, key = functools.partial(lax.select, finite), progress.key
    return progress._replace(
        model_state=jax.tree.map(keep, outcome.model_state, progress.model_state),
        loss_scale=progress.loss_scale and progress.loss_scale.adjust(finite),
        # A skipped step is not counted. With the same key, a draw that gave NaN would recur.
        key=None if key is None else keep(key, jax.random.fold_in(key, jnp.uint32(_NO_STEP))),
    )
