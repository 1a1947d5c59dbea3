"""Drafts, and the rule by which writers that overlap delete each other's."""

import abc
import contextlib
import dataclasses
import errno
import functools
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ._access import PRIVATE_FILE
from ._disk import NO_ROOM, lacks_room, sync, sync_descriptor


class DraftDeletedError(OSError):
    """A draft was deleted before it could take effect."""

    def __init__(self) -> None:
        reason = "its unfinished file was deleted, by hand or for lack of room on the disk"
        super().__init__(errno.ENOENT, reason)


class LeftoversDeletedError(OSError):
    """A writer ran out of room, and has since made some by deleting earlier drafts."""


@dataclasses.dataclass(frozen=True)
class Draft:
    """A file at `path` that is to replace the one at `target`, in the same directory.

    It is created once and never again. So whoever deletes it knows that it will never take effect.
    """

    path: Path
    target: Path

    def create(self, is_private: bool) -> BinaryIO:
        """Makes the draft, and returns it open. A private one is readable only by its owner."""
        mode = PRIVATE_FILE if is_private else 0o666
        return open(self.path, "x+b", opener=functools.partial(os.open, mode=mode))

    @contextlib.contextmanager
    def committing(self, opened: BinaryIO | None = None) -> Iterator[BinaryIO]:
        """Yields the open draft to be filled, and then renames it over the target.

        Raises:
            DraftDeletedError: The draft was deleted meanwhile, whichever error that caused.
        """
        try:
            with opened or self.path.open("r+b") as file:  # Other modes would create it again.
                yield file
                file.flush()
                sync_descriptor(file.fileno())
            os.replace(self.path, self.target)
        except OSError as error:
            if self.withdraw():
                raise
            raise DraftDeletedError from error
        try:
            sync(self.target.parent)
        except FileNotFoundError as error:  # The directory has been taken away since.
            raise DraftDeletedError from error

    def withdraw(self) -> bool:
        """Makes sure that the draft commits no more. Returns False if it was gone already."""
        try:
            self.path.unlink()
        except FileNotFoundError:
            return False
        return True


@dataclasses.dataclass(frozen=True)
class Destination(abc.ABC):
    """A path that writers replace, and the way to find their drafts for it."""

    path: Path

    @abc.abstractmethod
    def version(self) -> Hashable | None:
        """A value that changes with every replacement, or None if nothing can be read there."""

    @abc.abstractmethod
    def unfinished(self) -> list[Path]:
        """The drafts of the writers that are running now, or that were killed."""

    @abc.abstractmethod
    def revoke(self, drafts: Sequence[Path]) -> None:
        """Keeps some of those drafts from taking effect, and deletes what their writers wrote."""


@contextlib.contextmanager
def overtaking(destination: Destination, size: int) -> Iterator[None]:
    """Goes around the writing and committing of a draft that takes about `size` bytes.

    Earlier drafts may still be in use on other hosts. So they are deleted only once this one has
    committed, or if the disk has no room for it beside them. A writer whose own draft is deleted
    because a later one has committed succeeds: it counts as the earlier of the two.

    Raises:
        DraftDeletedError: This draft was deleted, and no other has replaced the destination.
        LeftoversDeletedError: The disk was full, and a second attempt may now have room.
    """
    before, earlier, path = destination.version(), destination.unfinished(), destination.path
    if earlier and lacks_room(path if path.exists() else path.parent, size):
        destination.revoke(earlier)
    try:
        yield
    except DraftDeletedError:
        if destination.version() in (None, before):
            raise
    except OSError as error:
        if error.errno not in NO_ROOM or not earlier:
            raise
        destination.revoke(earlier)  # A quota does not show beforehand.
        raise LeftoversDeletedError(error.errno, error.strerror) from error
    else:
        destination.revoke(earlier)
