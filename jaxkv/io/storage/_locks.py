"""Locking a directory, as far as the file system can."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from jaxkv.core import WorkerError

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def locked(path: Path, exclusive: bool, timeout: float | None) -> Iterator[None]:
    """Takes turns at `path`. Under NFS this holds on one host only, so nothing may rely on it."""
    if sys.platform == "win32":
        yield
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no such locks.
            _lock(path, descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, timeout)
        yield
    finally:
        with contextlib.suppress(OSError):  # Closing is not enough if a loader forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _lock(path: Path, descriptor: int, kind: int, timeout: float | None) -> None:
    """With a `timeout`, waits only while the directory changes, as it does from save to save."""
    if timeout is None:
        return fcntl.flock(descriptor, kind)
    changed, deadline = None, 0.0
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        if changed != (changed := os.fstat(descriptor).st_mtime_ns):
            deadline = time.monotonic() + timeout
        if time.monotonic() > deadline:
            raise WorkerError(
                f"Timed out after {timeout:g} s: another worker is still saving or restoring at "
                f"{path}. If it is frozen, end it; if it is only slow, raise `timeout`."
            )
        time.sleep(0.02)
