"""A trainer's function, compiled once for each shape of batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxkv.core import PyTree
from jaxkv.core.tracing import ProgramCache, fresh_jit
from jaxkv.tables import Run

BATCHES, GRADIENTS = "Batches", "Gradients"


@dataclasses.dataclass
class CachedProgram:
    """Like `jax.jit(function)`, with its programs in a `cache` of bounded size.

    Attributes:
        function: Takes a table and a progress first, and last what may change its shapes.
        what: The name of that last argument in warnings; None for no warnings.
        consumes: Whether it reuses the memory of the first two.
    """

    cache: ProgramCache
    run: Run
    function: Callable[..., Any]
    what: str | None
    consumes: bool = False

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self.run(self.compiled_for(*arguments), *arguments)

    def compiled_for(self, *arguments: PyTree) -> Any:
        """The jitted function for these arguments."""
        leaves, structure = jax.tree.flatten(arguments[-1])
        functions = [jax.tree.structure(x) for x in arguments if type(x) is jax.tree_util.Partial]
        dtypes = [getattr(leaf, "dtype", type(leaf)) for leaf in leaves]
        donates = self.consumes and arguments[0].in_program
        kind: Any = self.function.__name__, donates, structure, *functions, *dtypes
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        make = lambda: fresh_jit(self.function, donate_argnums=(0, 1) if donates else ())  # noqa: E731
        return self.cache.get(kind, shapes, make, self.what)
