"""A plain note for the errors that stock optax raises on a `RowSparse`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxkv.optim.analysis import (
    AVERAGED,
    CATCHES_UP,
    ROUNDED,
    is_from_rows_in_optax,
    optax_functions,
)
from jaxkv.sparse import gradient_leaves, is_row_sparse

_NOTE = (
    "Some gradients are sparse, which stock optax optimizers cannot take. If this is one, use its "
    "namesake such as `jaxkv.adam`, `jaxkv.lazy`, or sparse=False."
)
_BY_LABEL = "`jaxkv.partition`, for which a RowSparse is one leaf and stock optimizers work"
_INSTEAD = {
    "partition": _BY_LABEL,
    "masked": f"{_BY_LABEL}, or the `mask` of `jaxkv.adamw`",
    "ema": "`jaxkv.ema(optimizer, decay)` for an average of the weights",
    "MultiSteps": "`jaxkv.accumulate`",
    "apply_every": "`jaxkv.accumulate`",
    "apply_if_finite": "`jaxkv.apply_if_finite`",
    "clip_by_global_norm": "`jaxkv.clip_by_global_norm`",
    "global_norm": "`jaxkv.global_norm`",
}


@contextlib.contextmanager
def explaining_stock_optax(grads: Any = None) -> Iterator[None]:
    """Adds the note to an error that sparse gradients may have caused.

    Args:
        grads: What the optimizer is given. Where that is not known, the error must give it away.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        is_explained = error.args[:1] in ((ROUNDED,), (CATCHES_UP,), (AVERAGED,))
        is_explained |= any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ()))
        has_rows = any(map(is_row_sparse, gradient_leaves(grads)))
        if (has_rows or is_from_rows_in_optax(error)) and not is_explained:
            error.add_note(" ".join([_NOTE, *_remedies(optax_functions(error))]))
        raise


def _remedies(functions: list[str]) -> Iterator[str]:
    if "partition" in functions:  # It is made of `masked`.
        functions = [name for name in functions if name != "masked"]
    known = (name for name in dict.fromkeys(functions) if name in _INSTEAD)
    return (f"In place of `optax.{name}`, use {_INSTEAD[name]}." for name in known)
