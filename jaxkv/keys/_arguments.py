"""Checking what a user gives a vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.batches import Keys, looks_like_keys
from jaxkv.kernels.reference import PADDING_KEY

from ._first_rows import Initializer

EITHER_KEYS_OR_IDS = (
    "uint32 with a last axis of 2, which may be stored keys or pairs of ids. Wrap keys in "
    "`jaxkv.Keys(array)`. For ids, call `jaxkv.to_keys(array)` or cast them to int64."
)


class Settings(NamedTuple):
    """A vocabulary's static settings. A dict of initializers is kept as pairs, to be hashable."""

    min_count: int
    initializer: Any
    tables: tuple[str, ...] | None = None

    @classmethod
    def checked(cls, min_count: int, initializer: Any, tables: Any) -> "Settings":
        is_dict = isinstance(initializer, Mapping)
        functions = initializer.values() if is_dict else [initializer]
        if initializer is not None and not all(map(callable, functions)):
            raise TypeError(
                "initializer must be like `jax.nn.initializers.normal(0.01)`, or a dict of those "
                f"by table, not {initializer!r}."
            )
        if tables is not None:
            names = [tables] if isinstance(tables, str) else tables
            if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
                raise TypeError(f"tables must be a list of names, like ['items'], not {tables!r}.")
            tables = tuple(dict.fromkeys(names))
        return cls(int(min_count), tuple(initializer.items()) if is_dict else initializer, tables)


def initializer_of(given: Any, label: str, is_state: bool = False) -> Initializer | None:
    """The initializer of one table. A single one serves the weights, but not the model state."""
    return given.get(label) if isinstance(given, dict) else None if is_state else given


def check_initializers(subject: str, given: Any, tables: Sequence[str]) -> None:
    if isinstance(given, dict) and (unknown := [x for x in given if x not in tables]):
        raise ValueError(f"`initializer=` of {subject} names {unknown}, but it has {tables}.")


def check_labels(subject: str, tables: Sequence[str], labels: Sequence[str]) -> None:
    if unknown := [label for label in tables if label not in labels]:
        raise ValueError(f"`tables=` of {subject} names {unknown}, but the arrays are {labels}.")


def checked_keys(keys: Any) -> jax.Array:
    if isinstance(keys, Keys):
        return jnp.asarray(Keys(keys.array).array)
    if looks_like_keys(keys):
        raise TypeError(f"A vocabulary takes `jaxkv.Keys`, but got {EITHER_KEYS_OR_IDS}")
    raise TypeError(
        f"A vocabulary takes `jaxkv.Keys`, but got {type(keys).__name__}. Call `jaxkv.to_keys` on "
        "the ids first, outside `jit`."
    )


def check_first_keys(keys: Keys, num_rows: int) -> None:
    """Refuses keys for `from_keys` that are too many, are padding or repeat."""
    if len(keys) >= num_rows:
        raise ValueError(
            f"{len(keys):,} ids need {len(keys) + 1:,} rows, since the last is for unknown ids, "
            f"but num_rows is {num_rows:,}. Add a row to the table."
        )
    if len(gaps := np.flatnonzero((np.asarray(keys) == PADDING_KEY).all(1))):
        raise ValueError(
            f"ids[{gaps[0]}] is missing or is padding, which gets no row. Drop it and its row, or "
            "pass `padding=None` if it is -1 and an id."
        )
    numbers = keys.view(np.uint64)[:, 0]
    order = np.argsort(numbers, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(numbers[order]) == 0)):
        first, second = order[repeats[0] :][:2]
        raise ValueError(f"ids[{first}] and ids[{second}] are the same id. Drop one, and its row.")
