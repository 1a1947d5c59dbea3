"""A report of the kind of gradient that each leaf gets."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxkv.batches import stand_in_batch
from jaxkv.core import PyTree

from ._decisions import Decision, SparseOption, decide
from ._trace import checked_positions, trace_call


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found.

    Attributes:
        leaves: For each differentiated leaf, its `name`, `shape`, `sparse` and `reason`.
        labels: A tree like the gradient, of `"sparse"` and `"dense"`, for `jaxkv.partition`.
    """

    leaves: tuple[Decision, ...]
    labels: PyTree = dataclasses.field(default=None, compare=False)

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
    sparse: SparseOption = "auto",
    vocabularies: Iterable[Any] = (),
    **kwargs: Any,
) -> Explanation:
    """Says which leaves `jaxkv.grad(fun)(*args, **kwargs)` gives a sparse gradient, and why.

    The function is only traced. The options are those of `value_and_grad`.

    The second argument, unless it is differentiated, may be any batch that a `Trainer` takes. Text,
    keys and integers that JAX cannot hold stand for rows there. Pass the trainer's `vocabularies`
    if a column of ids comes as floats, as integers with gaps do in pandas.

    Returns:
        A report to print, with a line for each differentiated leaf.
    """
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    if len(args) > 1 and 1 not in checked_positions(numbers, len(args)):
        columns = {x for own in vocabularies for x in (own if isinstance(own, tuple) else [own])}
        args = args[0], stand_in_batch(args[1], columns), *args[2:]
    trace, decisions = decide(trace_call(fun, argnums, has_aux, args, kwargs), sparse)
    # A leaf that is no array has no gradient, but `partition` needs a label for it all the same.
    kinds = iter("sparse" if decision.sparse else "dense" for decision in decisions)
    labels = [next(kinds) if is_taken else "dense" for is_taken in trace.arguments.taken]
    return Explanation(tuple(decisions), trace.arguments.structure.unflatten(labels))
