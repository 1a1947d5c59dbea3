"""Replacing one file atomically."""

import contextlib
import os
import secrets
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ._access import access_of
from ._drafts import Destination, Draft, overtaking


@contextlib.contextmanager
def replacing_file(path: Path, size: int) -> Iterator[BinaryIO]:
    """Yields a file to fill with about `size` bytes, and then puts it at `path`.

    It keeps the permissions of the file that it replaces, and is private until it is complete.
    """
    destination = _SingleFile(path)
    draft = Draft(path.with_name(destination.prefix + secrets.token_hex(8)), path)
    with overtaking(destination, size):
        access = access_of([path])
        try:
            with draft.committing(draft.create(is_private=access is not None)) as file:
                yield file
                file.flush()
                if access := access_of([path]) or access:  # It may have changed meanwhile.
                    access.give(draft.path)
        finally:
            destination.revoke([draft.path])


class _SingleFile(Destination):
    @property
    def prefix(self) -> str:
        """The start of its drafts' names. Its own name may be too long to be a part of them."""
        return f".jaxkv-partial-{zlib.crc32(os.fsencode(self.path.name)):08x}-"

    def version(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    def unfinished(self) -> list[Path]:
        return list(self.path.parent.glob(f"{self.prefix}*"))

    def revoke(self, drafts: Sequence[Path]) -> None:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()
