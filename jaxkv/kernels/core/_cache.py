"""The folder of compiled code. Whatever is in it will be run, so it must be the user's own."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from jaxkv.core.files import private_folder, replacing_file, temporary_folder

MOST_BYTES = 64 * 2**20  # A few thousand kernels.


def cached(key: str, build: Callable[[Path], None]) -> Path:
    """The path of the binary for `key`. If no intact one is cached, `build(path)` writes it."""
    with contextlib.suppress(OSError):  # A home may be read-only, full, or someone else's.
        return _cached_in(_loadable(platformdirs.user_cache_path("jaxkv")), key, build)
    return _cached_in(temporary_folder("kernels"), key, build)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _cached_in(root: Path, key: str, build: Callable[[Path], None]) -> Path:
    # A binary is named by its checksum, since loading a damaged one could end the process.
    folder = root / key
    for path in folder.glob("*.so"):
        if digest(path.read_bytes()) == path.stem:
            with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
                os.utime(folder)
            return path
    # The compiler writes elsewhere, so that a full cache is not taken for a broken compiler.
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch, "binary.so"))
        binary = Path(scratch, "binary.so").read_bytes()
    _trim(root, MOST_BYTES - len(binary))
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{digest(binary)}.so"
    with replacing_file(path, len(binary)) as file:  # Others may be building it too.
        file.write(binary)
    return path


def _trim(root: Path, room: int) -> None:
    """Deletes the least recently used binaries, until the rest fit in `room` bytes.

    A process that has already loaded a deleted binary is not affected.
    """
    entries = []
    for folder in os.scandir(root):
        with contextlib.suppress(OSError):  # Others may be trimming too.
            size = sum(file.stat().st_size for file in os.scandir(folder))
            entries.append((folder.stat().st_mtime_ns, size, folder.path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            shutil.rmtree(path, ignore_errors=True)


def _loadable(folder: Path) -> Path:
    if os.statvfs(private_folder(folder)).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise PermissionError(f"No library can be loaded from {folder}.")
    return folder
