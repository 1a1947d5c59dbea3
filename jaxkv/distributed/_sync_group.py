"""Workers in lockstep, so that no collective hangs or sums things that do not match.

A collective that one worker never enters blocks the others for ever. So a rendezvous comes before
each, at which all say which call they are at and with what shapes. Only a digest of that travels,
in front of the call's own data. Every worker sees every digest, so if any differs, all go on to a
second exchange, of the words that name the difference.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from ._connection import Connection
from ._group import ByRank, ProcessGroup, Signature, check_agreement
from ._membership import DEFAULT_TIMEOUT, SECONDS_TO_START, membership

_DIGEST_BYTES = 16

_connections: list[Connection] = []


class SyncGroup(ProcessGroup):
    """The synchronous workers, with one store's timeout. By default it is the last one given."""

    def __init__(self, connection: Connection, timeout: float | None) -> None:
        self.connection, self._timeout = connection, timeout
        self.rank, self.size = connection.rank, connection.size

    @property
    def timeout(self) -> float:
        return self._timeout or [DEFAULT_TIMEOUT, *self.connection.timeouts][-1]

    def rendezvous(
        self, call: str, signature: Signature | None = None, message: bytes = b""
    ) -> ByRank:
        return dict(enumerate(map(bytes, self.share(call, signature or {}, [message]))))

    def share(self, call: str, signature: Signature, pieces: Sequence[Any]) -> list[memoryview]:
        """`rendezvous`, for a long message that is given as several buffers."""
        header = json.dumps({"call": call, **signature}).encode()
        digest = hashlib.sha256(header).digest()[:_DIGEST_BYTES]
        notes = self.connection.exchange(call, b"".join([digest, *pieces]), self.timeout)
        if any(note[:_DIGEST_BYTES] != digest for note in notes):
            headers = self.connection.exchange(call, header, self.timeout)
            check_agreement({rank: json.loads(bytes(x)) for rank, x in enumerate(headers)})
        return [memoryview(note)[_DIGEST_BYTES:] for note in notes]

    @property
    def uses_kernels(self) -> bool:
        """Whether all workers had the same kernels when they last compared them."""
        return self.connection.kernels.uses_kernels

    def compare_kernels(self) -> bool:
        """Returns `uses_kernels`, after a rendezvous that is a part of the current call."""
        self.connection.kernels.compare(self, self.connection.call)
        return self.uses_kernels

    def wait(self, task: Callable[[], Any]) -> Any:
        """Runs a task that holds a collective, for no longer than the timeout."""
        return self.connection.wait(task, self.timeout)


def join(timeout: float | None) -> None:
    """Joins the job if this process has not, and notes a new store's timeout."""
    if (group := sync_group(timeout)) and timeout is not None:
        group.connection.timeouts.append(timeout)


def sync_group(timeout: float | None) -> SyncGroup | None:
    """This process's group, which it joins at the first call; None for a job of one."""
    if not _connections and (member := membership()).size > 1:
        _connections.append(Connection(member, timeout or DEFAULT_TIMEOUT))
        patient = SyncGroup(_connections[0], max(timeout or DEFAULT_TIMEOUT, SECONDS_TO_START))
        patient.compare_kernels()
    return SyncGroup(_connections[0], timeout) if _connections else None


def joined() -> SyncGroup:
    """The group that holds an array of several processes, with the longest timeout of any store."""
    group = sync_group(None)
    assert group is not None
    return SyncGroup(group.connection, max(group.connection.timeouts, default=None))


def start_coordinator(address: str, num_workers: int) -> Any:
    """Returns a coordinator that runs in this process, so that it outlives any worker."""
    from . import _runtime

    return _runtime.coordinator(address, num_workers)
