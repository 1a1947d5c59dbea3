"""Process groups, synchronous workers, and arrays that span devices and hosts."""

from . import _boxes as boxes
from . import _gpus as gpus
from . import _membership as environment
from . import _meshes as meshes
from ._arrays import assemble, placed_like, to_host
from ._boxes import Box
from ._chunks import aligned, capacity_for, chunk_bounds, chunk_bytes
from ._collectives import SMALL_BYTES, all_gather, all_sum, from_rank_0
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
from ._membership import DEFAULT_TIMEOUT, RESTART, SECONDS_TO_START, Mailbox, Membership, membership
from ._meshes import constrained, on_each_device, replicated, split
from ._scattered import Buffer, Holding, Read, Scattered
from ._sync_group import SyncGroup, join, joined, start_coordinator, sync_group
