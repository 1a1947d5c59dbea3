"""A model's vocabularies, and the columns of a batch that each one serves."""

import collections
import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ._hashing import to_keys
from ._vocabulary import Vocabulary, are_keys

Columns = str | tuple[str, ...]


@jax.tree_util.register_pytree_with_keys_class
class Vocabularies(Mapping[Columns, Vocabulary]):
    """A pytree, which a dict with both strings and tuples as keys cannot be.

    A vocabulary is found by the key that it was given under, or by any one of its columns. In
    metrics and checkpoints it has the name of its first column.
    """

    def __init__(self, groups: Sequence[Columns], members: Sequence[Any]) -> None:
        self._groups, self.members = tuple(groups), tuple(members)
        self.columns = [x if isinstance(x, tuple) else (x,) for x in groups]
        self.names = [columns[0] for columns in self.columns]

    @classmethod
    def checked(cls, given: Any) -> Self:
        """From the argument of `Trainer`."""
        if not (
            isinstance(given, Mapping) and all(isinstance(x, Vocabulary) for x in given.values())
        ):
            raise TypeError(
                "vocabularies must be a dict like `{'user': jaxkv.Vocabulary(1000)}`, with a tuple "
                f"for columns that share one, but got {given!r}."
            )
        self = cls(list(given), list(given.values())) if () not in given else None
        counts = collections.Counter(itertools.chain(*self.columns) if self else ())
        if self is None or max(counts.values()) > 1:
            raise ValueError(f"vocabularies must name each column once, but has {list(given)}.")
        return self

    def holding(self, members: Sequence[Any]) -> Self:
        return type(self)(self._groups, members)

    def with_keys(self, batch: Any, needs_all: bool) -> Any:
        """On the host, turns the raw ids of a batch into keys."""
        present = _columns_of(batch)
        named = list(itertools.chain(*self.columns))
        if needs_all and (missing := [name for name in named if name not in present]):
            raise ValueError(
                f"vocabularies names the columns {missing}, but the batch has {list(present)}. A "
                "batch must be a dict, a DataFrame, a named tuple or a dataclass that has them."
            )
        for name in named:
            if are_keys(present.get(name)) and present[name].ndim == 1:
                raise ValueError(
                    f"The column {name!r} is two uint32 numbers, which may be two ids or one key. "
                    "Give ids as int64, or a key in a list: `jaxkv.to_keys([id])`."
                )
        raw = [name for name in named if name in present and not are_keys(present[name])]
        return (
            _replaced(batch, {name: _as_keys(name, present[name]) for name in raw})
            if raw
            else batch
        )

    def keys_in(self, batch: Any) -> list[jax.Array]:
        """For each vocabulary, the keys of all its columns as one vector."""
        present, none = _columns_of(batch), np.zeros((0, 2), np.uint32)
        parts = ([present[x].reshape(-1, 2) for x in own if x in present] for own in self.columns)
        return [jnp.concatenate(own or [none]) for own in parts]

    def count_in(self, batch: Any) -> list[int]:
        """The lengths of those vectors."""
        present = _columns_of(batch)
        return [sum(present[name].size // 2 for name in own) for own in self.columns]

    def with_rows(self, batch: Any, rows: Sequence[jax.Array]) -> Any:
        """The batch with the rows of what `keys_in` gave in place of its keys."""
        present, changes = _columns_of(batch), {}
        for columns, own in zip(self.columns, rows, strict=True):
            for name in filter(present.__contains__, columns):
                shape = present[name].shape[:-1]
                changes[name], own = own[: math.prod(shape)].reshape(shape), own[math.prod(shape) :]
        return _replaced(batch, changes) if changes else batch

    def columns_in(self, batch: Any) -> dict[str, Any]:
        """Those of its columns that a batch has."""
        present = _columns_of(batch)
        return {name: present[name] for name in itertools.chain(*self.columns) if name in present}

    def with_columns(self, batch: Any, columns: dict[str, Any]) -> Any:
        return _replaced(batch, columns) if columns else batch

    def marked(self, batch: Any, mark: Callable[[int | None], Any]) -> Any:
        """A tree like the batch, of `mark(number of its vocabulary)` for each array."""
        own = {
            name: mark(number) for number, columns in enumerate(self.columns) for name in columns
        }
        return _replaced(jax.tree.map(lambda _: mark(None), batch), own)

    def __getitem__(self, key: Columns) -> Vocabulary:
        for columns, member in zip(self.columns, self.members, strict=True):
            if key == columns or key in columns:
                return member  # type: ignore[no-any-return]
        raise KeyError(key)

    def __iter__(self) -> Iterator[Columns]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        return repr(dict(self))

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return list(
            zip(map(jax.tree_util.DictKey, self.names), self.members, strict=True)
        ), self._groups

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.members, self._groups

    @classmethod
    def tree_unflatten(cls, groups: Any, members: Any) -> Self:
        return cls(groups, members)


def _as_keys(name: str, values: Any) -> Any:
    try:
        if isinstance(values, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((*values.shape, 2), np.uint32)
        return to_keys(values)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the column {name!r} of the batch: {error}") from None


def _columns_of(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return dict(batch.items())  # type: ignore[union-attr]
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return batch._asdict() if hasattr(batch, "_asdict") else {}  # type: ignore[no-any-return]


def _replaced(batch: Any, changes: dict[str, Any]) -> Any:
    if hasattr(batch, "_asdict"):
        return batch._replace(**changes)
    if dataclasses.is_dataclass(batch):
        return dataclasses.replace(batch, **changes)  # type: ignore[type-var]
    return {**_columns_of(batch), **changes}
