"""Folders for caches, whose files are trusted and so must be the user's own."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

from jaxkv.core import unless_forked

from ._access import PRIVATE_FOLDER


def private_folder(folder: Path) -> Path:
    """Makes a folder if it is missing, and refuses one in which others could put files."""
    folder.mkdir(mode=PRIVATE_FOLDER, parents=True, exist_ok=True)
    status = folder.stat()
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"Others can write to {folder}.")
    return folder


@functools.cache
def temporary_folder(purpose: str) -> Path:
    """A private folder that lasts as long as this process, for a user who can keep no cache."""
    folder = tempfile.mkdtemp(prefix=f"jaxkv-{purpose}-")
    atexit.register(unless_forked(lambda: shutil.rmtree(folder, ignore_errors=True)))
    return Path(folder)
