"""Process groups, synchronous workers, and arrays that span devices and hosts.

A collective that one worker never enters blocks the rest for ever, and one with other shapes sums
garbage. So a rendezvous comes before each, over the workers' own connections (`_links`) or else at
JAX's coordinator. The caller can give up on every wait, and heartbeats say whom it was waiting for.
XLA ends a worker that loses its coordinator, so that runs in a process of its own (`_coordinator`).
A rank need not be JAX's `process_index`.
"""

from . import _gpus as gpus
from . import _membership as environment
from . import _meshes as meshes
from ._chunks import aligned, capacity_for, chunk_bounds, chunk_bytes
from ._collectives import SMALL_BYTES, all_gather, all_sum, all_to_all, compiling_alike, from_rank_0
from ._group import (
    Alone,
    ByRank,
    ProcessGroup,
    Signature,
    check_agreement,
    fingerprint,
    setting_signature,
    type_signature,
    wait_for,
)
from ._kernels import kernel_path
from ._membership import DEFAULT_TIMEOUT, RESTART, SECONDS_TO_START, Mailbox, Membership, membership
from ._meshes import constrained, on_each_device, replicated, split
from ._placing import copy_to, placed_like, placing_like
from ._sync_group import SyncGroup, join, joined, start_coordinator, sync_group
