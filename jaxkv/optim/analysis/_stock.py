"""Stock optax cannot take a `RowSparse`. Noticing that, and giving it arrays instead."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from jaxkv.core import LARGE_TABLE, PyTree, by_name, map_with_name, warn
from jaxkv.core.tracing import if_computed, trusted
from jaxkv.optim.step import rounds
from jaxkv.sparse import RowSparse, final_error, is_row_sparse

from ._final import as_final

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

Choice = Callable[[RowSparse], bool]


def takes_rows(update: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Declares that an `update` can take a RowSparse, so that its errors are never tried again."""

    @functools.wraps(update)
    def declared(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return update(*args, **kwargs)
        except (TypeError, ValueError) as error:
            error.is_jaxkv_refusal = True  # type: ignore[union-attr]
            raise

    return declared


def is_empty(grad: RowSparse) -> bool:
    """Whether a gradient has no entries, as that of a parameter which the loss does not use."""
    return not rounds.is_pending(grad) and not grad.values.shape[0]


def is_cheap(grad: RowSparse) -> bool:
    return is_empty(grad) or math.prod(grad.shape) < LARGE_TABLE


def with_arrays_if_needed(
    update: Callable[[PyTree], _Result], grads: PyTree, tries: Sequence[Choice]
) -> _Result:
    """`update(grads)`. While that fails, the RowSparse values of the next try are made arrays.

    An error that has nothing to do with them is raised again by the last try.
    """
    try:
        return update(grads)
    except (TypeError, ValueError) as error:
        rows = [grad for grad in by_name(grads, is_row_sparse).values() if is_row_sparse(grad)]
        tries = [is_chosen for is_chosen in tries if any(map(is_chosen, rows))]
        if not tries or getattr(error, "is_jaxkv_refusal", False):
            raise
    dense = map_with_name(functools.partial(_as_array, tries[0]), grads, is_leaf=is_row_sparse)
    return with_arrays_if_needed(update, dense, tries[1:])


@trusted
def _as_array(is_chosen: Choice, name: str, grad: Any) -> Any:
    if not (is_row_sparse(grad) and is_chosen(grad)):
        return grad
    message = (
        f"Each step will cost the whole of params{name}, because its optimizer is a stock optax "
        "one, which needs a dense gradient. Use its namesake such as `jaxkv.adam`, or "
        "`jaxkv.lazy`, or pass sparse=False for this leaf to accept the cost."
    )
    array: jax.Array = grad.todense()
    array = array if is_cheap(grad) else if_computed(array, lambda: warn(message))
    return as_final(array, error, name) if (error := final_error(grad)) else array
