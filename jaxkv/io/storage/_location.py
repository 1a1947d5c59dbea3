"""Where a checkpoint lives. A directory and a prefix in a bucket hold the same files."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ._index import (
    DATA_NAME,
    DRAFT_NAME,
    DRAFT_SUFFIX,
    INDEX_NAME,
    CheckpointIndex,
    DamagedCheckpointError,
)


class Location(abc.ABC):
    """A place for one checkpoint. Its `str` is fit for messages.

    It holds an index, the folder of data that the index names, and for each unfinished save a
    folder of data and a draft. Files and folders are named by their paths from here.

    Attributes:
        address: Tells it from other locations. It may hold a secret, so it is not to be shown.
        pieces_in_flight: How many pieces to write or read at once.
    """

    address: Path
    pieces_in_flight: int

    def has_checkpoint(self) -> bool:
        """Whether there is a checkpoint. Raises if its data is there without its index."""
        if self._has_index():
            return True
        names = self._names()
        is_orphaned = any(DATA_NAME.fullmatch(x) and x + DRAFT_SUFFIX not in names for x in names)
        if is_orphaned and not self._has_index():
            raise DamagedCheckpointError.at(self, f"{INDEX_NAME} is missing")
        return False

    def overlaps(self, other: "Location") -> bool:
        """Whether one of the two is the other, or is within it."""
        own = self.address
        return own.is_relative_to(other.address) or other.address.is_relative_to(own)

    def is_replaced(self, data: str | None) -> bool:
        """Whether a save has completed since the index named `data`."""
        try:
            return self._read_index().data != data
        except (OSError, ValueError):
            return False

    def _check_contents(self) -> None:
        """Refuses anything but a checkpoint, or what saves have left of one."""
        # A first save may commit at any time, so the names come after the index, and may show one.
        if self._has_whole_index():
            return
        names = {name for name in self._names() if not DRAFT_NAME.fullmatch(name)}
        data = set(filter(DATA_NAME.fullmatch, names))
        if not (names == data or (INDEX_NAME in names and (data or self._has_whole_index()))):
            raise self._occupied()

    def _has_whole_index(self) -> bool:
        try:
            self._read_index()
        except (FileNotFoundError, DamagedCheckpointError):
            return False
        return True

    def _occupied(self) -> FileExistsError:
        return FileExistsError(
            f"{self} exists and is not a jaxkv checkpoint, so it was left alone. Save to a new "
            "path or an empty directory."
        )

    def _absent(self, reason: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"There is no jaxkv checkpoint at {self}: {reason}. Pass the directory that was "
            "given to jaxkv.save."
        )

    @abc.abstractmethod
    def _has_index(self) -> bool: ...

    @abc.abstractmethod
    def _read_index(self) -> CheckpointIndex:
        """The verified index. Raises `FileNotFoundError` if there is none."""

    @abc.abstractmethod
    def _names(self) -> set[str]:
        """The files and folders that are directly within it."""

    @abc.abstractmethod
    def check_replaceable(self) -> None:
        """Raises if a save would be refused."""

    @abc.abstractmethod
    def order_saves(self) -> None:
        """Makes sure that of two saves that overlap, the one that begins later stays."""

    @abc.abstractmethod
    def opened(self, timeout: float | None) -> AbstractContextManager[CheckpointIndex | None]:
        """Goes around a restore. Yields the index, or None if a save replaced it meanwhile."""

    @abc.abstractmethod
    def replacing(
        self, index: CheckpointIndex, size: int, timeout: float | None
    ) -> AbstractContextManager[str]:
        """Yields a folder to fill with about `size` bytes, then makes that the checkpoint."""

    @abc.abstractmethod
    def check_shared(self, data: str) -> None:
        """Raises `FileNotFoundError` if this worker does not see the save that rank 0 began."""

    @abc.abstractmethod
    def withdraw(self, data: str) -> bool:
        """Gives up a save that has failed. Returns False if another had revoked it already."""

    @abc.abstractmethod
    def make_folder(self, folder: str) -> None:
        """Makes a folder within a save's data."""

    @abc.abstractmethod
    def kvstore(self, folder: str) -> Any:
        """A folder, for `tensorstore.open`."""

    @abc.abstractmethod
    def start_reading_end(self, file: str, size: int, count: int) -> Callable[[], bytes]:
        """Starts reading the last `count` bytes of a file that should have `size`."""

    @abc.abstractmethod
    def wait(self, future: Any) -> Any:
        """The result of TensorStore's work here. An `OSError` without `errno` is fit for users."""
