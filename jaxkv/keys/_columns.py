"""A model's vocabularies, and the columns of a batch that each one serves."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.batches import Keys, column_name, is_keys, looks_like_keys, read_batch, read_column
from jaxkv.core import AnyArray, PyTree

from ._arguments import EITHER_KEYS_OR_IDS
from ._hashing import keys_of_column
from ._record import Record
from ._vocabulary import Vocabulary

Columns = str | tuple[str, ...]


@jax.tree_util.register_pytree_with_keys_class
class Vocabularies(Mapping[Columns, Vocabulary]):
    """Vocabularies as a pytree, which a dict with strings and tuples as keys cannot be.

    A vocabulary is found by the key that it was given under, or by any one of its columns. In
    metrics and checkpoints it has the name of its first column.
    """

    def __init__(self, groups: Sequence[Columns], members: Sequence[Any]) -> None:
        self._groups, self.members = tuple(groups), tuple(members)
        self.columns = [x if isinstance(x, tuple) else (x,) for x in groups]
        self.names = [columns[0] for columns in self.columns]

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        """For each column, the position of its vocabulary."""
        return {name: i for i, columns in enumerate(self.columns) for name in columns}

    @classmethod
    def checked(cls, given: object) -> Self:
        """Checks and wraps the dict that a user gives as `vocabularies`."""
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

    @property
    def records(self) -> list[Record]:
        return [member._record for member in self.members]

    def owners_of(self, label: str) -> list[int]:
        """The positions of the vocabularies that declare an array as a table, or have found it."""
        pairs = enumerate(zip(self.members, self.records, strict=True))
        return [i for i, (own, record) in pairs if label in (*(own.tables or ()), *record.tables)]

    def with_keys(self, batch: PyTree, needs_all: bool) -> PyTree:
        """On the host, reads a batch and turns its raw ids into keys."""
        numbers, records, found = self.numbers, self.records, set()

        def read(name: str, values: Any) -> Keys:
            found.add(name)
            return column_keys(values, records[numbers[name]])

        batch = read_batch(batch, numbers, read)
        if needs_all and (missing := [name for name in numbers if name not in found]):
            paths = (path for path, _ in jax.tree.leaves_with_path(batch, is_keys))
            present = [name for name in map(column_name, paths) if name is not None]
            raise ValueError(
                f"vocabularies names the columns {missing}, but the batch has {present}. Put them "
                "in a table, a dict or a named tuple, at any depth."
            )
        return batch

    def columns_in(self, batch: PyTree) -> dict[str, Any]:
        """The batch's columns that have a vocabulary, by name."""
        present = batch
        if type(batch) is not dict or not all(is_keys(batch.get(name)) for name in self.numbers):
            pairs = jax.tree.leaves_with_path(batch, is_keys)
            present = {column_name(path): leaf for path, leaf in pairs}
        return {name: present[name] for name in self.numbers if name in present}

    def with_columns(
        self, batch: PyTree, columns: Mapping[str, AnyArray | jax.ShapeDtypeStruct | Keys]
    ) -> PyTree:
        """The batch with other values for some of its columns."""
        replace = lambda path, leaf: columns.get(column_name(path), leaf)  # noqa: E731
        return jax.tree.map_with_path(replace, batch, is_leaf=is_keys) if columns else batch

    def keys_in(self, batch: PyTree) -> list[jax.Array]:
        """For each vocabulary, the keys of all its columns as one vector."""
        present, none = self.columns_in(batch), np.zeros((0, 2), np.uint32)
        parts = ([present[x].array for x in own if x in present] for own in self.columns)
        return [jnp.concatenate([x.reshape(-1, 2) for x in own or [none]]) for own in parts]

    def count_in(self, batch: PyTree) -> list[int]:
        """For each vocabulary, how many keys `keys_in` would give."""
        present = self.columns_in(batch)
        return [sum(math.prod(present[name].shape[:-1]) for name in own) for own in self.columns]

    def with_rows(self, batch: PyTree, rows: Sequence[jax.Array]) -> PyTree:
        """The batch with the rows of what `keys_in` gave in place of its keys."""
        present, changes = self.columns_in(batch), {}
        for columns, own in zip(self.columns, rows, strict=True):
            for name in filter(present.__contains__, columns):
                shape = present[name].shape[:-1]
                changes[name], own = own[: math.prod(shape)].reshape(shape), own[math.prod(shape) :]
        return self.with_columns(batch, changes)

    def __getitem__(self, key: Columns) -> Vocabulary:
        for columns, member in zip(self.columns, self.members, strict=True):
            if key == columns or key in columns:
                return member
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


def column_keys(values: Any, record: Record) -> Keys:
    """The keys of a vocabulary's column, which may be abstract."""
    if looks_like_keys(values):
        raise TypeError(f"it is {EITHER_KEYS_OR_IDS}")
    if isinstance(values, jax.ShapeDtypeStruct):
        return Keys(jax.ShapeDtypeStruct((*values.shape, 2), np.uint32))
    if not isinstance(values, Keys):
        values = read_column(values)
        is_whole = values.is_given is None and values.shape[-1:] == (2,) and len(values.shape) > 1
        if is_whole and getattr(values.values, "dtype", None) == np.uint32:
            raise TypeError(f"it is {EITHER_KEYS_OR_IDS}")
    keys = keys_of_column(values, record.padding)
    record.check_kinds(keys.kinds, "it")
    return keys
