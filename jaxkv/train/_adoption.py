"""What a trainer does to a state that it has not made, before it trains that."""

import jax

from jaxkv.distributed import placed_like
from jaxkv.store import KVStoreBase

from ._workers import Workers
from .state import InjectedSettings, Lineage, Succession, TrainState, new_token


class Adopter:
    """Takes over states that were restored, copied or made by another trainer.

    The trainer's own states carry its token, and not the trainer, which they must not keep alive.
    """

    def __init__(self, workers: Workers, has_custom_store: bool) -> None:
        self._workers, self._has_custom_store, self._token = workers, has_custom_store, object()

    def succession(self) -> Succession:
        """The succession for a state that `init` or a step makes."""
        return Succession(self._token)

    def adopted(self, state: TrainState) -> TrainState:
        """The state to step: on a new branch of its run, and with this trainer's settings."""
        if (maker := state.succession.trainer) is self._token:
            return state
        if isinstance(state.reducer_state, KVStoreBase) and not self._has_custom_store:
            state = state.replace(reducer_state=None)
        return self.with_edits(state if maker else state.replace(run=self._branched(state)))

    def with_run(self, state: TrainState) -> TrainState:
        """Starts a new run for a state that has none, as after `replace(run=None)`."""
        return state.replace(run=self._agreed(Lineage.new(), state)) if state.run is None else state

    def with_edits(self, state: TrainState) -> TrainState:
        """Puts in each injected setting that the script has changed since the run began."""
        if state.succession.trainer is self._token or state.settings is None:
            return state
        settings = InjectedSettings(state.table)
        table, checksums = settings.with_edits(state.settings), settings.checksums
        own = None if checksums is None else placed_like(checksums, state.step)
        return state.replace(table=table, settings=own)

    def _branched(self, state: TrainState) -> jax.Array:
        """A new branch of the state's run, since other copies may go on from the same step."""
        run = self.with_run(state).run
        if self._workers.group.size > self._workers.lockstep.size:
            return run  # Servers hold one set of weights, and `restore` has branched.
        return self._agreed(Lineage.of(run).branched(new_token(), int(state.step)), state)

    def _agreed(self, lineage: Lineage, state: TrainState) -> jax.Array:
        array = self._workers.agreed("a restored state's first step", "the run", lineage.array())
        return placed_like(array, state.step)
