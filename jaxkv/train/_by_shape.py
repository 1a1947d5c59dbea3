"""A trainer's function, compiled once for each shape of batch."""

from collections.abc import Callable
from typing import Any

import jax

from jaxkv.store._program_cache import ProgramCache, fresh_jit
from jaxkv.train._float_ids import FloatIds, floats_used_as_ids, warn_of_missing_ids

BATCHES, GRADIENTS = "Batches", "Gradients"


class ByShape:
    """Like `jax.jit(function)`, with its programs in a cache of bounded size.

    Args:
        cache: Where the programs are kept.
        function: Its last argument is the one whose shapes may change from call to call.
        what: The name of those arguments in warnings; None for no warnings.
        function_at: The position of an argument that is a user's function, if there is one.
        options: For `jax.jit`.
    """

    def __init__(
        self,
        cache: ProgramCache,
        function: Callable[..., Any],
        what: str | None,
        function_at: int | None = None,
        **options: Any,
    ) -> None:
        self._cache, self._function, self._what = cache, function, what
        self._function_at, self._options = function_at, options

    def __call__(self, *arguments: Any) -> Any:
        return self.jitted_for(*arguments)(*arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        return self.jitted_for(*arguments).lower(*arguments)

    def jitted_for(self, *arguments: Any) -> Any:
        """The jitted function to call with these arguments, which this also checks."""
        leaves, structure = jax.tree.flatten(arguments[-1])
        given = (
            None if self._function_at is None else jax.tree.structure(arguments[self._function_at])
        )
        kind = self._function.__name__, given, structure, tuple(map(_dtype, leaves))
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])

        def make() -> tuple[Any, set[FloatIds]]:
            jitted = fresh_jit(self._function, **self._options)
            return jitted, floats_used_as_ids(jitted, arguments) if self._what == BATCHES else set()

        jitted, float_ids = self._cache.get(kind, shapes, make, self._what)
        if float_ids:
            warn_of_missing_ids(arguments[-1], float_ids)
        return jitted


def _dtype(leaf: Any) -> Any:
    return getattr(leaf, "dtype", type(leaf))
