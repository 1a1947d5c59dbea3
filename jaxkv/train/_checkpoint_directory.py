"""Replacing a checkpoint atomically.

Each save fills a data directory of its own, and takes effect when its index is renamed over the
old one. Data that the index does not name is then a leftover, which any save may delete.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from jaxkv.store._base import WorkerError
from jaxkv.train._checkpoint_index import (
    DATA_NAME,
    DATA_PREFIX,
    INDEX_NAME,
    DamagedCheckpointError,
    Entry,
    Index,
    encode_index,
    read_index,
)

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def reading(path: Path, timeout: float | None) -> Iterator[Index]:
    """Yields the index of the checkpoint at `path`, and keeps saves from deleting its data."""
    if not (path / INDEX_NAME).is_file():
        reason = f"it holds no {INDEX_NAME}" if path.exists() else "the path does not exist"
        raise FileNotFoundError(
            f"There is no jaxkv checkpoint at {path}: {reason}. Pass the directory that was "
            "given to jaxkv.save."
        )
    with _locked(path, False, timeout):
        yield read_index(path)


@contextlib.contextmanager
def replacing(path: Path, arrays: dict[str, Entry], timeout: float | None) -> Iterator[Path]:
    """Yields a directory to fill with data, then makes that the checkpoint at `path`."""
    try:
        with _workplace(path, timeout) as root:
            _delete_leftovers(root)
            try:
                data = root / (DATA_PREFIX + secrets.token_hex(8))
                data.mkdir()
                yield data
                (data / INDEX_NAME).write_bytes(encode_index(Index(data.name, arrays)))
                for written in [*data.rglob("*"), data, root]:
                    _sync(written)
                os.replace(data / INDEX_NAME, root / INDEX_NAME)
            finally:
                _delete_leftovers(root)
    except OSError as error:
        if error.errno is None:
            raise
        no_room = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = " Free some space: a save needs room beside the old checkpoint." if no_room else ""
        raise OSError(
            error.errno,
            f"Could not save to {path}: {error.strerror}. No checkpoint was lost.{remedy}",
        ) from error


@contextlib.contextmanager
def _workplace(path: Path, timeout: float | None) -> Iterator[Path]:
    """Yields the locked directory to save in.

    A first checkpoint is built beside `path` and renamed, so that `path` never exists half made.
    """
    staging = path.with_name(f".{path.name}.jaxkv-partial")
    while True:
        root = path if path.exists() else staging
        if root == staging:
            staging.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(_locked(root, True, timeout))
                moved = not os.path.samestat(lock, root.stat())
            except FileNotFoundError:
                moved = True
            if moved:  # Another save renamed or removed the directory while this one waited.
                continue
            if root == staging and path.exists():
                shutil.rmtree(staging, ignore_errors=True)
                continue
            check_replaceable(root)
            if root == path:
                yield path
                return
            try:
                yield staging
                os.rename(staging, path)
            except BaseException:
                shutil.rmtree(staging, ignore_errors=True)
                raise
            _sync(path.parent)
            return


def check_shared(path: Path, data: Path) -> None:
    """Refuses to write where this worker does not see the directory that rank 0 has just made."""
    with contextlib.suppress(OSError):  # Listing makes a network file system look again.
        os.listdir(data.parent.parent)
        os.listdir(data.parent)
    if not data.is_dir():
        raise FileNotFoundError(
            f"{path} is not the directory that rank 0 saves to. All workers write a checkpoint "
            "together, so give them one path on a file system that they share."
        )


def check_replaceable(root: Path) -> None:
    if root.is_dir():
        names = os.listdir(root)
        is_data = [bool(DATA_NAME.fullmatch(name)) for name in names]
        if all(is_data):  # Empty, but for what a killed save left.
            return
        if INDEX_NAME in names:
            try:
                read_index(root)
                return
            except DamagedCheckpointError:
                if any(is_data):
                    return
    raise FileExistsError(
        f"{root} exists and is not a jaxkv checkpoint, so it was left alone. Save to a new "
        "path or an empty directory."
    )


def _delete_leftovers(root: Path) -> None:
    """Deletes the data that the index on disk does not name, and never any other file."""
    try:
        current = read_index(root).data
    except FileNotFoundError:
        current = None
    except DamagedCheckpointError:  # Any data may be the last good copy.
        return
    _sync(root)  # After a power cut, an index must not name deleted data.
    for child in root.iterdir():
        if DATA_NAME.fullmatch(child.name) and child.name != current:
            shutil.rmtree(child, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path, exclusive: bool, timeout: float | None) -> Iterator[os.stat_result]:
    """Yields the identity of `path` under a lock, which ends with the process at the latest."""
    if sys.platform == "win32":
        yield path.stat()
        return
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no such locks.
            _lock(path, descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, timeout)
        yield os.fstat(descriptor)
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


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system syncs.
            raise
    finally:
        os.close(descriptor)
