"""A table to search, and the vocabulary that says which id each of its rows is for."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.core import AnyArray
from jaxkv.keys import Record, Vocabularies


class Rows(NamedTuple):
    """A table, wherever it is kept.

    Attributes:
        read: Gives a range or a vector of rows as they are stored, in one or more arrays.
        decode: Makes rows of those inside `jit`. Equal ones share a program.
        guard: Runs a pass over the rows, and runs it again if they may have changed under it.
    """

    label: str
    type: jax.ShapeDtypeStruct
    read: Callable[[range | np.ndarray], Sequence[AnyArray]]
    decode: Callable[[Sequence[jax.Array]], jax.Array]
    guard: Callable[[Callable[[], Any]], Any] = operator.call


class Ids(NamedTuple):
    """A vocabulary, wherever it is kept. Its keys are `uint64`, and own the first `size` rows.

    Attributes:
        rows_of: Gives the row of each key in a vector, or -1.
        entries: Yields keys with their rows. A row's key is the last one given for it.
    """

    record: Record
    size: int
    rows_of: Callable[[np.ndarray], np.ndarray]
    entries: Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]

    def keys_at(self, rows: np.ndarray) -> np.ndarray:
        """The key of each row, in one pass whose memory does not follow the vocabulary."""
        wanted, back = np.unique(rows, return_inverse=True)
        found, marks = np.zeros(len(wanted), np.uint64), np.zeros(2**18, bool)
        marks[wanted & (len(marks) - 1)] = True  # These rule out nearly all other rows.
        for keys, own in self.entries() if len(wanted) else ():
            likely = np.flatnonzero(marks.take(own & (len(marks) - 1)))
            places = wanted.searchsorted(own[likely]).clip(max=len(wanted) - 1)
            is_wanted = wanted[places] == own[likely]
            found[places[is_wanted]] = keys[likely[is_wanted]]
        return found[back]


def checked_name(label: object, labels: Collection[str]) -> str:
    if not isinstance(label, str) or label not in labels:
        given = repr(label) if isinstance(label, str) else f"a {type(label).__name__}"
        raise ValueError(f"top_k takes a table's name, one of {list(labels)}, but got {given}.")
    return label


def owner_of(
    table: Rows, vocabularies: Vocabularies, is_keyed: bool, is_traced: bool
) -> int | None:
    """The position of a table's vocabulary, or None if it has none. It raises if that is unknown.

    Args:
        is_keyed: Whether it is known to have some vocabulary, which is all that 81e6be5 recorded.
        is_traced: Whether a trainer's steps have shown which arrays are keyed.
    """
    shape = table.type.shape
    if len(shape) != 2 or not jnp.issubdtype(table.type.dtype, jnp.floating):
        raise ValueError(
            f"top_k searches a matrix of floats, but {table.label!r} is {table.type.dtype}"
            f"{list(shape)}. Score other arrays with `apply`."
        )
    if len(possible := vocabularies.owners_of(table.label)) == 1:
        return possible[0]
    if not possible and (is_keyed or not is_traced):
        pairs = enumerate(zip(vocabularies.members, vocabularies.records, strict=True))
        possible = [i for i, pair in pairs if _may_own(*pair, shape[0])]
        if is_keyed and len(possible) == 1:
            return possible[0]
    if possible:
        raise ValueError(
            f"top_k cannot tell whether the rows of {table.label!r} are those of a vocabulary in "
            f"{[vocabularies.names[i] for i in possible]}. Name each one's own tables with "
            "`Vocabulary(..., tables=)`, or export from a trainer that has taken a step. An array "
            "that is made from a table may take that table's name."
        )
    return None


def _may_own(vocabulary: Any, record: Record, num_rows: int) -> bool:
    """An array that was made from a recorded table has as many rows, and no record of its own."""
    fits = num_rows == vocabulary.num_rows if record.tables else num_rows >= vocabulary.num_rows - 1
    return vocabulary.tables is None and fits
