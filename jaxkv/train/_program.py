"""A trainer's function, compiled once for each shape of batch."""

from collections.abc import Callable
from typing import Any

import jax

from jaxkv.tables import Run
from jaxkv.tracing import ProgramCache, fresh_jit

from ._float_ids import FloatIds, floats_used_as_ids, warn_of_missing_ids

BATCHES, GRADIENTS = "Batches", "Gradients"


class Program:
    """Like `jax.jit(function)`, with its programs in a cache of bounded size.

    Args:
        cache: Where the programs are kept.
        run: What calls them.
        function: Its last argument is the one whose shapes may change from call to call.
        what: The name of those arguments in warnings; None for no warnings.
        donated: The positions of the arguments that a call consumes.
    """

    def __init__(
        self,
        cache: ProgramCache,
        run: Run,
        function: Callable[..., Any],
        what: str | None,
        donated: tuple[int, ...] = (),
    ) -> None:
        self._cache, self._run, self._function = cache, run, function
        self._what, self._donated = what, donated

    def __call__(self, *arguments: Any) -> Any:
        jitted, float_ids = self.compiled_for(*arguments)
        if float_ids:
            warn_of_missing_ids(arguments[-1], float_ids)
        return self._run(jitted, *arguments)

    def compiled_for(self, *arguments: Any) -> tuple[Any, set[FloatIds]]:
        """The jitted function for these arguments, and the floats that it uses as ids."""
        leaves, structure = jax.tree.flatten(arguments[-1])
        functions = [jax.tree.structure(x) for x in arguments if type(x) is jax.tree_util.Partial]
        dtypes = [getattr(leaf, "dtype", type(leaf)) for leaf in leaves]
        kind: Any = self._function.__name__, structure, *functions, *dtypes
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])

        def make() -> tuple[Any, set[FloatIds]]:
            jitted = fresh_jit(self._function, donate_argnums=self._donated)
            return jitted, floats_used_as_ids(jitted, arguments) if self._what == BATCHES else set()

        return self._cache.get(kind, shapes, make, self._what)
