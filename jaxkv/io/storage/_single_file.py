"""Replacing one file atomically, by the rules that `_drafts` has for a checkpoint."""

import contextlib
import functools
import os
import secrets
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ._access import PRIVATE_FILE, access_of
from ._files import NO_ROOM, lacks_room, make_folders, sync, sync_descriptor


@contextlib.contextmanager
def replacing_file(path: Path, size: int) -> Iterator[BinaryIO]:
    """Yields a draft to fill with `size` bytes, then makes that the file at `path`.

    Earlier drafts may be in use on other hosts. They are deleted once this one has overtaken them,
    or if there is no room beside them.
    """
    make_folders(path.parent)
    stem = f".jaxkv-partial-{zlib.crc32(os.fsencode(path.name)):08x}-"
    before, access, earlier = _identity(path), access_of([path]), [*path.parent.glob(f"{stem}*")]
    if earlier and lacks_room(path.parent, size):
        _delete(earlier)
    draft = path.with_name(stem + secrets.token_hex(8))
    mode = access.mode & PRIVATE_FILE if access else 0o666
    try:
        with open(draft, "x+b", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            if access := access_of([path]) or access:  # It may have changed meanwhile.
                access.give(draft)
            sync_descriptor(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        if error.errno in NO_ROOM:  # A quota does not show beforehand.
            _delete(earlier)
        if not isinstance(error, FileNotFoundError) or str(error.filename) != str(draft):
            raise
        if _identity(path) == before:  # Otherwise it counts as the earlier of the two.
            reason = "its unfinished file was deleted, by hand or for lack of room on the disk"
            raise OSError(error.errno, reason) from error
    else:
        sync(path.parent)
        _delete(earlier)
    finally:
        _delete([draft])


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _delete(drafts: Iterable[Path]) -> None:
    for draft in drafts:
        with contextlib.suppress(OSError):
            draft.unlink()
