"""Running the parts of a traced function where their arrays are: on the host, or on the device."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, Sharding

from jaxkv.core import PyTree
from jaxkv.core.tracing import ClosedProgram, jaxprs
from jaxkv.distributed import meshes, replicated
from jaxkv.kernels import xla_only
from jaxkv.tables import call_on_stored

from ._files import FileArray, call_on_files


@functools.cache
def host_mesh() -> Mesh:
    """JAX's CPU device, whose arrays are in the host's memory."""
    try:
        return meshes.mesh_over(jax.local_devices(backend="cpu")[:1])
    except RuntimeError as error:
        raise RuntimeError(
            "`offload` needs JAX's CPU backend. Add cpu to JAX_PLATFORMS."
        ) from error


class PrunedProgram:
    """Some results of a program, and only the work that those need.

    Attributes:
        writes: The numbers of those results. The first results replace the first inputs, `arrays`.
        reads: The numbers of the inputs that it needs.
    """

    def __init__(
        self,
        program: ClosedProgram,
        writes: Collection[int],
        arrays: Sequence[Any],
        place: Sharding,
        kept: Collection[int] = (),
    ) -> None:
        """It reuses the memory of the arrays that it replaces, but for those that are `kept`."""
        jaxpr, num_arrays = jaxprs.open_program(program)[0], len(arrays)
        is_same = lambda i: i < num_arrays and jaxpr.outvars[i] is jaxpr.invars[i]  # noqa: E731
        self.writes, self._place = [i for i in sorted(writes) if not is_same(i)], place
        pruned, self.reads = jaxprs.pruned(program, self.writes)
        self._num_arrays, self._types = num_arrays, pruned.in_avals
        replaced = {
            i for i in self.writes if i < num_arrays and not isinstance(arrays[i], FileArray)
        }
        donated = [position for position, i in enumerate(self.reads) if i in replaced - {*kept}]

        def run(*inputs: Any) -> list[Any]:
            return call_on_stored(lambda own: jaxprs.call(pruned, *own), inputs)

        self._jitted = jax.jit(run, donate_argnums=donated, out_shardings=place)

    def fetch(self, inputs: Sequence[Any]) -> list[Any]:
        """Moves the inputs that this program reads to where it runs."""
        return [moved(inputs[index], self._place) for index in self.reads]

    def run(self, fetched: Sequence[Any], inputs: Sequence[Any]) -> dict[int, Any]:
        """Its results by their numbers. It consumes the arrays that they replace."""
        if not self.writes:
            return {}
        homes = [inputs[index] for index in self.writes if index < self._num_arrays]
        if any(type(x) is FileArray for x in (*fetched, *homes)):
            results = call_on_files(self._jitted, fetched, homes)
        else:
            results = self._jitted(*fetched)
        return dict(zip(self.writes, results, strict=True))

    def lower(self) -> None:
        """Lowers it as for arrays in memory, for `explain_kernels`."""
        if self.writes:
            self._jitted.lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._types))


class SidedProgram:
    """A program of which the results `on_device` are computed on a mesh, and the rest on the host.

    Attributes:
        changes_arrays: Whether it replaces any of the `arrays`, which are its first inputs.
    """

    def __init__(
        self, program: ClosedProgram, arrays: Sequence[Any], on_device: Collection[int], mesh: Mesh
    ) -> None:
        rest = set(range(len(program.out_avals))) - {*on_device}
        last = PrunedProgram(program, rest, arrays, replicated(host_mesh()))
        # If the device is the host's CPU, both sides are handed the very same arrays.
        kept = (
            last.reads if last.writes and mesh.devices.flat[0] in host_mesh().devices.flat else ()
        )
        first = PrunedProgram(program, on_device, arrays, replicated(mesh), kept)
        self._parts = [part for part in (first, last) if part.writes]
        self.changes_arrays = any(part.writes[0] < len(arrays) for part in self._parts)

    def run(self, inputs: Sequence[Any]) -> dict[int, Any]:
        """Its results by their numbers, but for the arrays that it leaves as they are."""
        # One side may read an array that the other uses up.
        fetched = [part.fetch(inputs) for part in self._parts]
        results: dict[int, Any] = {}
        for part, own in zip(self._parts, fetched, strict=True):
            results |= part.run(own, inputs)
        return results

    def lower(self) -> None:
        for part in self._parts:
            part.lower()


def traced(function: Callable[..., Any], inputs: PyTree) -> tuple[ClosedProgram, PyTree]:
    """The program of `function(*inputs)` on flat arrays, and the types of its result."""
    types = jax.tree.map(_type_of, inputs)
    trace = functools.partial(jax.make_jaxpr(function, return_shape=True), *types)
    if not any(isinstance(x, FileArray) for x in jax.tree.leaves(inputs)):
        return trace()
    with xla_only():  # A kernel would hide which rows it reads.
        return trace()


def _type_of(array: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype, weak_type=getattr(array, "weak_type", False))


def moved(value: Any, place: Sharding) -> Any:
    """An array on the devices of `place`. What `jit` can take anywhere stays as it is."""
    sharding = getattr(value, "sharding", place)
    is_there = sharding is place or sharding.device_set == place.device_set
    return value if is_there else jax.device_put(value, place)
