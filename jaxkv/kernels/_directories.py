"""The operations of a directory, the hash map from a vocabulary's keys to its rows.

A directory is stored in a vector of int32 `words`, which `reference/_slots` describes. `totals`
holds the number of rows in use and the clock. Each key is a pair of uint32.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import PyTree
from jaxkv.kernels.core import Backend, Declined, KeyWork, attempt
from jaxkv.kernels.reference import Plan, Slots, directory

from ._primitive import Operation

_FINDING = "finding the rows of keys"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyBatch:
    """A batch of keys, and the directory that they are for."""

    slots: Slots = dataclasses.field(metadata={"static": True})
    evict: str | None = dataclasses.field(metadata={"static": True})
    keys: jax.Array
    words: jax.Array
    totals: jax.Array


_Task = tuple[KeyBatch, tuple[jax.Array, ...]]  # With the operands of one operation.


def find_each(batches: Sequence[KeyBatch]) -> list[jax.Array]:
    """For each batch, the row of each key, or -1."""
    return [rows for [rows] in _find([(batch, ()) for batch in batches])]


def plan_each(batches: Sequence[KeyBatch], are_wanted: Sequence[jax.Array]) -> list[Plan]:
    """Chooses a row for each new key, without changing the directories.

    A key gets a row only if its batch's flag of `are_wanted` is true where the key first occurs.
    """
    tasks = [(batch, (flags,)) for batch, flags in zip(batches, are_wanted, strict=True)]
    return list(map(Plan._make, _plan(tasks)))


def commit_each(
    batches: Sequence[KeyBatch], plans: Sequence[Plan], is_taken: jax.Array
) -> list[jax.Array]:
    """Applies each plan to the words that it was made for. If not `is_taken`, nothing changes."""
    operands = [(plan.rows, plan.counts, plan.fresh, is_taken) for plan in plans]
    return [words for [words] in _commit(list(zip(batches, operands, strict=True)))]


def find_keys(slots: Slots, keys: jax.Array, words: jax.Array, totals: jax.Array) -> jax.Array:
    """`find_each` for one directory."""
    return find_each([KeyBatch(slots, None, keys, words, totals)])[0]


def plan_keys(
    slots: Slots,
    evict: str | None,
    keys: jax.Array,
    words: jax.Array,
    totals: jax.Array,
    is_wanted: jax.Array,
) -> Plan:
    """`plan_each` for one directory."""
    return plan_each([KeyBatch(slots, evict, keys, words, totals)], [is_wanted])[0]


def commit_keys(
    slots: Slots,
    keys: jax.Array,
    words: jax.Array,
    totals: jax.Array,
    plan: Plan,
    is_taken: jax.Array,
) -> jax.Array:
    """`commit_each` for one directory."""
    return commit_each([KeyBatch(slots, None, keys, words, totals)], [plan], is_taken)[0]


def blanks(types: PyTree, ids: jax.Array) -> PyTree:
    """Allocates a tree of uninitialized arrays, no earlier than the int32 `ids` are computed."""
    leaves, structure = jax.tree.flatten(types)
    operation: Operation[jax.Array, list[jax.Array]] = Operation(
        name=lambda _: "making room for old rows",
        types=lambda _: leaves,
        reference=lambda _: [[lax.empty(x.shape, x.dtype) for x in leaves]],
        native=lambda backend, tasks, _: [attempt(backend.blanks, leaves, *tasks)],
    )
    return jax.tree.unflatten(structure, operation([ids])[0])


def _operation(
    name: str,
    sizes: Callable[[KeyBatch], Sequence[int]],
    plainly: Callable[..., Sequence[jax.Array]],
    natively: Callable[[Backend, Sequence[KeyWork]], list[Any]],
) -> Operation[_Task, list[jax.Array]]:
    """An operation whose results are vectors of int32, of these `sizes`."""

    def work(own: KeyBatch, others: tuple[jax.Array, ...]) -> KeyWork:
        operands = own.keys, own.words, own.totals, *others
        return KeyWork(
            own.slots.numbers, own.evict, own.slots.most_samples(len(own.keys)), operands
        )

    def native(backend: Backend, tasks: Sequence[_Task], _: Any) -> list[Any]:
        results = attempt(natively, backend, [work(*task) for task in tasks])
        return [results] * len(tasks) if isinstance(results, Declined) else results

    return Operation(
        name=lambda _: name,
        types=lambda task: [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes(task[0])],
        reference=lambda tasks: [list(plainly(own, *others)) for own, others in tasks],
        native=native,
        trial="keys",
    )


_find = _operation(
    _FINDING,
    lambda x: [len(x.keys)],
    lambda x: [directory.located(x.slots, x.keys, x.words)],
    lambda backend, work: backend.find_keys(work),
)
_plan = _operation(
    _FINDING,
    lambda x: [len(x.keys)] * 4 + [3],
    lambda x, is_wanted: directory.plan(x.slots, x.evict, x.keys, x.words, x.totals, is_wanted),
    lambda backend, work: backend.plan_keys(work),
)
_commit = _operation(
    "giving rows to keys",
    lambda x: [len(x.words)],
    lambda x, *others: [directory.commit(x.slots, x.keys, x.words, x.totals, *others)],
    lambda backend, work: backend.commit_keys(work),
)
