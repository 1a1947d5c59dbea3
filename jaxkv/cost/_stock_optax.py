"""A plain note for the errors that stock optax raises on a `RowSparse`.

The note is a hint that is worded from the error's text and traceback. Nothing else depends on it.
"""

import contextlib
import traceback
from collections.abc import Iterator

from jaxkv.core import PyTree
from jaxkv.sparse import ChangedUpdateError, UndeclaredStackError, gradient_leaves, is_row_sparse

# Arithmetic on a RowSparse fails on the type of its ids, and pairing it with a state on its class.
_SYMPTOMS = ("key<fry>", "RowSparse", "StackedRows", "PendingRows")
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
def explaining_stock_optax(grads: PyTree = None) -> Iterator[None]:
    """Adds the note to an error that sparse gradients may have caused.

    Args:
        grads: What the optimizer is given. Where that is not known, the error must give it away.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        is_explained = isinstance(error, ChangedUpdateError | UndeclaredStackError)
        is_explained |= any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ()))
        has_rows = any(map(is_row_sparse, gradient_leaves(grads)))
        if (has_rows or _is_from_rows_in_optax(error)) and not is_explained:
            error.add_note(" ".join([_NOTE, *_remedies(_optax_functions(error))]))
        raise


def _optax_functions(error: Exception) -> list[str]:
    """The functions of optax that an error has passed through, from the outermost."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    own = (x for x in frames if x.f_globals.get("__name__", "").startswith("optax."))
    return [frame.f_code.co_qualname.partition(".")[0] for frame in own]


def _is_from_rows_in_optax(error: Exception) -> bool:
    """Whether a RowSparse seems to have made optax fail, unlike a refusal of jaxkv's own."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    is_own = innermost.f_globals.get("__name__", "").startswith("jaxkv.")
    has_symptom = any(symptom in str(error) for symptom in _SYMPTOMS)
    return has_symptom and not is_own and bool(_optax_functions(error))


def _remedies(functions: list[str]) -> Iterator[str]:
    if "partition" in functions:  # It is made of `masked`.
        functions = [name for name in functions if name != "masked"]
    known = (name for name in dict.fromkeys(functions) if name in _INSTEAD)
    return (f"In place of `optax.{name}`, use {_INSTEAD[name]}." for name in known)
