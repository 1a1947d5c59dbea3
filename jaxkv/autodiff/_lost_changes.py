"""Refusing a function that changes a copy of a Flax NNX module, which its caller never sees."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ._trace import checked_positions


def refusing_lost_changes(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., Any]:
    """`fun`, which raises if it advances NNX state in these arguments and does not return it."""
    nnx = sys.modules.get("flax.nnx")  # No module exists before its import.
    if nnx is None:
        return fun

    def is_variable(node: object) -> bool:
        return isinstance(node, nnx.Variable)

    def watched_fun(*args: Any, **kwargs: Any) -> Any:
        numbers = argnums if isinstance(argnums, Sequence) else [argnums]
        # Flax's own transformations put new tracers even into weights that they leave alone.
        before = [
            (f"args[{position}]{jax.tree_util.keystr(path)}", node, node.get_raw_value())
            for position in checked_positions(numbers, len(args))
            for path, node in jax.tree.leaves_with_path(args[position], is_variable)
            if is_variable(node) and not isinstance(node, nnx.Param)
        ]
        result = fun(*args, **kwargs)
        returned = jax.tree.leaves(result)
        lost = [
            name
            for name, node, value in before
            if not any(node.get_raw_value() is kept for kept in [value, *returned])
        ]
        if lost:
            raise ValueError(
                f"The function changes {', '.join(lost)} in a copy of an NNX module, so dropout "
                "masks would repeat and batch statistics stand still. Use `jaxkv.nnx.grad`; for a "
                "Trainer, `nnx.split` the module and pass all but its weights as `model_state`."
            )
        return result

    return watched_fun
