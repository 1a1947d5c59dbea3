"""A job's programs for a table in the host's memory that has no cache.

The host lists a batch's distinct ids, and reads their rows. The device computes the gradients, and
then each side steps its own arrays. Python waits only for the number of those ids, which in `fit`
is known a step ahead. So all the programs of a step are started while the step before it runs.
"""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv import kernels, sparse
from jaxkv.core import PyTree, by_name, flatten, map_with_name
from jaxkv.core.tracing import ClosedProgram, ProgramCache, fresh_jit, jaxprs
from jaxkv.distributed import capacity_for, replicated
from jaxkv.distributed.reducers import as_gradient
from jaxkv.sparse import Derivation, RowSparse
from jaxkv.tables import LocalTable, RequestingView, Site

from ._jobs import Foresight, Job, Model
from ._programs import SidedProgram, host_mesh, moved


@dataclasses.dataclass(frozen=True)
class _InProgram:
    """The table as the job sees it.

    Attributes:
        push: The optimizer's program. It takes `sent`, and then the table's leaves.
    """

    params: PyTree
    model: Model
    push: ClosedProgram | None = None
    sent: tuple[jax.Array, ...] = ()
    in_program: ClassVar[bool] = False

    def views(self) -> PyTree:
        def view(name: str, array: jax.Array) -> Any:
            like = jax.ShapeDtypeStruct(array.shape, array.dtype)
            return RequestingView(name, like) if name in self.model.tables else array

        return map_with_name(view, self.params)

    def push_if_room(
        self, grads: Mapping[str, Any], finite: jax.Array | bool
    ) -> tuple[Self, jax.Array | bool]:
        model, grads = self.model, {name: as_gradient(grad) for name, grad in grads.items()}

        def pushed(leaves: list[jax.Array]) -> list[jax.Array]:
            table = LocalTable(*model.structure.unflatten(leaves), model.policy)  # type: ignore[call-arg]
            return jax.tree.leaves(
                table.push({k: _from_bags(x) for k, x in grads.items()}, finite).arrays()
            )

        push, sent = jaxprs.program_without_constants(pushed, list(model.leaves))
        return dataclasses.replace(self, push=push, sent=tuple(sent)), finite


def _from_bags(grad: Any) -> Any:
    """The same gradient, made of the one row that each of its bags shares. Only those are sent."""
    if (bags := sparse.derivation_of(grad).bags) is None or bags.sources is None:
        return grad
    ids, values = sparse.listed(grad)[0], bags.values[bags.sources]
    values = values if bags.factors is None else values * sparse.per_row(bags.factors, values)
    rows = RowSparse(ids, values.astype(grad.dtype), grad.shape)
    rows = sparse.with_provenance(rows, sparse.provenance_of(grad))
    return sparse.with_derivation(rows, Derivation(ids, bags))


class PulledStep:
    """Raises `Unforeseeable` for a job whose ids cannot be listed beforehand."""

    def __init__(self, job: Job, model: Model) -> None:
        names, pushes = list(by_name(model.types[0])), []

        def on_rows(leaves: list[Any], *arguments: PyTree) -> PyTree:
            given = _InProgram(model.structure.unflatten(leaves)[0], model)
            table, result = job.function(given, *arguments)
            pushes.append(table.push)
            return table.sent, result

        self._places = replicated(host_mesh()), replicated(model.mesh)
        self.foresight = Foresight(job, on_rows, list(model.leaves), model.mesh, self._listed)
        self._tables = {site.name: names.index(site.name) for site in self.foresight.split.sites}
        program, (sent, result) = self.foresight.split.program, self.foresight.result
        self._reads = jaxprs.pruned(program, range(len(program.out_avals)))[1]
        self._result, self._num_sent = flatten(result)[1], len(sent)
        self._programs: ProgramCache[Any] = ProgramCache()
        self._pull = jax.jit(_pulled, static_argnums=2)
        self._is_step = job.is_step
        if job.is_step:
            push = jax.make_jaxpr(lambda leaves, sent: jaxprs.call(pushes[0], *sent, *leaves))
            program = push(list(model.leaves), sent)
            self._push = SidedProgram(program, model.leaves, model.resident, model.mesh)

    def plan(self, inputs: list[Any]) -> Any:
        """Starts to list the distinct ids."""
        return self.foresight.start(None, inputs)

    def run(
        self, inputs: list[Any], plan: Any, capacities: dict[Hashable, int]
    ) -> tuple[list[jax.Array], PyTree]:
        """What `push` needs, and the job's result. `capacities` are the last sizes of the pulls."""
        (counts, ids, places), device = plan, self._places[1]
        for name, count in zip(self._tables, np.asarray(counts).tolist(), strict=True):
            before = capacities.get(name, 0)
            capacities[name] = capacity_for(
                count if count <= before else count + count // 8, before
            )
        sizes = tuple([capacities[name] for name in self._tables])
        pulled = self._pull([inputs[index] for index in self._tables.values()], ids, sizes), places
        pulled = pulled if device == self._places[0] else jax.device_put(pulled, device)
        given = [moved(inputs[index], device) for index in self._reads]
        results = self._programs.get(None, sizes, self._compiled, None)(given, *pulled)
        return results[: self._num_sent], self._result.unflatten(results[self._num_sent :])

    def push(self, leaves: list[Any], sent: list[jax.Array]) -> dict[int, Any]:
        """The leaves that have changed, by their numbers."""
        return self._push.run([*leaves, *sent])

    def lower(self) -> None:
        """Lowers its programs, for `explain_kernels`."""
        types, split = self.foresight.types, self.foresight.split
        self.foresight.lower(None)
        listed = lambda own: self._listed(None, split.ids(own))  # noqa: E731
        _, ids, places = jax.eval_shape(listed, [types[index] for index in split.reads])
        tables = [types[i].update(sharding=self._places[0]) for i in self._tables.values()]
        rows = self._pull.lower(tables, ids, tuple(len(own) for own in ids)).out_info
        rows = [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in rows]
        self._compiled().lower([types[index] for index in self._reads], rows, places)
        if self._is_step:
            self._push.lower()

    def _listed(self, _: None, ids: Mapping[str, jax.Array]) -> Any:
        """For each table: how long its list of distinct ids is, that list, and each id's place."""
        listed = [
            jnp.where(ids[name] < self.foresight.types[index].shape[0], ids[name], sparse.MAX_ROWS)
            for name, index in self._tables.items()
        ]
        # With its own number of rows, a short table would get a place for each.
        plans = [sparse.merge(own, sparse.MAX_ROWS) for own in listed]
        places = [
            jnp.where(own == sparse.MAX_ROWS, -1, plan.segments)
            for own, plan in zip(listed, plans, strict=True)
        ]
        counts = jnp.array([jnp.max(own, initial=0) + 1 for own in places], jnp.int32)
        return counts, [plan.ids for plan in plans], places

    def _compiled(self) -> Any:
        split = self.foresight.split

        def step(given: list[Any], rows: list[jax.Array], places: list[jax.Array]) -> list[Any]:
            pulled = dict(zip(self._tables, zip(rows, places, strict=True), strict=True))

            def answer(site: Site, operands: list[jax.Array]) -> jax.Array:
                rows, places = pulled[site.name]
                if site.pooling:
                    return site.pooling(rows, places[site.places], *operands)
                return sparse.take_rows(rows, places[site.places], vectorized=True)

            known = dict(zip(self._reads, given, strict=True))
            return split.answered(list(map(known.get, range(len(self.foresight.types)))), answer)

        return fresh_jit(step, out_shardings=self._places[1])


def _pulled(
    tables: list[jax.Array], ids: list[jax.Array], sizes: tuple[int, ...]
) -> list[jax.Array]:
    parts = zip(tables, ids, sizes, strict=True)
    return kernels.look_up(
        [kernels.Lookup(x, own[:size], is_vectorized=True) for x, own, size in parts]
    )
