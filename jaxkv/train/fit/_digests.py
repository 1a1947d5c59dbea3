"""Checksums by which a resumed run verifies that it is given the same batches."""

from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype
from xxhash import xxh3_64_intdigest

from jaxkv.core import PyTree, as_bytes, mix32, plain_data


def checksum(batch: PyTree, before: int) -> int:
    """Adds a batch to the checksum of those before it. This runs in every step."""
    for leaf in jax.tree.leaves(batch):
        for part in _own_parts(leaf):
            before = xxh3_64_intdigest(part.ravel(), before)  # type: ignore[arg-type]
    return before


def fingerprint(batch: PyTree, leads: bool) -> int:
    """A hash of one worker's part of a batch.

    The sum of all workers' hashes does not depend on how the batch is split among them.
    """
    total = 0
    for number, leaf in enumerate(jax.tree.leaves(batch)):
        for part in _own_parts(leaf) if leaf.ndim or leads else ():  # All have each scalar.
            words = as_bytes(part).view(f"u{min(part.itemsize, 4)}").astype(np.uint32)
            total += int(mix32(mix32(words) + np.uint32(number + 1)).sum(dtype=np.uint64))
    return total


def _own_parts(leaf: Any) -> list[np.ndarray]:
    """A batch's arrays as the loss gets them, so that their container does not count."""
    if type(leaf) is np.ndarray:
        return [leaf if leaf.itemsize <= 4 else leaf.astype(canonicalize_dtype(leaf.dtype))]
    leaf = plain_data(leaf)
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return [np.asarray(x.data) for x in leaf.addressable_shards if x.replica_id == 0]
    return [np.asarray(leaf)]
