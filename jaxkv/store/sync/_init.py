"""Starting all workers from the values of rank 0."""

from typing import Any

import jax
import numpy as np

from jaxkv.sparse._ids import is_traced
from jaxkv.store._base import KVStoreError
from jaxkv.store._membership import type_facts
from jaxkv.store.sync._collectives import from_first
from jaxkv.store.sync._job import Job


def agreed(job: Job, call: str, name: str, tree: Any) -> Any:
    """Rank 0's arrays, once all workers have shown the same names, shapes and dtypes."""
    if is_traced(tree):
        raise KVStoreError(f"{call} takes its values from rank 0. Call it outside `jit`.")
    tree = jax.tree.map(as_typed_array, tree)
    job.meet(call, type_facts(name, tree))
    return jax.tree.map(lambda leaf: from_first(job, leaf), tree)


def as_typed_array(leaf: Any) -> Any:
    """A JAX array as it is, and anything else on the host, in the dtype that JAX would give it."""
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf, jax.typeof(leaf).dtype)
