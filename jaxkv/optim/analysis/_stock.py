"""Stock optax cannot take a `RowSparse`. Noticing that, and giving it arrays instead."""

import functools
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxkv.core import LARGE_TABLE, by_name, map_with_name, warn
from jaxkv.core.tracing import if_computed
from jaxkv.optim.step import rounds
from jaxkv.sparse import RowSparse, final_error, is_row_sparse

from ._final import as_final

# Arithmetic on a RowSparse fails on the type of its ids, and pairing it with a state on its class.
_SYMPTOMS = ("key<fry>", "RowSparse", "StackedRows", "PendingRows")

Choice = Callable[[RowSparse], bool]


def optax_functions(error: Exception) -> list[str]:
    """The functions of optax that an error has passed through, from the outermost."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    own = (x for x in frames if x.f_globals.get("__name__", "").startswith("optax."))
    return [frame.f_code.co_qualname.partition(".")[0] for frame in own]


def is_from_rows_in_optax(error: Exception) -> bool:
    """Whether a RowSparse has made optax fail, unlike a refusal of jaxkv's own."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    is_own = innermost.f_globals.get("__name__", "").startswith("jaxkv.")
    has_symptom = any(symptom in str(error) for symptom in _SYMPTOMS)
    return has_symptom and not is_own and bool(optax_functions(error))


def is_empty(grad: RowSparse) -> bool:
    """Whether a gradient has no entries, as that of a parameter which the loss does not use."""
    return not rounds.is_pending(grad) and not grad.values.shape[0]


def is_cheap(grad: RowSparse) -> bool:
    return is_empty(grad) or math.prod(grad.shape) < LARGE_TABLE


def with_arrays_if_needed(update: Callable[[Any], Any], grads: Any, tries: Sequence[Choice]) -> Any:
    """`update(grads)`. While optax fails on a RowSparse, those of the next try are made arrays."""
    try:
        return update(grads)
    except (TypeError, ValueError) as error:
        rows = [grad for grad in by_name(grads, is_row_sparse).values() if is_row_sparse(grad)]
        tries = [is_chosen for is_chosen in tries if any(map(is_chosen, rows))]
        if not tries or not is_from_rows_in_optax(error):
            raise
    dense = map_with_name(functools.partial(_as_array, tries[0]), grads, is_leaf=is_row_sparse)
    return with_arrays_if_needed(update, dense, tries[1:])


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
    return as_final(array, error) if (error := final_error(grad)) else array
