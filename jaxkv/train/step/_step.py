"""The one training step: prepare, differentiate, reduce, apply."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxkv.autodiff import call_on_views
from jaxkv.core import PyTree, by_name, types_of
from jaxkv.core.tracing import ProgramCache
from jaxkv.distributed import constrained, replicated
from jaxkv.distributed.reducers import Parts, StepReducer
from jaxkv.sparse import is_row_sparse
from jaxkv.tables import Listen, LocalTable, Run, Table
from jaxkv.tables.offload import Job
from jaxkv.train.state import Progress
from jaxkv.train.vocabularies import (
    admit_on_host,
    admitted,
    committed,
    found_on_host,
    lower_on_host,
    new_state_on_host,
    settle_on_host,
    take_back_on_host,
    taken_back,
    with_found_rows,
    with_new_state,
    with_planned_rows,
)

from ._objective import Objective, Outcome
from ._placement import spread
from ._program import BATCHES, GRADIENTS, CachedProgram
from ._room import RoomFinder

Stepped = tuple[Any, tuple[Progress, dict[str, PyTree]]]
"""The next table, with the next progress and the metrics."""

_NO_STEP = 2**32 - 1  # Folded into a key, it gives one that no step is handed.


class TrainingStep:
    """A trainer's compiled programs. `Table.run` prepares for each, and hands it the table."""

    def __init__(self, objective: Objective, reducer: StepReducer, run: Run) -> None:
        self._objective, self._reducer, self._mesh = objective, reducer, objective.mesh
        program = functools.partial(CachedProgram, ProgramCache(), run)
        self._calling, self._listening = program(self._call, BATCHES), program(self._listen, None)
        # A reducer that is not compiled runs in Python, between the programs of two stages.
        whole: Any = program if reducer.is_compiled else _uncompiled
        stage: Any = _uncompiled if reducer.is_compiled else program
        self._stepping = whole(self._step, BATCHES, consumes=True)
        self._learning = whole(self._learn, GRADIENTS, consumes=True)
        self._differentiating = stage(self._differentiate, BATCHES)
        self._applying = stage(self._apply, None, consumes=True)
        self._jobs: ProgramCache[Any] = ProgramCache()
        self.sparse: set[str] = set()  # The parameters that have had a sparse gradient.
        self._room = RoomFinder(self._gradients, run)

    def on_batch(self, table: Table, progress: Progress, batch: PyTree) -> Stepped:
        if progress.vocabularies and table.is_offloaded:
            return self._admitting_on_host(table, progress, batch)
        table, listen = self._room.prepared(table, progress, batch), self._listener(None, progress)
        return self._foreseen(table, self._step, (progress,), batch, BATCHES) or self._unforeseen(
            table, lambda x: self._stepping(x, progress, batch), batch, progress, listen
        )

    def on_gradients(self, table: Table, progress: Progress, parts: Parts) -> Stepped:
        table = self._room.prepared(table, progress, parts)
        return self._foreseen(
            table, self._learn, (progress, None), parts, GRADIENTS
        ) or self._unforeseen(
            table, lambda x: self._learning(x, progress, None, parts), parts, progress
        )

    def lower_offloaded(self, table: Any, progress: Progress, batch: PyTree) -> None:
        """Lowers the programs of a step on an offloaded table, for `explain_kernels`."""
        if progress.vocabularies:
            batch = lower_on_host(progress.vocabularies, batch)
            progress = progress._replace(vocabularies=None)
        grads = jax.eval_shape(
            progress.skeleton.for_table, self.gradient_types(table, progress, batch)
        )
        table.lower(Job(self._step, (progress,), batch, True, self._jobs, None), grads)

    def usual(self, table: Table, progress: Progress, batch: PyTree) -> tuple[Any, ...]:
        """The jitted step for a usual batch of these shapes, followed by its arguments."""
        arguments = self._room.prepared(table, progress, batch, is_usual=True), progress, batch
        return self._stepping.compiled_for(*arguments), *arguments

    def call(
        self,
        fn: Callable[[PyTree, PyTree], PyTree],
        table: Table,
        progress: Progress,
        batch: PyTree,
    ) -> PyTree:
        """Runs `fn(params, batch)` compiled, on views of the table."""
        fn, progress = jax.tree_util.Partial(fn), progress.bare()
        if progress.vocabularies and table.is_offloaded:
            batch = found_on_host(progress.vocabularies, batch)
            progress = progress._replace(vocabularies=None)
        if table.is_offloaded:
            job = Job(self._read, (progress, fn), batch, False, self._jobs, BATCHES)
            if done := table.foresee(job):  # type: ignore[attr-defined]
                return done[0]
        reads = batch, progress.step, self._listener(fn, progress)
        return table.run(lambda x: (x, self._calling(x, progress, fn, batch)), *reads)[1]

    def gradient_types(self, table: Table, progress: Progress, given: PyTree) -> dict[str, Any]:
        """By name, one gradient of a step on a batch or on `Parts`."""
        if not isinstance(given, Parts):
            plain = LocalTable(table.types, None, table.policy)
            given = jax.eval_shape(self._parts, plain, types_of(progress.bare()), given)
        return jax.eval_shape(Parts.firsts, given)

    def _foreseen(
        self,
        table: Any,
        step: Callable[..., Stepped],
        fixed: tuple[Any, ...],
        given: PyTree,
        what: str,
    ) -> Stepped | None:
        """The step, if the table is offloaded and can list its ids beforehand."""
        done = table.is_offloaded and table.foresee(Job(step, fixed, given, True, self._jobs, what))
        return _with_own_metrics(table, *done[0]) if done else None

    def _unforeseen(
        self,
        table: Table,
        program: Callable[[Any], Stepped],
        given: PyTree,
        progress: Progress,
        listen: Listen | None = None,
    ) -> Stepped:
        table, result = table.run(program, given, progress.step, listen)
        return _with_own_metrics(table, *result) if table.is_offloaded else (table, result)

    def _admitting_on_host(self, table: Any, progress: Progress, batch: PyTree) -> Stepped:
        """`_step` for an offloaded table, whose keys are given their rows on the host."""
        assert progress.vocabularies is not None
        vocabularies, rest = progress.vocabularies, progress._replace(vocabularies=None)
        changes_before = table.num_changes
        rows, admission = admit_on_host(table, vocabularies, batch)
        changes_admitted = table.num_changes
        rest = rest._replace(
            model_state=new_state_on_host(rest.model_state, vocabularies, admission)
        )

        def listen(held: Any, own: Any, ahead: int) -> Any:
            own = found_on_host(vocabularies, own) if ahead else rows
            return self._listener(None, rest)(held, own, ahead)

        program = lambda x: self._stepping(x, rest, rows)  # noqa: E731
        try:
            table, (rest, metrics) = self._foreseen(
                table, self._step, (rest,), rows, BATCHES
            ) or self._unforeseen(table, program, batch, progress, listen)
        except BaseException:
            if table.num_changes == changes_admitted:  # The push has not begun.
                take_back_on_host(table, vocabularies, admission)
                table.num_changes = changes_before
            raise
        is_taken = not metrics["skipped"]
        vocabularies, counts = settle_on_host(table, vocabularies, admission, is_taken)
        rest = rest if is_taken else rest._replace(model_state=progress.model_state)
        return table, (rest._replace(vocabularies=vocabularies), metrics | counts)

    def _gradients(self, table: Any, progress: Progress, given: PyTree) -> Any:
        if not isinstance(given, Parts):
            given = self._parts(table, progress.bare(), given)
        grads = self._reducer.mean(given, progress.reducer_state, True)[0]
        return progress.skeleton.for_table(grads)

    def _parts(self, table: Any, progress: Progress, batch: PyTree) -> Parts:
        """Gradients that have the shapes and the ids of a step's."""
        if progress.vocabularies:
            batch, _ = with_planned_rows(progress.vocabularies, batch, self._mesh)
        return self._differentiate(table, progress, batch)[0]

    def _step(self, table: Any, progress: Progress, batch: PyTree) -> Stepped:
        if not (vocabularies := progress.vocabularies):
            return self._step_on_rows(table, progress, batch)
        batch, plans = with_planned_rows(vocabularies, batch, self._mesh)
        table, admission = admitted(table, vocabularies, plans)
        old, new = progress.model_state, with_new_state(progress.model_state, vocabularies, plans)
        table, (progress, metrics) = self._step_on_rows(
            table, progress._replace(model_state=new), batch
        )
        table = taken_back(table, admission, is_taken := ~metrics["skipped"])
        if new is not old:
            kept = jax.tree.map(functools.partial(lax.select, is_taken), progress.model_state, old)
            progress = progress._replace(model_state=constrained(kept, replicated(self._mesh)))
        vocabularies, counts = committed(vocabularies, admission, is_taken, self._mesh)
        progress = progress._replace(vocabularies=constrained(vocabularies, replicated(self._mesh)))
        return table, (progress, metrics | self._readable_everywhere(counts))

    def _step_on_rows(self, table: Any, progress: Progress, batch: PyTree) -> Stepped:
        parts, outcome = self._differentiating(table, progress.bare(), batch)
        return self._learn(table, progress, outcome, parts)

    def _learn(
        self, table: Any, progress: Progress, outcome: Outcome | None, parts: Parts
    ) -> Stepped:
        """Reduces and applies gradients. `outcome` is None if a caller has computed them."""
        finite = True if outcome is None else outcome.finite
        grads, reducer_state, finite = self._reducer.mean(parts, progress.reducer_state, finite)
        table, progress, metrics = self._applying(table, progress.bare(), outcome, finite, grads)
        return table, (progress._replace(reducer_state=reducer_state), metrics)

    def _differentiate(
        self, table: Any, progress: Progress, batch: PyTree
    ) -> tuple[Parts, Outcome]:
        if self._reducer.takes_parts():
            stacked, outcome = self._objective.of_each_part(table, progress, batch)
            return self._reducer.of_devices(stacked), outcome
        grads, outcome = self._objective.of_whole_batch(table, progress, batch)
        self.sparse |= {k for k, x in by_name(grads, is_row_sparse).items() if is_row_sparse(x)}
        return Parts.of([grads]), outcome

    def _apply(
        self,
        table: Any,
        progress: Progress,
        outcome: Outcome | None,
        finite: Any,
        grads: Any,
    ) -> Any:
        if grads is not None:
            table, finite = table.push_if_room(progress.skeleton.for_table(grads), finite)
        metrics = {"skipped": ~finite}
        if outcome is not None:
            progress, metrics = _after(progress, outcome, finite), outcome.metrics | metrics
        count = jnp.where(finite, optax.safe_increment(progress.step), progress.step)
        progress = constrained(progress._replace(step=count), replicated(self._mesh))
        return table, progress, self._readable_everywhere(metrics)

    def _call(
        self, table: Any, progress: Progress, fn: Callable[..., Any], batch: PyTree
    ) -> PyTree:
        if progress.vocabularies:
            batch = with_found_rows(progress.vocabularies, batch, self._mesh)
        fill, batch = progress.skeleton.fill, spread(batch, self._mesh)
        views = progress.skeleton.flat.as_stacks(table.views())
        return self._readable_everywhere(call_on_views(lambda x: fn(fill(x), batch), views))

    def _read(
        self, table: Any, progress: Progress, fn: Callable[..., Any], batch: PyTree
    ) -> tuple[Any, PyTree]:
        return table, self._call(table, progress, fn, batch)

    def _listener(self, fn: Callable[..., Any] | None, progress: Progress) -> Listen:
        return lambda x, batch, n: self._listening(x, progress.bare(), fn, np.int32(n), batch)

    def _listen(
        self,
        table: Any,
        progress: Progress,
        fn: Callable[..., Any] | None,
        steps_ahead: jax.Array,
        batch: PyTree,
    ) -> Any:
        progress = progress._replace(step=progress.step + steps_ahead)
        if fn is None:
            read = functools.partial(self._differentiate, table, progress, batch)
        else:
            read = functools.partial(self._call, table, progress, fn, batch)
        return table.having_heard(read), None

    def _readable_everywhere(self, tree: PyTree) -> PyTree:
        """Replicates results, since a worker can read only what its own devices hold."""
        return constrained(tree, replicated(self._mesh)) if self._mesh.is_multi_process else tree


def _with_own_metrics(table: Any, progress: Progress, metrics: dict[str, PyTree]) -> Stepped:
    return table, (progress, metrics | table.metrics())


def _uncompiled(
    function: Callable[..., Any], what: str | None, consumes: bool = False
) -> Callable[..., Any]:
    return function


def _after(progress: Progress, outcome: Outcome, finite: jax.Array) -> Progress:
    """Moves on all that a call of the loss changes besides the weights and the count."""
    keep, key = functools.partial(lax.select, finite), progress.key
    return progress._replace(
        model_state=jax.tree.map(keep, outcome.model_state, progress.model_state),
        loss_scale=progress.loss_scale and progress.loss_scale.adjust(finite),
        # A skipped step is not counted. With the same key, a draw that gave NaN would recur.
        key=None if key is None else keep(key, jax.random.fold_in(key, jnp.uint32(_NO_STEP))),
    )
