"""A report of the kind of gradient that each leaf gets."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ._decisions import Decision, decide
from ._trace import trace_call


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Each of `leaves` has a `name`, `shape`, `sparse` and `reason`."""

    leaves: tuple[Decision, ...]

    def __repr__(self) -> str:
        labels = [f"{leaf.name} {leaf.shape}" for leaf in self.leaves]
        width = max(map(len, labels), default=0)
        return "\n".join(
            f"{label:{width}}  {'sparse' if leaf.sparse else 'dense':6}  {leaf.reason}"
            for label, leaf in zip(labels, self.leaves, strict=True)
        )


def explain(
    fun: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    sparse: Any = "auto",
    **kwargs: Any,
) -> Explanation:
    """Says which leaves `jaxkv.grad(fun)(*args, **kwargs)` gives a sparse gradient, and why.

    The function is only traced. The options are those of `value_and_grad`.

    Returns:
        A report to print, with a line for each differentiated leaf.
    """
    return Explanation(tuple(decide(trace_call(fun, argnums, has_aux, args, kwargs), sparse)))
