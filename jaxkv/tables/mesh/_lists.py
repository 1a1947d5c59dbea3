"""Rebuilding `accumulate`'s lists of touched rows after a table's rows have changed shards."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree
from jaxkv.optim.step import Pending

from ._shards import ListLengths, is_shards


def has_lists(tree: PyTree) -> bool:
    return any(isinstance(node, ListLengths) for node in jax.tree.leaves(tree, is_shards))


def relisted_since(before: PyTree, tree: PyTree) -> PyTree:
    """Rebuilds the lists of touched rows in `tree`, wherever `before` had one for each shard.

    This reads the count of every row.
    """

    def relist(old: Any, new: Any) -> Any:
        if not (_is_pending(old) and isinstance(old.num_touched, ListLengths)):
            return new
        if not is_shards(new.listings):
            touched, lengths = _listed(new.listings, 1)
            return new._replace(touched=touched, num_touched=lengths[0])
        touched, lengths = _listed(new.listings.stored, new.listings.layout.num_shards)
        return new._replace(
            touched=new.touched.storing(touched), num_touched=new.num_touched.storing(lengths)
        )

    return jax.tree.map(relist, before, tree, is_leaf=lambda x: _is_pending(x) or is_shards(x))


def _is_pending(node: object) -> bool:
    return isinstance(node, Pending)


def _listed(counts: jax.Array, num_shards: int) -> tuple[jax.Array, jax.Array]:
    flags = counts.reshape(num_shards, -1) != 0
    rows = jax.vmap(functools.partial(jnp.flatnonzero, size=flags.shape[1]))(flags)
    return rows.reshape(-1).astype(jnp.int32), flags.sum(axis=1, dtype=jnp.int32)
