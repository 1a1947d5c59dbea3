"""Checking a user's batch, and getting it to the devices."""

from ._float_ids import FloatIds, floats_used_as_ids, warn_of_missing_ids
from ._placement import (
    abstract_batch,
    batch_signature,
    cut_into_parts,
    host_batch,
    join_parts,
    place_batch,
    spread,
)
