"""A plain note for the errors that stock optax raises on a `RowSparse`."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from jaxkv.optim.analysis import CATCHES_UP, ROUNDED
from jaxkv.sparse import RowSparse, gradient_leaves, is_row_sparse

_NOTE = (
    "Some gradients are sparse, which stock optax optimizers cannot take. If this is one, use its "
    "namesake such as `jaxkv.adam`, `jaxkv.lazy`, or sparse=False."
)
# Arithmetic on a RowSparse fails on the type of its ids, and pairing it with a state on its class.
_SYMPTOMS = ("key<fry>", str(RowSparse), f"{RowSparse.__name__}(")


@contextlib.contextmanager
def explaining_stock_optax(grads: Any = None) -> Iterator[None]:
    """Adds the note to an error that sparse gradients may have caused.

    Args:
        grads: What the optimizer is given. Where that is not known, the error must give it away.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        is_explained = error.args[:1] in ((ROUNDED,), (CATCHES_UP,))
        is_explained |= _NOTE in getattr(error, "__notes__", ())
        has_rows = any(map(is_row_sparse, gradient_leaves(grads)))
        if (has_rows or _is_from_rows_in_optax(error)) and not is_explained:
            error.add_note(_NOTE)
        raise


def _is_from_rows_in_optax(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    is_in_optax = any(module.startswith("optax.") for module in modules)
    return is_in_optax and any(symptom in str(error) for symptom in _SYMPTOMS)
