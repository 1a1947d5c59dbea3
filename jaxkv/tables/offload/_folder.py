"""A folder of scratch files that one run has to itself."""

import contextlib
import errno
import gc
import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jaxkv.common import as_bytes

if sys.platform != "win32":
    import fcntl

_LOCK, _PATTERN = "jaxkv-offload.lock", "jaxkv-offload-{}.rows"


class Folder:
    """Holds the folder's lock for as long as it lives, and each of its files keeps it alive."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, lock)
        # A run of this process that has ended may be waiting for the collector.
        if not (_take(lock) or (gc.collect() and _take(lock))):
            raise FileExistsError(
                f"Another run is using {path} for its tables. Give each run a folder of its own. "
                "If that run is in this process and has ended, delete its states first."
            )
        for leftover in path.glob(_PATTERN.format("[0-9a-f]" * 16)):  # Of a run that was killed.
            leftover.unlink()

    def mapped(self, like: Any, chunks: Iterable[np.ndarray]) -> "File":
        """A new file with an array's rows.

        All of it is written before it is mapped. A hole would need its space only when a step
        wrote to it, and a full disk would then end the process with SIGBUS.
        """
        path = self.path / _PATTERN.format(secrets.token_hex(8))
        try:
            with path.open("xb") as file:
                for chunk in chunks:
                    file.write(as_bytes(chunk, like.dtype).data)
                file.flush()
                os.fsync(file.fileno())  # A network file system tells of a full disk only now.
            return File(self, path, like)
        except BaseException as error:
            path.unlink(missing_ok=True)
            if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            size = np.prod(like.shape) * like.dtype.itemsize / 1e6
            raise OSError(
                error.errno,  # type: ignore[attr-defined]
                f"The disk of {self.path} has no space for another array of {size:,.0f} MB. It "
                "needs room for the tables and their optimizer state, once for each state that is "
                "alive. Free some space, or offload to another folder.",
            ) from error

    def __reduce__(self) -> NoReturn:
        raise TypeError("A state whose tables are in files cannot be copied. Use `jaxkv.save`.")


class File:
    """An array in a file, which is deleted when this is."""

    def __init__(self, folder: Folder, path: Path, like: Any) -> None:
        self._folder, self._path = folder, path
        with path.open("r+b") as file:
            self._pages = mmap.mmap(file.fileno(), 0)
        self.array = np.frombuffer(self._pages, np.uint8).view(like.dtype).reshape(like.shape)
        if hasattr(mmap, "MADV_RANDOM"):  # Reading ahead would slow a step's lookups down.
            self._pages.madvise(mmap.MADV_RANDOM)
        weakref.finalize(self, _delete, path)

    def rows(self, start: int, stop: int) -> np.ndarray:
        """For a pass over the file. Through the mapping, it would all stay in this process."""
        like, row_bytes = self.array[start:stop], self.array[0].nbytes
        content = np.fromfile(self._path, np.uint8, like.nbytes, offset=start * row_bytes)
        return content.view(like.dtype).reshape(like.shape)


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _take(lock: int) -> bool:
    try:
        if sys.platform != "win32":
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some file systems have no locks. Runs still share no file there.
        return not isinstance(error, BlockingIOError)
    return True
