"""A table to search, and the vocabulary that says which id each of its rows is for."""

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
    """

    label: str
    type: jax.ShapeDtypeStruct
    read: Callable[[range | np.ndarray], Sequence[AnyArray]]
    decode: Callable[[Sequence[jax.Array]], jax.Array]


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


def owner_of(table: Rows, vocabularies: Vocabularies, is_keyed: bool) -> Any:
    """The vocabulary of a table, or None if it has none. It raises if that is not on record.

    Args:
        is_keyed: Whether it is known to have some vocabulary, which is all that 81e6be5 recorded.
    """
    shape, undecided = table.type.shape, {}
    if len(shape) != 2 or not jnp.issubdtype(table.type.dtype, jnp.floating):
        raise ValueError(
            f"top_k searches a matrix of floats, but {table.label!r} is {table.type.dtype}"
            f"{list(shape)}. Score other arrays with `apply`."
        )
    parts = zip(vocabularies.names, vocabularies.members, vocabularies.records, strict=True)
    for name, member, record in parts:
        if table.label in (*(member.tables or ()), *record.tables):
            return member
        if member.tables is None and not record.tables and shape[0] >= member.num_rows - 1:
            undecided[name] = member
    if is_keyed and len(undecided) == 1:
        return next(iter(undecided.values()))
    if undecided:
        raise ValueError(
            f"top_k cannot tell whether the rows of {table.label!r} are those of a vocabulary, "
            f"since none of {list(undecided)} has a record of its tables. Name them with "
            "`Vocabulary(..., tables=)`, or take a step first, and export again."
        )
    return None
