"""A row of its own for each raw id."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxkv import kernels
from jaxkv.batches import Keys
from jaxkv.core import AnyArray, PyTree, by_name, check_choice, check_count, labels_of, picked
from jaxkv.core.tracing import is_traced
from jaxkv.distributed.streams import Portable
from jaxkv.kernels.reference import MOST_ROWS, Plan
from jaxkv.tables import LocalTable, Policy

from . import _directory
from ._arguments import (
    Settings,
    check_first_keys,
    check_initializers,
    check_labels,
    checked_keys,
    initializer_of,
)
from ._assignment import TALLY, committed, may_refuse, planned, warn_of_refusals
from ._directory import Directory
from ._first_rows import Initializer, Likeness, small_normal
from ._hashing import checked_padding, to_keys
from ._new_rows import NewRows, with_new_rows
from ._padding import NO_ID
from ._record import Record, SavedRecord
from .uses import check_table

_KEYS_AT_ONCE = 2**20


@jax.tree_util.register_pytree_with_keys_class
class Vocabulary(Portable):
    """Gives each key a row of its own, in tables of `num_rows` rows.

    It is an immutable pytree. A key with no row gets -1, and the last row is never given out. So
    `table[rows]` reads a shared "unknown" row for it, and `lookup` and `embedding_bag` read zeros.

    Args:
        num_rows: The rows of its tables, the unknown row included.
        min_count: A key gets its row in the batch where it has been listed so many times. These
            counts are exact while no more keys wait than there are rows.
        evict: Which keys lose their rows once all are in use: `"lru"` for those seen longest ago,
            or `"lfu"` for those seen least often. They are picked from a large sample, and never
            from the present batch. With None, new keys are refused, with a warning.
        initializer: Makes a key's first weights, as those of `jax.nn.initializers` do, or is a dict
            of those by table. It is seeded by the key and the table's name. Without one, a
            `Trainer` makes new rows like those that the model made, and `reset` uses
            `normal(0.01)`.
        tables: The names of all arrays that have a row for each id, as an export spells them:
            `"items"`, `"tower.embed.weight"` or `"model_state.counts"`. By default they are found
            by tracing the loss, which refuses any use of rows that it cannot prove safe.
        padding: The values of its columns that are no id, as for `to_keys`.

    Examples:
        >>> import jaxkv
        >>> vocabulary, rows, is_new = Vocabulary(100).assign(jaxkv.to_keys(["b", "a", "b"]))
        >>> rows.tolist(), vocabulary.find(jaxkv.to_keys(["a", "c"])).tolist()
        ([0, 1, 0], [1, -1])
    """

    def __init__(
        self,
        num_rows: int,
        min_count: int = 1,
        evict: str | None = "lru",
        initializer: Initializer | Mapping[str, Initializer] | None = None,
        *,
        tables: Sequence[str] | None = None,
        padding: Any = NO_ID,
    ) -> None:
        check_count("num_rows", num_rows, least=2)
        check_count("min_count", min_count, least=1)
        if evict is not None:
            check_choice("evict", evict, ("lru", "lfu", None))
        if num_rows > (most := MOST_ROWS // min(min_count, 2)):
            raise ValueError(f"Such a vocabulary has at most {most:,} rows. Use several.")
        self._settings = Settings.checked(min_count, initializer, tables)
        self._record = Record(padding=checked_padding(padding))
        self._likenesses: dict[str, Likeness] = {}
        self._rows = Directory.empty(int(num_rows) - 1, evict)
        # Twice the room, so that a sample finds the places of keys that wait no more.
        self._waiting = Directory.empty(2 * int(num_rows), "lru") if min_count > 1 else None

    @classmethod
    def from_keys(cls, ids: Any, num_rows: int | None = None, **options: Any) -> Self:
        """A vocabulary in which `ids[k]` has row `k`, for a table that is trained already.

        Args:
            ids: Distinct raw ids, or their keys, in the order of the table's rows.
            num_rows: By default one more than there are ids, for the unknown row.
            **options: Those of `Vocabulary`. With `evict=None` these ids keep their rows for good,
                so a frozen table or a constant array may be read at them.

        Examples:
            >>> import jaxkv
            >>> Vocabulary.from_keys(["b", "a"]).find(jaxkv.to_keys(["a", "c"])).tolist()
            [1, -1]
        """
        keys = to_keys(ids, padding=options.get("padding", NO_ID))
        if keys.ndim != 2:
            raise ValueError(
                f"from_keys takes a vector of ids, but got the shape {keys.shape[:-1]}."
            )
        self = cls(len(keys) + 1 if num_rows is None else num_rows, **options)
        check_first_keys(keys, self.num_rows)
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            self._rows = _admit(self._rows, keys.array[start : start + _KEYS_AT_ONCE])
        record = self._record.having_seen(keys.kinds, "`ids`", lambda: False)
        self._record = dataclasses.replace(record, is_pinned=self.evict is None)
        return self

    @property
    def num_rows(self) -> int:
        """The number of rows that its tables need."""
        return self._rows.slots.capacity + 1

    @property
    def min_count(self) -> int:
        """The constructor's `min_count`."""
        return self._settings.min_count

    @property
    def evict(self) -> str | None:
        """The constructor's `evict`."""
        return self._rows.evict

    @property
    def initializer(self) -> Initializer | Mapping[str, Initializer] | None:
        """The constructor's `initializer`."""
        own = self._settings.initializer
        return dict(own) if isinstance(own, tuple) else own

    @property
    def tables(self) -> tuple[str, ...] | None:
        """The constructor's `tables`."""
        return self._settings.tables

    @property
    def size(self) -> jax.Array:
        """The number of rows in use."""
        return self._rows.totals[0]

    @property
    def counts(self) -> dict[str, jax.Array]:
        """How many keys have been `"admitted"`, `"evicted"` and `"refused"` so far."""
        return dict(zip(TALLY, self._rows.totals[2:], strict=True))

    def assign(self, keys: Keys | AnyArray) -> tuple[Self, jax.Array, jax.Array]:
        """Gives rows to the keys that have none. Under `jit`, donate the vocabulary.

        Args:
            keys: What `to_keys` gives, of any shape.

        Returns:
            The next vocabulary, each key's int32 row or -1, and whether it got that row now. The
            last two have the shape of the ids. Pass them to `reset` before the rows are read.
        """
        keys = checked_keys(keys)
        if not keys.size:
            return self, self.find(Keys(keys)), jnp.zeros(keys.shape[:-1], bool)
        vocabulary, plan = _assign(self, keys.reshape(-1, 2))
        if may_refuse(self, plan.rows.size):
            refused, tell = (
                plan.tally[2],
                functools.partial(warn_of_refusals, "A vocabulary", self.num_rows, self.evict),
            )
            if is_traced(refused):
                lax.cond(refused > 0, lambda: jax.debug.callback(tell, refused), lambda: None)
            else:
                tell(refused)
        return (
            vocabulary,
            plan.rows.reshape(keys.shape[:-1]),
            plan.is_new.reshape(keys.shape[:-1]) > 0,
        )

    def find(self, keys: Keys | AnyArray) -> jax.Array:
        """Each key's int32 row, or -1. This changes nothing, and counts as no use of a key."""
        keys = checked_keys(keys)
        if not keys.size:
            return jnp.zeros(keys.shape[:-1], jnp.int32)
        return _find(self._rows, keys.reshape(-1, 2)).reshape(keys.shape[:-1])

    def items(self) -> tuple[Keys, np.ndarray]:
        """The keys that have a row, and those rows, on the host.

        For integer ids, `keys.view(np.int64)[:, 0]` gives them back. A text cannot be had
        from its key.
        """
        keys = np.concatenate(list(keys_of(self)))
        return Keys(keys, self._record.kinds), np.arange(len(keys), dtype=np.int32)

    def reset(
        self,
        optimizer: optax.GradientTransformation | None,
        params: PyTree,
        opt_state: PyTree,
        keys: Keys | AnyArray,
        rows: jax.Array,
        is_new: jax.Array,
        tables: PyTree = None,
    ) -> tuple[PyTree, PyTree]:
        """Starts the rows that `assign` has just given out afresh, in a loop of your own.

        Their weights come from `initializer`, and all of their optimizer state is as new.

        Args:
            optimizer: The optimizer.
            params: The parameters.
            opt_state: The optimizer's state.
            keys: What `assign` was given.
            rows: What it returned.
            is_new: The same.
            tables: A pytree prefix of booleans that picks the tables of this vocabulary. By default
                they are those that it names, or else all parameters.

        Returns:
            The next parameters and optimizer state.
        """
        labels, arrays = labels_of("params", params), by_name(params)
        if tables is None and self.tables is not None:
            check_labels("this vocabulary", self.tables, list(labels.values()))
            names = [name for name, label in labels.items() if label in self.tables]
        else:
            flags = by_name(picked("tables", True if tables is None else tables, params))
            names = [name for name, flag in flags.items() if flag]
        check_initializers("this vocabulary", self.initializer, [labels[name] for name in names])
        for name in names:
            check_table("this vocabulary", self.num_rows, labels[name], jnp.shape(arrays[name]))
        own = (initializer_of(self.initializer, labels[name]) or small_normal for name in names)
        makers = tuple(zip(names, own, strict=True))
        keys, rows, is_new = checked_keys(keys), jnp.asarray(rows), jnp.asarray(is_new)
        if not keys.shape[:-1] == rows.shape == is_new.shape:
            raise ValueError(
                f"Keys of shape {keys.shape} do not go with rows of shape {rows.shape} and flags "
                f"of shape {is_new.shape}. Pass what one call of `assign` took and gave."
            )
        table, given = LocalTable(params, opt_state, Policy(optimizer)), (keys, rows, is_new)
        return _reset(table, makers, *given).arrays()

    def __repr__(self) -> str:
        options = f"min_count={self.min_count}, evict={self.evict!r}"
        options += f", tables={list(self.tables)}" if self.tables is not None else ""
        options += f", padding={self._record.padding}" if self._record.padding != NO_ID else ""
        return f"Vocabulary({self.num_rows}, {options})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keys, (children, static) = map(jax.tree_util.GetAttrKey, _CHILDREN), self.tree_flatten()
        return tuple(zip(keys, children, strict=True)), static

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._rows, self._waiting, self._likenesses), (self._settings, self._record)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        self = object.__new__(cls)
        self._settings, self._record = static
        self._rows, self._waiting, self._likenesses = children
        return self

    def to_portable(self) -> PyTree:
        waiting = self._waiting and _directory.portable(self._waiting, 2 * self.num_rows, False)
        rows = _directory.portable(self._rows, self.num_rows, True)
        rows["entries"].tables = self.tables or self._record.tables
        return {
            "rows": rows,
            "waiting": waiting,
            "record": SavedRecord(self._record, self._likenesses),
        }

    def from_portable(self, tree: PyTree) -> "Vocabulary":
        new = copy.copy(self)
        new._rows = _directory.restored(self._rows, tree["rows"])
        new._waiting = self._waiting and _directory.restored(self._waiting, tree["waiting"])
        if tree["record"] is None:
            return recorded(new, self._record.migrated(_has_minus_one(new)), {})
        record, likenesses = tree["record"]
        return recorded(new, record.resumed_as(self._record, self.evict), likenesses)


_CHILDREN = "_rows", "_waiting", "_likenesses"


def record_of(vocabulary: Vocabulary) -> Record:
    return vocabulary._record


def likenesses_of(vocabulary: Vocabulary) -> dict[str, Likeness]:
    """By label, for the tables that have been measured."""
    return vocabulary._likenesses


def recorded(
    vocabulary: Vocabulary, record: Record, likenesses: Mapping[str, Likeness] | None = None
) -> Vocabulary:
    """The vocabulary with another record, and perhaps with other likenesses from the host."""
    new, totals = copy.copy(vocabulary), vocabulary._rows.totals
    new._record = record
    if likenesses is not None:
        new._likenesses = jax.tree.map(lambda x: _directory.beside(totals, x), dict(likenesses))
    return new


def is_used(vocabulary: Vocabulary) -> bool:
    """Whether it has seen any key. This waits for its arrays."""
    directories = filter(None, [vocabulary._rows, vocabulary._waiting])
    return any(directory.size_on_host() for directory in directories)


def size_on_host(vocabulary: Vocabulary) -> int:
    return vocabulary._rows.size_on_host()


def keys_of(vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """The keys of the rows in use, in the rows' order and a few at a time."""
    return vocabulary._rows.keys()


def _has_minus_one(vocabulary: Vocabulary) -> bool:
    return any((keys == np.uint32(2**32 - 1)).all(1).any() for keys in keys_of(vocabulary))


@functools.partial(jax.jit, donate_argnums=0)
def _admit(rows: Directory, keys: jax.Array) -> Directory:
    batches, is_taken = [rows.given(keys)], jnp.asarray(True)
    [plan] = kernels.plan_each(batches, [jnp.ones(len(keys), bool)])
    return rows.after(plan, kernels.commit_each(batches, [plan], is_taken)[0], is_taken)


@jax.jit
def _assign(vocabulary: Vocabulary, keys: jax.Array) -> tuple[Vocabulary, Plan]:
    [assignment] = planned([vocabulary], [keys])
    return committed([vocabulary], [assignment], True)[0], assignment.rows


_find = jax.jit(Directory.find)


@functools.partial(jax.jit, static_argnums=1)
def _reset(
    table: LocalTable, makers: Any, keys: jax.Array, rows: jax.Array, is_new: jax.Array
) -> Any:
    if not rows.size:
        return table
    (fresh,) = jnp.nonzero(is_new.reshape(-1), size=rows.size, fill_value=rows.size)
    number = jnp.sum(is_new, dtype=jnp.int32)
    new = NewRows.of(keys.reshape(-1, 2), rows.reshape(-1), fresh, number)
    return with_new_rows(table, dict(makers), {name: new for name, _ in makers})[0]
