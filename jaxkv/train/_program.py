"""A trainer's function, compiled once for each shape of batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxkv.batches import FloatIds, floats_used_as_ids, warn_of_missing_ids
from jaxkv.tables import DeviceTable
from jaxkv.tables.mesh import placement
from jaxkv.tracing import ProgramCache, fresh_jit

BATCHES, GRADIENTS = "Batches", "Gradients"


@dataclasses.dataclass
class Program:
    """Like `jax.jit(function)`, with its programs in a `cache` of bounded size.

    Attributes:
        function: Takes a table and a progress first, and last what may change its shapes.
        what: The name of that last argument in warnings; None for no warnings.
        consumes: Whether it reuses the memory of the first two.
    """

    cache: ProgramCache
    run: placement.Run
    function: Callable[..., Any]
    what: str | None
    consumes: bool = False

    def __call__(self, *arguments: Any) -> Any:
        jitted, float_ids = self.compiled_for(*arguments)
        if float_ids:
            warn_of_missing_ids(arguments[-1], float_ids)
        return self.run(jitted, *arguments)

    def compiled_for(self, *arguments: Any) -> tuple[Any, set[FloatIds]]:
        """The jitted function for these arguments, and the floats that it uses as ids."""
        leaves, structure = jax.tree.flatten(arguments[-1])
        functions = [jax.tree.structure(x) for x in arguments if type(x) is jax.tree_util.Partial]
        dtypes = [getattr(leaf, "dtype", type(leaf)) for leaf in leaves]
        # A push to an external table can fail after the program, and must then leave a state.
        donates = self.consumes and isinstance(arguments[0], DeviceTable)
        kind: Any = self.function.__name__, donates, structure, *functions, *dtypes
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])

        def make() -> tuple[Any, set[FloatIds]]:
            jitted = fresh_jit(self.function, donate_argnums=(0, 1) if donates else ())
            return jitted, floats_used_as_ids(jitted, arguments) if self.what == BATCHES else set()

        return self.cache.get(kind, shapes, make, self.what)
