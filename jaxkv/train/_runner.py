"""Leading a state through one step, so that whatever fails leaves a known state or none."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkv.batches import Keys, explaining_gaps
from jaxkv.core import PyTree
from jaxkv.distributed import meshes
from jaxkv.distributed.reducers import Parts
from jaxkv.optim.step import Stacks
from jaxkv.tables import Table, Transfer

from ._adoption import Adopter
from ._inspection import Inspector
from ._planner import Planner
from .state import Progress, TrainState, knowing_stacks
from .step import Stepped, TrainingStep, place_batch
from .vocabularies import Blanks, RefusalWatch, blanked


class StepRunner:
    """Does in Python all that comes before and after a step's compiled programs."""

    def __init__(
        self,
        step: TrainingStep,
        planner: Planner,
        inspector: Inspector,
        adopter: Adopter,
        has_vocabularies: bool,
    ) -> None:
        self._step, self._planner, self._workers = step, planner, planner.workers
        self._inspector, self._adopter = inspector, adopter
        self._has_vocabularies, self._refusals = has_vocabularies, RefusalWatch()

    def checked(self, state: object, may_be_abstract: bool = False) -> TrainState:
        """Refuses a state that this trainer cannot use, and binds any other's table to it."""
        if not isinstance(state, TrainState):
            raise TypeError(
                f"Expected a state from `Trainer.init`, but got {type(state).__name__}."
            )
        if isinstance(state.step, jax.core.Tracer):
            raise TypeError("A Trainer compiles its own steps. Call it outside `jit` and `scan`.")
        if state.is_abstract and not may_be_abstract:
            raise TypeError(
                "This state is a template, and has no values. Get one from `Trainer.init`, or from "
                "`jaxkv.restore(path, like=template)`."
            )
        if state.is_consumed:
            raise ValueError(
                "This state was consumed by an earlier step. Use the one that the step returned, "
                "as in `state, metrics = trainer.step(state, batch)`. After an interrupt, get "
                "that with `state = trainer.recover(state)`."
            )
        if self._has_vocabularies and not state.vocabularies:
            raise ValueError(
                "This state has no vocabularies, so raw ids would be read as rows. Use one from "
                "this trainer's `init`."
            )
        return self._planner.bound(state)

    def reader(self, state: TrainState) -> Callable[[PyTree], PyTree]:
        """The function with which `fit` makes a batch ready for `on_batch`."""
        mesh, state = self._workers.mesh, self.checked(state)
        if state.table.in_program:
            return state.with_keys

        def placed(batch: PyTree) -> PyTree:
            # A table that fetches rows ahead recognises their batch as the same object. So the
            # batch is placed now, and `on_batch` then leaves it as it is.
            given, own = state.with_keys(batch), state.vocabularies
            batch = place_batch(given, mesh)
            batch = jax.tree.map(_own_copy, batch) if mesh.size == 1 else batch
            if not own:
                return batch
            pairs = zip(own.columns_in(batch).items(), own.columns_in(given).values(), strict=True)
            return own.with_columns(batch, {k: Keys(x.array, y.kinds) for (k, x), y in pairs})

        return placed

    def on_batch(self, state: TrainState, given: PyTree) -> tuple[TrainState, dict[str, PyTree]]:
        """Steps a checked state on a batch that has been read."""
        batch = self._workers.place(given, "step {next}", state.step)
        with explaining_gaps(given):
            state, blanks = self._inspector.before_step(state, given, batch)

        def blanks_left() -> Blanks:  # Whatever uses the given state up blanks the rows.
            return {} if blanks and state.is_consumed else blanks

        following, metrics = knowing_stacks(
            lambda own: self._advance(self._step.on_batch, own, batch, blanks_left()),
            state,
            lambda own, stacks: self._with_stacks(own, stacks, blanks_left()),
        )
        if following.vocabularies:
            self._refusals.see(state.vocabularies, following.vocabularies, batch, metrics)
        return following, metrics

    def on_gradients(self, state: TrainState, parts: Parts, stacks: Stacks) -> TrainState:
        """Steps a checked state on a caller's gradients, which list single rows of `stacks`."""
        state = self._with_stacks(state, stacks, {})
        return self._advance(self._step.on_gradients, state, parts, {})[0]

    def _advance(
        self,
        step: Callable[[Table, Progress, Any], Stepped],
        old: TrainState,
        given: PyTree,
        blanks: Blanks,
    ) -> tuple[TrainState, dict[str, PyTree]]:
        state = self._planner.planned(self._adopter.adopted(old), self._step.gradient_types, given)
        if blanks:  # As late as can be, since this uses up the given state.
            table = state.table.changed(blanked, blanks, self._workers.run)
            old = state = self._standing_in(old, state.replace(table=table))
        table, num_changes = state.table, state.table.num_changes
        try:
            table, (progress, metrics) = step(table, state.progress, given)
        except BaseException:
            if table.num_changes != num_changes:
                state.step.delete()
            elif old.lacks_arrays and not state.lacks_arrays:  # The table undid its changes.
                self._standing_in(old, state)
            raise
        self._workers.pace(metrics["skipped"])
        if not table.in_program:  # Its rows have moved on, so `state` is used up too.
            state.step.delete()
        state = state.stepped(table, progress, self._adopter.succession(), self._step.sparse)
        old.succession.pass_to(state)
        return state, self._workers.local(metrics)

    def _with_stacks(self, old: TrainState, stacks: Stacks, blanks: Blanks) -> TrainState:
        """Moves new stacks into flat arrays, which uses `old` up, so that it keeps no copy."""
        if not (stacks - old.skeleton.stacks and old.table.flattens_stacks):
            return old.with_stacks(stacks, Transfer.NONE)
        try:
            state = self._adopter.adopted(old).with_stacks(stacks, Transfer.MOVE)
            if blanks:  # The vocabularies already say that this has been done.
                state = state.replace(table=state.table.changed(blanked, blanks, self._workers.run))
        except BaseException:
            if old.lacks_arrays:
                old.step.delete()
            raise
        return self._standing_in(old, state)

    def _standing_in(self, old: TrainState, state: TrainState) -> TrainState:
        """Makes `state` the successor of `old`, whose arrays it has taken over without a step."""
        step = meshes.copy_to_all(old.step, self._workers.mesh).block_until_ready()
        state = state.replace(step=step, succession=self._adopter.succession())
        old.succession.pass_to(state)
        old.step.delete()
        return state


def _own_copy(array: Any) -> Any:
    """Copies a NumPy array, which its source may fill with the batch that is read ahead."""
    return array.copy() if isinstance(array, np.ndarray) else array
