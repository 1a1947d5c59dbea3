"""Running the parts of a traced function where their arrays are: on the host, or on the device."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxkv.core import PyTree
from jaxkv.core.tracing import ClosedProgram, jaxprs
from jaxkv.kernels import xla_only
from jaxkv.tables import call_on_stored

from ._files import FileArray, call_on_files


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
    ) -> None:
        jaxpr, num_arrays = jaxprs.open_program(program)[0], len(arrays)
        is_same = lambda i: i < num_arrays and jaxpr.outvars[i] is jaxpr.invars[i]  # noqa: E731
        self.writes, self._place = [i for i in sorted(writes) if not is_same(i)], place
        pruned, self.reads = jaxprs.pruned(program, self.writes)
        self._num_arrays = num_arrays
        replaced = {
            i for i in self.writes if i < num_arrays and not isinstance(arrays[i], FileArray)
        }
        donated = [position for position, i in enumerate(self.reads) if i in replaced]

        def run(*inputs: Any) -> list[Any]:
            return call_on_stored(lambda own: jaxprs.call(pruned, *own), inputs)

        self._jitted = jax.jit(run, donate_argnums=donated, out_shardings=place)

    def fetch(self, inputs: Sequence[Any]) -> list[Any]:
        """Moves the inputs that this program reads to where it runs."""
        return [_moved(inputs[index], self._place) for index in self.reads]

    def run(self, fetched: Sequence[Any], inputs: Sequence[Any]) -> dict[int, Any]:
        """Its results by their numbers. It consumes the arrays that they replace."""
        if not self.writes:
            return {}
        homes = [inputs[index] for index in self.writes if index < self._num_arrays]
        if any(isinstance(x, FileArray) for x in (*fetched, *homes)):
            results = call_on_files(self._jitted, fetched, homes)
        else:
            results = self._jitted(*fetched)
        return dict(zip(self.writes, results, strict=True))


def traced(function: Callable[..., Any], inputs: PyTree) -> tuple[ClosedProgram, PyTree]:
    """The program of `function(*inputs)` on flat arrays, and the types of its result."""
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    trace = functools.partial(jax.make_jaxpr(function, return_shape=True), *types)
    if not any(isinstance(x, FileArray) for x in jax.tree.leaves(inputs)):
        return trace()
    with xla_only():  # A kernel would hide which rows it reads.
        return trace()


def _moved(value: Any, place: Sharding) -> Any:
    if isinstance(value, np.ndarray | np.generic | FileArray):
        return value
    is_there = value.sharding.device_set == place.device_set
    return value if is_there else jax.device_put(value, place)
