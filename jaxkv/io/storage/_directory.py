"""A checkpoint in a directory: replacing it atomically, and reading one that a save may replace."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxkv.core import TENSORSTORE
from jaxkv.core.files import (
    NO_ROOM,
    DraftDeletedError,
    LeftoversDeletedError,
    make_folders,
    overtaking,
    sync,
)

from . import _drafts as drafts
from ._index import INDEX_NAME, CheckpointIndex, DamagedCheckpointError, exists, read_index
from ._location import Location
from ._locks import locked

# Legal in a name, and yet they would send the data elsewhere or keep it from being read.
_MISREAD = {
    r"\\": "holds a backslash, which TensorStore takes for a separator",
    r"\.__lock\Z": "ends in '.__lock', which TensorStore keeps for its locks",
    r"[\ud800-\udfff]": "is not valid UTF-8, which TensorStore needs",
}


class Directory(Location):
    """A directory on any file system. Refuses a path that TensorStore would misread."""

    pieces_in_flight = 4

    def __init__(self, path: Path) -> None:
        self.address = path = path.expanduser().resolve()
        for name, (pattern, fault) in itertools.product(path.parts[1:], _MISREAD.items()):
            if re.search(pattern, name):
                raise ValueError(
                    f"A checkpoint cannot be kept at {str(path)!r}: the name {name!r} {fault}. Use "
                    "another name, and move the checkpoint if there is one. A link to it is not "
                    "enough."
                )

    def __str__(self) -> str:
        return str(self.address)

    def check_replaceable(self) -> None:
        if self.address.exists():
            if not self.address.is_dir():
                raise self._occupied()
            self._check_contents()

    def order_saves(self) -> None:
        make_folders(self.address)  # Saves take turns only at a path that exists.

    @contextlib.contextmanager
    def opened(self, timeout: float | None) -> Iterator[CheckpointIndex | None]:
        """This host's saves wait meanwhile."""
        if not self._has_index():
            is_there = self.address.exists()
            raise self._absent(
                f"it holds no {INDEX_NAME}" if is_there else "the path does not exist"
            )
        with locked(self.address, False, timeout):
            index = None
            try:
                index = self._read_index()
            except (DamagedCheckpointError, OSError):
                if not self.is_replaced(None):
                    raise
            yield index

    @contextlib.contextmanager
    def replacing(self, index: CheckpointIndex, size: int, timeout: float | None) -> Iterator[str]:
        path = self.address
        is_first = not path.exists()
        with (
            _explained(path),
            contextlib.nullcontext() if is_first else self._turn(timeout),
            overtaking(drafts.CheckpointDirectory(path), size),
        ):
            drafts.delete_leftovers(path)
            with (
                drafts.staged(path) if is_first else contextlib.nullcontext(path) as root,
                drafts.drafted(root) as data,
            ):
                yield os.path.relpath(data, path)
                drafts.commit(data, index)
                if is_first:
                    self._publish(data, index, timeout)

    def check_shared(self, data: str) -> None:
        folder = self._at(data)
        with contextlib.suppress(OSError):  # Listing makes a network file system look again.
            os.listdir(folder.parent.parent)
            os.listdir(folder.parent)
        if not folder.is_dir():
            raise FileNotFoundError(
                f"{self} is not the directory that rank 0 saves to. All workers write a checkpoint "
                "together, so give them one path on a file system that they share."
            )

    def withdraw(self, data: str) -> bool:
        return drafts.draft_of(self._at(data)).withdraw()

    def make_folder(self, folder: str) -> None:
        self._at(folder).mkdir(exist_ok=True)

    def kvstore(self, folder: str) -> Any:
        locking = {"mode": "none"}  # Lustre may have no locks, and each file has one writer.
        spec = {"driver": "file", "path": f"{self._at(folder)}/", "file_io_locking": locking}
        return TENSORSTORE.load().KvStore.Spec(spec)

    def start_reading_end(self, file: str, size: int, count: int) -> Callable[[], bytes]:
        path = self._at(file)
        if path.stat().st_size != size:  # TensorStore would first read it all.
            raise ValueError(f"{path} does not have the {size:,} bytes that were written.")

        def end() -> bytes:
            with path.open("rb", buffering=0) as opened:
                opened.seek(size - count)
                return opened.read(count)

        return end

    def wait(self, future: Any) -> Any:
        return future.result()

    def _publish(self, data: Path, index: CheckpointIndex, timeout: float | None) -> None:
        """Moves a first checkpoint from its staging directory to the path, even if that exists."""
        staging, path = data.parent, self.address
        try:
            os.rename(staging, path)
        except FileNotFoundError as error:
            raise DraftDeletedError from error
        except OSError:
            if not path.exists():
                raise
        else:
            sync(path.parent)
            return
        with self._turn(timeout), drafts.drafted(path) as moved:
            try:
                moved.rmdir()
                # Whoever revokes a staging directory renames it too, and only one of them can win.
                os.rename(staging, moved)
                for piece in list((moved / data.name).iterdir()):
                    piece.rename(moved / piece.name)
                (moved / data.name).rmdir()
                (moved / INDEX_NAME).unlink()
            except FileNotFoundError as error:
                raise DraftDeletedError from error
            drafts.commit(moved, index)

    @contextlib.contextmanager
    def _turn(self, timeout: float | None) -> Iterator[None]:
        with locked(self.address, True, timeout):
            self.check_replaceable()
            yield

    def _has_index(self) -> bool:
        return exists(self.address)

    def _read_index(self) -> CheckpointIndex:
        return read_index(self.address)

    def _names(self) -> set[str]:
        return set(os.listdir(self.address) if self.address.is_dir() else ())

    def _at(self, name: str) -> Path:
        """A first save's data is beside the directory, which does not exist yet."""
        return Path(os.path.normpath(self.address / name))


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except DraftDeletedError as error:
        raise OSError(
            f"Could not save to {path}: its unfinished files were deleted, by hand or by "
            "another save that lacked room on the disk. Free some space, and save again."
        ) from error
    except LeftoversDeletedError as error:
        raise LeftoversDeletedError(
            error.errno,
            f"Could not save to {path}: {error.strerror}. No checkpoint was lost, and what "
            "unfinished saves had left there is now deleted. Save again.",
        ) from error
    except OSError as error:
        if error.errno is None:
            raise
        no_room = error.errno in NO_ROOM
        remedy = " Free some space: a save needs room beside the old checkpoint." if no_room else ""
        raise OSError(
            error.errno,
            f"Could not save to {path}: {error.strerror}. No checkpoint was lost.{remedy}",
        ) from error
