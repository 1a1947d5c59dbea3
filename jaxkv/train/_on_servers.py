"""Training with the weights on servers. A worker holds only the rows that its batch reads."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv.optim._trees import is_function
from jaxkv.optim._unapplied import Unapplied
from jaxkv.store._layout import replicated
from jaxkv.store._membership import type_facts
from jaxkv.store.servers import _exchange
from jaxkv.store.servers._holding import WHOLE
from jaxkv.store.servers._remote_tree import RemoteTree
from jaxkv.store.servers._store import ServerStore
from jaxkv.train import _placement
from jaxkv.train._batches import place_batch
from jaxkv.train._engine import Engine, Stepped
from jaxkv.train._gradients import Objective
from jaxkv.train._pulled_rows import PulledRows, Wanted
from jaxkv.train._server_programs import ServerPrograms
from jaxkv.train._state import TrainState, shapes_by_name
from jaxkv.train._store_choice import check_excluded, compression_of


class _Ahead(NamedTuple):
    """The pull for the next batch, which started before this step's push."""

    batch: Any
    wanted: Wanted
    pulled: PulledRows
    arrival: Callable[[], None]
    stale: Wanted


class OnServers(Engine):
    """The engine for `"dist_async"`. A state's `kvstore` is a store that holds its weights."""

    updates_on_store = True

    def __init__(self, objective: Objective, store: ServerStore) -> None:
        self._objective, self._store, self._mesh = objective, store, objective.mesh
        self._link = store._link
        self._programs: dict[Any, ServerPrograms] = {}
        self._next_batch: list[Any] = []
        self._ahead: _Ahead | None = None

    def init(self, params: Any, small: dict[str, Any]) -> TrainState:
        skeleton, types, source = _placement.describe_params(params)
        compression, uncompressed = compression_of(self._store)
        check_excluded(uncompressed, shapes_by_name(types))
        tree, is_made = self._store._new_tree(types), is_function(params)
        facts = type_facts("params", types) | tree.policy.facts
        self._link.once("init", facts, lambda: tree.send(source, is_made))
        state = TrainState(
            **_placement.copy_to_all(small, self._mesh),
            kvstore=self._store._holding(tree),
            stored_params=None,
            stored_opt_state=None,
            residuals=None if compression is None else {},
            skeleton=skeleton,
            awaits_gradient=False,
        )
        return jax.block_until_ready(state)

    def step(self, state: TrainState, batch: Any) -> Stepped:
        tree, programs, bare = self._parts(state)
        step, ahead, self._ahead = int(state.step) + 1, self._ahead, None
        if ahead is not None and ahead.batch is batch:
            pulled = ahead.pulled
            refreshed = pulled.start(ahead.stale)
            ahead.arrival()
            refreshed()
        else:
            batch = place_batch(batch, self._mesh)
            pulled = PulledRows(tree, step)
            pulled.start(programs.wanted(None, bare, batch))()
        ahead = self._pull_ahead(tree, programs, bare, step + 1)
        bare, parcels, metrics = programs.run(programs.step, pulled, bare, batch)
        parcels = _exchange.on_host(parcels)
        if not metrics["skipped"]:
            _exchange.push({tree: parcels}, step)
        if ahead is not None and tree.is_lazy:
            self._ahead = ahead._replace(stale=_changed_by(parcels, ahead.wanted))
        return _succeeding(state, bare), metrics

    def apply_gradients(self, state: TrainState, parts: list[Any], divisor: Any) -> TrainState:
        tree, programs, bare = self._parts(state)
        parts, self._ahead = jax.device_put(parts, replicated(self._mesh)), None
        bare, parcels, finite = programs.pack_sum(bare, divisor, parts)
        if finite:
            _exchange.push({tree: _exchange.on_host(parcels)}, int(bare.step))
        return _succeeding(state, bare)

    def apply(self, fn: Callable[[Any, Any], Any], state: TrainState, batch: Any) -> Any:
        tree, programs, bare = self._parts(state)
        arguments = jax.tree_util.Partial(fn), bare, place_batch(batch, self._mesh)
        pulled = PulledRows(tree, int(state.step) + 1)
        pulled.start(programs.wanted(*arguments))()
        return programs.run(programs.call, pulled, *arguments)

    def params(self, state: TrainState) -> Any:
        tree = self._parts(state)[0]
        requests = {tree: [WHOLE] * len(tree.leaf_types)}
        (arrays,) = _exchange.start_pull(requests, int(state.step) + 1)()
        return jax.tree.unflatten(jax.tree.structure(tree.types), map(np.array, arrays))

    def set_params(self, state: TrainState, arrays: Any) -> TrainState:
        tree, self._ahead = self._parts(state)[0], None
        _placement.check_shapes(arrays, tree.types)

        def send() -> None:
            tree.stage_params(arrays)
            tree.call("set_params", "commit", range(len(tree.leaf_types)))

        self._link.once("set_params", {}, send)
        return state

    def set_learning_rate(self, state: TrainState, learning_rate: float) -> TrainState:
        self._parts(state)[0].set_learning_rate(learning_rate)
        return state

    def unapplied(self, state: TrainState) -> Unapplied:
        return self._parts(state)[0].unapplied()

    def feed(self, state: TrainState, batches: Iterable[Any]) -> Iterator[Any]:
        tree = self._parts(state)[0]
        placed = (place_batch(batch, self._mesh) for batch in batches)
        try:
            upcoming = list(itertools.islice(placed, 1))
            while upcoming:
                (batch,) = upcoming
                try:
                    self._next_batch = upcoming = list(itertools.islice(placed, 1))
                except Exception:  # The batch before a failure still counts.
                    self._next_batch = []
                    yield batch
                    raise
                yield batch
            tree.rest()
        finally:
            self._next_batch, self._ahead = [], None

    def is_first_worker(self) -> bool:
        return self._link.team.leads(self._link.timeout)

    saves_at_intervals = is_first_worker

    def _parts(self, state: TrainState) -> tuple[RemoteTree, ServerPrograms, TrainState]:
        """A state's tree, the programs for it, and the state that those take."""
        tree = state._remote_tree
        assert tree is not None
        signature = jax.tree.structure(tree.types), tuple(tree.leaf_types), tree.link.dealer
        if signature not in self._programs:
            self._programs[signature] = ServerPrograms(
                self._objective, tree.types, tree.link, *compression_of(self._store)
            )
        return tree, self._programs[signature], state.replace(kvstore=None)

    def _pull_ahead(
        self, tree: RemoteTree, programs: ServerPrograms, bare: TrainState, step: int
    ) -> _Ahead | None:
        """Lets the next batch's rows travel while this one is computed."""
        if not (self._next_batch and tree.is_lazy and tree.is_within_bound(further_pushes=1)):
            return None
        batch, pulled = self._next_batch[0], PulledRows(tree, step)
        wanted = programs.wanted(None, bare, batch, steps_ahead=1)
        arrival = pulled.start({i: ids for i, ids in wanted.items() if ids is not WHOLE})
        return _Ahead(batch, wanted, pulled, arrival, {})


def _changed_by(parcels: list[Any], wanted: Wanted) -> Wanted:
    """What must be pulled again after a push, so that a worker always sees its own steps."""
    stale = {}
    for index, ids in wanted.items():
        rows = parcels[index].rows
        if ids is WHOLE or rows is None:
            stale[index] = ids
        elif len(both := np.intersect1d(ids, rows.ids)):
            stale[index] = both
    return stale


def _succeeding(old: TrainState, bare: TrainState) -> TrainState:
    old.step.delete()  # The weights have moved on, so the old state must not be used again.
    return bare.replace(kvstore=old.kvstore)
