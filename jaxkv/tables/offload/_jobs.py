"""A function of an offloaded table, and the traced form in which its ids are known beforehand."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxkv.core import PyTree, flatten
from jaxkv.core.tracing import ProgramCache
from jaxkv.distributed import replicated
from jaxkv.tables import Policy, Split

from ._programs import host_mesh, moved, traced


class Job:
    """A call of `function(table, *fixed, batch)`, which gives the next table and a result.

    Attributes:
        is_step: Whether it pushes gradients. Otherwise it only reads.
        programs: Where its compiled programs are kept.
        what: The batch's name in a warning of too many shapes, or None.
        fixed: The arrays of the arguments that do not come from a loop over batches.
        given: Those of the batch.
        kind: With `shapes`, what a trace of it depends on, besides the table.
    """

    def __init__(
        self,
        function: Callable[..., tuple[Any, PyTree]],
        fixed: tuple[PyTree, ...],
        batch: PyTree,
        is_step: bool,
        programs: ProgramCache[Any],
        what: str | None,
    ) -> None:
        self.function, self.batch, self.programs, self.what = function, batch, programs, what
        self.arguments, self.is_step = (*fixed, batch), is_step
        (self.fixed, first), (self.given, self._structure) = flatten(fixed), flatten(batch)
        self.kind: Hashable = function, first, self._structure
        self.shapes = _shapes(self.fixed), _shapes(self.given)

    def arrays_of(self, batch: PyTree) -> list[Any] | None:
        """The arrays of another batch, if the same programs serve it."""
        given, structure = flatten(batch)
        return given if structure == self._structure and _shapes(given) == self.shapes[1] else None


def _shapes(arrays: list[Any]) -> tuple[Hashable, ...]:
    return tuple([(array.shape, array.dtype) for array in arrays])


@dataclasses.dataclass(frozen=True)
class Model:
    """All of an offloaded table but its values.

    Attributes:
        structure: The tree of its parameters and optimizer state.
        leaves: The types of that tree's arrays.
        tables: The names of the parameters that stay on the host.
        resident: The numbers of the leaves that are on the `mesh`.
    """

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    tables: tuple[str, ...]
    resident: tuple[int, ...]
    policy: Policy
    mesh: Mesh

    def __hash__(self) -> int:  # Every step asks, and hashing the types is slow.
        return hash((self.structure, self.tables))

    @property
    def types(self) -> tuple[PyTree, PyTree]:
        return self.structure.unflatten(self.leaves)


class Foresight:
    """A job that has been traced, and that can say which ids a batch needs.

    Its *inputs* are some arrays of the table, and then the job's `fixed` and `given` ones.

    Args:
        job: The job.
        function: Takes those arrays of the table and the job's arguments.
        arrays: Their types.
        mesh: Where the job's arguments are.
        plan: Runs on the host. It takes what `start` is given, and each table's ids.

    Attributes:
        result: The types of what `function` returns.
        is_from_batch: Whether the ids depend on the batch alone, so that they can be listed early.
    """

    def __init__(
        self,
        job: Job,
        function: Callable[..., PyTree],
        arrays: list[jax.ShapeDtypeStruct],
        mesh: Mesh,
        plan: Callable[[Any, Mapping[str, jax.Array]], Any],
    ) -> None:
        program, self.result = traced(function, [arrays, *job.arguments])
        self.split = split = Split(program)
        self.types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.in_avals]
        self.is_from_batch = all(index >= len(arrays) + len(job.fixed) for index in split.reads)
        self._host, self._device = replicated(host_mesh()), replicated(mesh)
        on_host = functools.partial(jax.jit, donate_argnums=0, out_shardings=self._host)
        # Ids that need more than the batch are computed where that is, as it may be large.
        if mesh.size == 1 and (self.is_from_batch or self._host == self._device):
            self._listing = None
            self._planning = on_host(lambda own, inputs: plan(own, split.ids(inputs)))
        else:
            self._listing = jax.jit(split.ids, out_shardings=self._device)
            self._planning = on_host(plan)

    def start(self, own: Any, inputs: list[Any]) -> Any:
        """Starts the plan, which uses up `own`."""
        if self._listing is None:
            return self._planning(own, [moved(inputs[i], self._host) for i in self.split.reads])
        ids = self._listing([moved(inputs[i], self._device) for i in self.split.reads])
        return self._planning(own, jax.device_put(ids, self._host))

    def lower(self, own: Any) -> None:
        """Lowers the plan, for `explain_kernels`."""
        types = [self.types[index] for index in self.split.reads]
        self._planning.lower(own, jax.eval_shape(self.split.ids, types) if self._listing else types)
