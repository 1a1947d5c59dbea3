"""How the program that is being traced computed a RowSparse. Only speed depends on this.

A training loop hands a gradient to `optimizer.update`, and an update to `optax.apply_updates`,
which calls `weights + update` for one table at a time. A kernel wants to write out neither of the
two, and to step all tables in one call. So a gradient must offer the one row that each of its bags
shares, and an update the new weights, which the step's kernel can write on its way.

These arrays cannot be children of the pytree. An update that is returned from `jit` would take a
whole table with it, and a `cond` could no longer give a gradient in one branch and an update in the
other. So this is the one thing that a RowSparse holds beside its pytree, under three rules:

- A `Derivation` describes two variables of one traced program: a RowSparse's ids and values.
- It survives a tree function that gives those same variables back, and no other.
- Each of its arrays is ordinary traced code, which is never computed unless it is used.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxkv.core import ordering
from jaxkv.kernels import Bags


class LookupEntries(NamedTuple):
    """Entries in the shape of their lookup, so that a mesh splits them as it splits the batch.

    Attributes:
        ids: Their int32 ids. Any that is out of range is padding.
        values: A row for each id.
        counts: How many times each counts as listed; None for once.
    """

    ids: jax.Array
    values: jax.Array
    counts: jax.Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class SteppedTable:
    """A table, and its sum with the update that a kernel made for it."""

    old: jax.Array
    new: jax.Array
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)


@dataclasses.dataclass(frozen=True, eq=False)
class Readers:
    """The results of the loss function that read a table."""

    results: Sequence[jax.Array]
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)


@dataclasses.dataclass(frozen=True, eq=False)
class Derivation:
    """The forms in which a traced program has a RowSparse, apart from its own two arrays.

    Attributes:
        ids: Its int32 ids before they were sealed. Any that is out of range is padding.
        bags: Its values with one row for each bag.
        lookups: Its entries before they were joined, which would move them between devices.
        factored: Its values as rows of an array that is in memory anyway, times a factor for each.
            Only a kernel may read this, since that array may be a whole table.
        is_distinct: Whether it lists no row twice, so that a step has nothing to merge.
        stepped: For an update, the table with the update added.
        readers: For a gradient or its update, what has read the table.
        leaves: The ids and values that this describes. Empty once a tree function has replaced
            them, after which only `readers` is known.
    """

    ids: jax.Array | None = None
    bags: Bags | None = None
    lookups: tuple[LookupEntries, ...] = ()
    factored: Bags | None = None
    is_distinct: bool = False
    stepped: SteppedTable | None = None
    readers: Readers | None = None
    leaves: tuple[jax.Array, ...] = ()

    def added_to(self, table: jax.Array) -> jax.Array | None:
        """`table + update`, if the step's kernel can make it.

        It cannot inside a later `cond`, whose other branch may still need the old table.
        """
        stepped = self.stepped
        is_made = stepped and stepped.old is table and stepped.trace == get_opaque_trace_state()
        return stepped.new if stepped and is_made else None

    def after_readers(self, ids: jax.Array) -> jax.Array:
        """The RowSparse's `ids`, such that a write to their rows comes after the table's reads.

        A gradient depends on those reads. The zeros with which optax freezes a table do not.
        """
        if self.leaves or not self.readers or self.readers.trace != get_opaque_trace_state():
            return ids
        return ordering.after_whole(ids, self.readers.results)

    def mapped(self, linear: Callable[[jax.Array], jax.Array], old: jax.Array) -> "Derivation":
        """What still holds after a cast or a scaling of the values, which were `old`."""
        lookups = tuple(own._replace(values=linear(own.values)) for own in self.lookups)
        bags = factored = None
        if self.bags is not None:
            bags = self.bags._replace(values=linear(self.bags.values))
            # A narrow type rounds each entry after its factor.
            if bags.factors is not None and bags.values.dtype != bags.factors.dtype:
                bags = None
        elif old.dtype == jnp.float32:
            factored, ones = self.factored or Bags(old), jnp.ones(len(old), old.dtype)
            factors = linear(ones if factored.factors is None else factored.factors)
            if factors.dtype != old.dtype:
                factored = None
            elif factors is not ones:
                factored = factored._replace(factors=factors)
        return Derivation(self.ids, bags, lookups, factored, self.is_distinct)


UNKNOWN = Derivation()


class DerivationLink:
    """Carries a derivation through a pytree's static data, which JAX keeps in its caches.

    The references are weak, so that those caches keep no tracer alive.
    """

    def __init__(self, derivation: Derivation) -> None:
        self._derivation = weakref.ref(derivation)
        self._readers = derivation.readers and weakref.ref(derivation.readers)

    def follow(self, ids: object, values: object) -> Derivation:
        """What is known of the RowSparse that has these leaves."""
        known = self._derivation()
        if known and known.leaves and known.leaves[0] is ids and known.leaves[1] is values:
            return known
        readers = self._readers() if self._readers else None
        return Derivation(readers=readers) if readers else UNKNOWN


def joined_bags(lists: Sequence[tuple[jax.Array, Bags]]) -> Derivation:
    """The derivation of several lists of ids with their bags, one after another."""
    ids = jnp.concatenate([ids for ids, _ in lists])
    if len({bags.values.dtype for _, bags in lists}) > 1:
        return Derivation(ids)
    start, sources, factors = 0, [], []
    for own_ids, bags in lists:
        own = jnp.arange(len(own_ids), dtype=jnp.int32) if bags.sources is None else bags.sources
        sources.append(start + own)
        factors.append(jnp.ones(len(own), jnp.float32) if bags.factors is None else bags.factors)
        start += len(bags.values)
    values = jnp.concatenate([bags.values for _, bags in lists])
    all_factors = None if all(x.factors is None for _, x in lists) else jnp.concatenate(factors)
    return Derivation(ids, Bags(values, jnp.concatenate(sources), all_factors))
