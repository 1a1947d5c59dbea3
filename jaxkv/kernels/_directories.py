"""The operations of a directory, the hash map from a vocabulary's keys to its rows.

A directory is stored in a vector of int32 `words`, which `reference/_slots` describes. `totals`
holds the number of rows in use and the clock. Each key is a pair of uint32.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import PyTree
from jaxkv.kernels.core import Backend, Declined, attempt
from jaxkv.kernels.reference import Plan, Slots, directory

from ._primitive import Operation

_FINDING = "finding the rows of keys"
_MOST_KEYS = 2**26


def find_keys(slots: Slots, keys: jax.Array, words: jax.Array, totals: jax.Array) -> jax.Array:
    """The row of each key, or -1."""

    def natively(backend: Backend, *operands: jax.Array) -> jax.Array:
        return backend.find_keys(slots.numbers, *operands)

    def plainly(keys: jax.Array, words: jax.Array, _: jax.Array) -> jax.Array:
        return directory.located(slots, keys, words)

    return _run(_FINDING, _integers(len(keys)), plainly, natively, keys, words, totals)


def plan_keys(
    slots: Slots,
    evict: str | None,
    keys: jax.Array,
    words: jax.Array,
    totals: jax.Array,
    is_wanted: jax.Array,
) -> Plan:
    """Chooses a row for each new key, without changing the directory.

    A key gets a row only if `is_wanted` is true where the key first occurs in the batch.
    """

    def natively(backend: Backend, *operands: jax.Array) -> Plan:
        samples = slots.most_samples(len(operands[0]))
        return Plan(*backend.plan_keys(slots.numbers, evict, samples, *operands))

    def plainly(*operands: jax.Array) -> Plan:
        return directory.plan(slots, evict, *operands)

    types = Plan._make(map(_integers, [len(keys)] * 4 + [3]))
    return _run(_FINDING, types, plainly, natively, keys, words, totals, is_wanted)


def commit_keys(
    slots: Slots,
    keys: jax.Array,
    words: jax.Array,
    totals: jax.Array,
    plan: Plan,
    is_taken: jax.Array,
) -> jax.Array:
    """Applies a plan to the words that it was made for. If not `is_taken`, nothing changes."""
    return _run(
        "giving rows to keys",
        _integers(len(words)),
        lambda *operands: directory.commit(slots, *operands),
        lambda backend, *operands: backend.commit_keys(slots.numbers, *operands),
        *(keys, words, totals, plan.rows, plan.counts, plan.fresh, is_taken),
    )


def blanks(types: PyTree, ids: jax.Array) -> PyTree:
    """Allocates a tree of uninitialized arrays, no earlier than the int32 `ids` are computed."""
    leaves, structure = jax.tree.flatten(types)
    return _run(
        "making room for old rows",
        types,
        lambda _: jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), types),
        lambda backend, ids: jax.tree.unflatten(structure, backend.blanks(leaves, ids)),
        ids,
    )


def _integers(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count,), jnp.int32)


def _run(
    name: str,
    types: PyTree,
    plainly: Callable[..., PyTree],
    natively: Callable[..., PyTree],
    *operands: jax.Array,
) -> PyTree:
    """Runs an operation with a single task, since directories do not share a kernel's call."""

    def checked(backend: Backend, keys: jax.Array, *others: jax.Array) -> PyTree:
        if not 0 < len(keys) <= _MOST_KEYS:
            raise Declined("there are no keys, or too many for 32-bit positions")
        return natively(backend, keys, *others)

    operation: Operation[tuple[jax.Array, ...], PyTree] = Operation(
        name=lambda _: name,
        types=lambda _: types,
        reference=lambda tasks: [plainly(*tasks[0])],
        native=lambda backend, tasks, _: [attempt(checked, backend, *tasks[0])],
        trial="keys",
    )
    return operation([operands])[0]
