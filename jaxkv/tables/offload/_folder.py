"""A folder of scratch files that one run has to itself."""

import contextlib
import errno
import functools
import gc
import mmap
import os
import secrets
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NoReturn

import numpy as np

from jaxkv.core import Shaped, as_bytes, unless_forked

if sys.platform != "win32":
    import fcntl

_LOCK, _PATTERN = "jaxkv-offload.lock", "jaxkv-offload-{}.rows"


class Folder:
    """Holds the folder's lock for as long as it lives, and each of its files keeps it alive.

    Only the lock proves that another run's files are left over. Where there are no locks, runs
    share the folder, and their files have no names, so that a killed run leaves none behind.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._process = path, os.getpid()
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, unless_forked(_release, lock))
        try:
            self._is_locked = _take(lock)
        except BlockingIOError:
            raise FileExistsError(
                f"Another run is using {path} for its tables. Give each run a folder of its own. "
                "If that run is in this process and has ended, delete its states first."
            ) from None
        for leftover in path.glob(_PATTERN.format("[0-9a-f]" * 16)) if self._is_locked else ():
            _delete(leftover)

    def refuse_if_forked(self) -> None:
        """A child's mappings are its parent's, so its steps would change the parent's weights."""
        if os.getpid() != self._process:
            raise RuntimeError(
                f"The tables in {self.path} belong to the process that this one was forked from. "
                "Save the state there, and restore it here with a folder of its own."
            )

    def mapped(self, like: Shaped, chunks: Iterable[np.ndarray]) -> "File":
        """A new file with an array's rows.

        All of it is written before it is mapped. A hole would need its space only when a step
        wrote to it, and a full disk would then end the process with SIGBUS.
        """
        try:
            with contextlib.ExitStack() as clean_up:
                file = self._new_file(clean_up)
                for chunk in chunks:
                    file.write(as_bytes(chunk, like.dtype).data)
                file.flush()
                os.fsync(file.fileno())  # A network file system tells of a full disk only now.
                mapped = File(self, file, like)
                weakref.finalize(mapped, unless_forked(clean_up.pop_all().close))
                return mapped
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            size = np.prod(like.shape) * like.dtype.itemsize / 1e6
            raise OSError(
                error.errno,
                f"The disk of {self.path} has no space for another array of {size:,.0f} MB. It "
                "needs room for the tables and their optimizer state, once for each state that is "
                "alive. Free some space, or offload to another folder.",
            ) from error

    def _new_file(self, clean_up: contextlib.ExitStack) -> BinaryIO:
        """Creates a scratch file that only its owner can read."""
        if not self._is_locked:
            return clean_up.enter_context(tempfile.TemporaryFile(dir=self.path))
        path = self.path / _PATTERN.format(secrets.token_hex(8))
        clean_up.callback(_delete, path)
        private = functools.partial(os.open, mode=0o600)
        return clean_up.enter_context(open(path, "x+b", opener=private))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A state whose tables are in files cannot be copied. Use `jaxkv.save`.")


class File:
    """An array in a file, which is deleted when this is. It outlasts the loss of its name."""

    def __init__(self, folder: Folder, file: BinaryIO, like: Shaped) -> None:
        self._folder, self._file, self._position = folder, file, threading.Lock()
        self._pages = mmap.mmap(file.fileno(), 0)
        self.array = np.frombuffer(self._pages, np.uint8).view(like.dtype).reshape(like.shape)
        if hasattr(mmap, "MADV_RANDOM"):  # Reading ahead would slow a step's lookups down.
            self._pages.madvise(mmap.MADV_RANDOM)

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Reads a range of rows without the mapping, whose pages would stay in this process."""
        self._folder.refuse_if_forked()  # A child shares the position too.
        like = self.array[start:stop]
        with self._position:
            self._file.seek(start * self.array[0].nbytes)
            content = np.fromfile(self._file, np.uint8, like.nbytes)
        return content.view(like.dtype).reshape(like.shape)


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _take(lock: int) -> bool:
    """False if the file system has no locks. Raises `BlockingIOError` if another run has it."""
    if sys.platform == "win32":
        return False
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            gc.collect()  # A run of this process that has ended may be waiting for the collector.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _release(lock: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # Closing is not enough if a loader has forked.
            fcntl.flock(lock, fcntl.LOCK_UN)
    os.close(lock)
