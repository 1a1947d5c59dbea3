"""Making changes outlast a power cut, and finding out whether a disk has room."""

import contextlib
import errno
import os
import shutil
import sys
from pathlib import Path

NO_ROOM = errno.ENOSPC, errno.EDQUOT
_SPARE_BYTES = 16 * 2**20  # For the small files that go with large ones.


def sync(path: Path) -> None:
    """Makes a file, or the names in a directory, outlast a power cut."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system syncs.
            raise


def make_folders(path: Path) -> None:
    """Makes a folder and those above it, so that each new name outlasts a power cut."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    for folder in reversed(missing):
        folder.mkdir(exist_ok=True)
        with contextlib.suppress(PermissionError):  # One may be allowed to write but not to list.
            sync(folder.parent)


def lacks_room(folder: Path, size: int) -> bool:
    return shutil.disk_usage(folder).free < size + _SPARE_BYTES
