"""Leading a job through the cache, or else over rows that the host's programs pull."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxkv.core import PyTree, by_name, is_trainable, warn
from jaxkv.distributed import capacity_for, replicated
from jaxkv.distributed.reducers import Message
from jaxkv.sparse import MAX_ROWS
from jaxkv.tables import Unforeseeable
from jaxkv.tables.cache import SWEEP_INTERVAL, Cache, capacities_for, overdue_rows

from ._cached_steps import CachedStep
from ._jobs import Job
from ._placement import arrays_by_row
from ._programs import host_mesh, moved
from ._pulled_steps import PulledStep

if TYPE_CHECKING:
    from ._table import OffloadedTable


class Ahead(NamedTuple):
    """The plan that has been started for the next batch."""

    batch: PyTree
    step: CachedStep | PulledStep
    plan: Any


def push(table: Any, grads: Any) -> tuple[Any, None]:
    """One step of the optimizer, as a job's function."""
    return table.push_if_room(grads, True)[0], None


class Routes:
    """The ways for a table's jobs whose ids can be listed beforehand. The table keeps all state."""

    def __init__(self, table: "OffloadedTable") -> None:
        self._table = table

    def foresee(self, job: Job) -> tuple[PyTree] | None:
        """See `OffloadedTable.foresee`."""
        table = self._table
        table.hit_rate = 0.0
        size = table.runtime.cache
        if (
            size
            and table.host.tables
            and (done := self._through_cache(job, self._capacities(size)))
        ):
            table.forget_prefetch()
            return done
        step = self._pulled_step(job)
        return None if step is None else (self._on_pulled_rows(step, job),)

    def lower(self, job: Job, grads: Mapping[str, Any]) -> bool:
        """Lowers the programs of the route that a step would take, and says if there is one."""
        size = self._table.runtime.cache
        cached = self._cached_step(job, self._capacities(size)) if size else None
        step = cached or self._pulled_step(job)
        if step is None and self._table.host.folder and not size:
            step = self._cached_step(*self._pushing_job(grads))
        if step is not None:
            step.lower()
        return step is not None

    def push_in_slots(self, messages: Mapping[str, Message]) -> bool:
        """Steps tables in files in a small cache on the host, and says if that could be done."""
        return bool(self._table.host.tables and self._through_cache(*self._pushing_job(messages)))

    def _next_batch(
        self, job: Job, step: CachedStep | PulledStep
    ) -> tuple[PyTree, list[Any]] | None:
        """In a loop, the batch after the job's and its arrays, if a plan can be made for it now."""
        stream = self._table.feeding.stream
        if not (stream and stream.batch is job.batch):
            return None
        if not (job.is_step and step.foresight.is_from_batch):
            return None
        given = None if (batch := stream.peek()) is None else job.arrays_of(batch)
        return None if given is None else (batch, given)

    def _pulled_step(self, job: Job) -> PulledStep | None:
        table = self._table
        # Rows in files are read ahead by Python, and rows that lag need the optimizer's state.
        if (
            table.host.folder
            or table.has_lags
            or not table.host.tables
            or table.runtime.mesh.size > 1
        ):
            return None

        def make() -> list[PulledStep | None]:
            with contextlib.suppress(Unforeseeable):
                return [PulledStep(job, table.model)]
            return [None]

        return job.programs.get((job.kind, table.model), job.shapes, make, job.what)[0]

    def _on_pulled_rows(self, step: PulledStep, job: Job) -> PyTree:
        table = self._table
        if job.is_step:
            table.close_cache()
        else:
            table.write_back()
        following, inputs = self._next_batch(job, step), [*table.leaves, *job.fixed]
        ahead = table.ahead
        if ahead and ahead.batch is job.batch and ahead.step is step:
            plan, table.ahead = ahead.plan, None
        else:
            plan = step.plan(inputs + job.given)
        if following:
            table.ahead = Ahead(following[0], step, step.plan(inputs + following[1]))
        sent, result = step.run(inputs + job.given, plan, table.feeding.capacities)
        if job.is_step:
            table.forget_prefetch()
            table.num_changes += 1
            table.keep(step.push(table.leaves, sent))
        return result

    def _capacities(self, size: float) -> dict[str, int]:
        """The capacities of the cache, as it is or as it would be opened."""
        table = self._table
        if table.cache is not None and table.cache.size == table.runtime.cache:
            return table.cache.capacities
        named = by_name(table.types)
        # `jaxkv.grad` reads an array of integers whole, so slots could not serve it.
        tables = {name: named[name] for name in table.host.tables if is_trainable(named[name])}
        return capacities_for(tables, size)

    def _pushing_job(self, messages: Mapping[str, Any]) -> tuple[Job, dict[str, int]]:
        """A push as a job, and the capacities of a cache that has room for just its rows."""
        job = Job(push, (), messages, True, self._table.runtime.programs, None)
        rows = [getattr(message, "rows", message) for message in messages.values()]
        entries = [own.values.shape[0] for own in rows if hasattr(own, "values")]
        return job, self._capacities(capacity_for(max(entries, default=0)))

    def _cached_step(self, job: Job, capacities: dict[str, int]) -> CachedStep | None:
        table = self._table

        def make() -> list[CachedStep | None]:
            try:
                return [CachedStep(job, table.model, capacities, not table.runtime.cache)]
            except Unforeseeable as reason:
                if table.runtime.cache and job.is_step:
                    warn(f"These steps pass the cache by, and cost as much as with none: {reason}")
                return [None]

        kind = job.kind, table.model, *capacities.values()
        return job.programs.get(kind, job.shapes, make, job.what)[0]

    def _through_cache(self, job: Job, capacities: dict[str, int]) -> tuple[PyTree] | None:
        table = self._table
        is_open = table.cache is not None and table.cache.size == table.runtime.cache
        if not (job.is_step or is_open) or not (step := self._cached_step(job, capacities)):
            return None
        # Before any row moves, since the batches' source may itself read this table.
        following = self._next_batch(job, step)
        cache = table.cache if is_open and table.cache else self._open_cache(capacities)
        with cache.undisturbed():
            if job.is_step and cache.steps_to_sweep <= 0:
                self._sweep(cache)
            while True:
                ahead = cache.ahead
                if ahead and ahead.batch is job.batch and ahead.step is step:
                    slots = ahead.plan
                else:
                    cache.move(table.leaves)
                    if (step := self._cached_step(job, cache.capacities)) is None:
                        return None
                    slots = step.plan(cache, cache.in_slots(table.leaves) + job.fixed + job.given)
                if cache.move(table.leaves, may_grow=job.is_step):
                    break
                if not job.is_step:
                    return None
            inputs, table.hit_rate = cache.in_slots(table.leaves) + job.fixed, cache.hit_rate
            if following:
                cache.ahead = Ahead(following[0], step, step.plan(cache, inputs + following[1]))
            try:
                changed, result = step.run(inputs + job.given, slots, len(table.leaves))
            except BaseException:  # A step that cannot be compiled has used nothing up.
                table.num_changes += any(
                    isinstance(x, jax.Array) and x.is_deleted() for x in inputs
                )
                raise
            if job.is_step:
                table.num_changes += 1
                cache.take_step(changed)
                table.keep(changed)
        return (result,)

    def _open_cache(self, capacities: dict[str, int]) -> Cache:
        table = self._table
        table.close_cache()
        owners, size = arrays_by_row(table.types, table.policy, capacities), table.runtime.cache
        places = replicated(host_mesh()), replicated(table.runtime.mesh if size else host_mesh())
        if size:
            table.keep(
                {i: moved(x, places[1]) for i, x in enumerate(table.leaves) if i not in owners}
            )
        table.cache = Cache(table.leaves, table.model.structure, owners, capacities, size, places)
        return table.cache

    def _sweep(self, cache: Cache) -> None:
        """Has the rows catch up that would otherwise outlive the history. No weight changes."""
        table = self._table
        cache.show_homes(table.leaves)
        num_changes = table.num_changes
        for catch_up, ids in overdue_rows(table.leaves, table.model.structure, cache.owners):
            table.call(catch_up, ids, rows={catch_up.name: ids[ids < MAX_ROWS]})
        cache.steps_to_sweep, table.num_changes = SWEEP_INTERVAL, num_changes
