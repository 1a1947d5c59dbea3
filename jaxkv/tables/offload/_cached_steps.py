"""A job's programs for a table whose rows go through a cache."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from jaxkv.core import PyTree, flatten
from jaxkv.tables import LocalTable
from jaxkv.tables.cache import Cache, CacheInProgram, Directory, check_optimizer, planned

from ._jobs import Foresight, Job, Model
from ._placement import arrays_by_row
from ._programs import SidedProgram, host_mesh, traced


class CachedStep:
    """Two programs: a plan on the host, and the job itself, which is handed the plan's slots.

    Raises `Unforeseeable` for a job that a cache cannot serve.

    Args:
        job: The job.
        model: The table.
        capacities: The number of slots of each of its tables.
        is_on_host: Whether the slots are on the host, and not on the model's mesh.
    """

    def __init__(
        self, job: Job, model: Model, capacities: Mapping[str, int], is_on_host: bool
    ) -> None:
        owners, count = arrays_by_row(model.types[0], model.policy, capacities), len(model.leaves)
        arrays = [
            like.update(shape=(capacities[owners[i]], *like.shape[1:])) if i in owners else like
            for i, like in enumerate(model.leaves)
        ]
        arrays += [jax.ShapeDtypeStruct((size,), "int32") for size in capacities.values()]
        mesh = host_mesh() if is_on_host else model.mesh
        check = functools.partial(check_optimizer, model.policy, model.types, owners, capacities)

        def on_slots(arrays: list[Any], *arguments: PyTree) -> PyTree:
            slots = LocalTable(*model.structure.unflatten(arrays[:count]), model.policy)  # type: ignore[call-arg]
            ids = dict(zip(capacities, arrays[count:], strict=True))
            table, result = job.function(
                CacheInProgram(slots, ids, model.types[0], mesh, check), *arguments
            )
            return jax.tree.leaves(table.slots.arrays()), result

        self._rows = {name: model.leaves[index].shape[0] for index, name in owners.items()}
        self._capacities = dict(capacities)
        self.foresight = Foresight(job, on_slots, arrays, mesh, self._planned)
        split = self.foresight.split
        # The last request is for the gradient's ids, among which padding does not count.
        self._last = {site.name: site.places for site in split.sites}
        self._names, self._result = list(self._last), flatten(self.foresight.result[1])[1]

        def answered(inputs: list[Any], slots: list[jax.Array]) -> list[Any]:
            named = dict(zip(self._names, slots, strict=True))
            return split.answered(inputs, lambda site, _: named[site.name][site.places])

        slots = [jax.ShapeDtypeStruct((x.stop,), "int32") for x in self._last.values()]
        program, _ = traced(answered, [self.foresight.types, slots])
        on_device = model.resident if is_on_host else range(len(program.out_avals))
        self._program = SidedProgram(program, arrays[:count], on_device, model.mesh)

    def plan(self, cache: Cache, inputs: list[Any]) -> list[jax.Array]:
        """Starts a plan for the cache to follow, and returns each table's slots."""
        plans = self.foresight.start(cache.directories(self._names), inputs)
        cache.take_plan(self._names, plans)
        return [report.slots for _, report in plans]

    def run(
        self, inputs: list[Any], slots: list[jax.Array], count: int
    ) -> tuple[dict[int, Any], PyTree]:
        """The first `count` leaves that have changed, by their numbers, and the job's result."""
        results = self._program.run([*inputs, *slots])
        changed = {index: results.pop(index) for index in list(results) if index < count}
        return changed, self._result.unflatten(results.values())

    def lower(self) -> None:
        """Lowers its programs, for `explain_kernels`."""
        makers = [functools.partial(Directory.empty, self._capacities[x]) for x in self._names]
        self.foresight.lower(list(map(jax.eval_shape, makers)))
        self._program.lower()

    def _planned(self, directories: list[Directory], ids: Mapping[str, jax.Array]) -> Any:
        return [
            planned(
                own, ids[name], self._last[name].start, self._rows[name], self._capacities[name]
            )
            for name, own in zip(self._names, directories, strict=True)
        ]
