"""Process groups, synchronous workers, and arrays that span devices and hosts."""

from jaxkv.distributed._arrays import assemble, parts_of, placed_like, to_host
from jaxkv.distributed._chunks import aligned, capacity_for, chunk_bounds
from jaxkv.distributed._collectives import SMALL_BYTES, all_gather, all_sum, from_rank_0
from jaxkv.distributed._group import Alone, ProcessGroup
from jaxkv.distributed._membership import (
    COORDINATOR,
    DEFAULT_TIMEOUT,
    MAILBOX,
    NAME,
    RANK,
    RESTART,
    SECONDS_TO_START,
    SIZE,
    Mailbox,
    Membership,
    membership,
)
from jaxkv.distributed._meshes import (
    AXIS,
    constrained,
    copy_to_all,
    fresh_copies,
    joined_blocks,
    mesh_over,
    replicated,
    split,
)
from jaxkv.distributed._signatures import (
    Signature,
    check_agreement,
    fingerprint,
    setting_signature,
    type_signature,
)
from jaxkv.distributed._sync_group import SyncGroup, join, joined, start_coordinator, sync_group
