"""Replacing a checkpoint atomically, and reading one that a save may replace."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from jaxkv.core.files import NO_ROOM, DraftDeletedError, LeftoversDeletedError, overtaking, sync

from . import _drafts as drafts
from ._index import (
    DATA_NAME,
    INDEX_NAME,
    CheckpointIndex,
    DamagedCheckpointError,
    exists,
    read_index,
)
from ._locks import locked


@contextlib.contextmanager
def opened(path: Path, timeout: float | None) -> Iterator[CheckpointIndex | None]:
    """Yields the index, or None if a save replaced it meanwhile. This host's saves wait."""
    if not exists(path):
        reason = f"it holds no {INDEX_NAME}" if path.exists() else "the path does not exist"
        raise FileNotFoundError(
            f"There is no jaxkv checkpoint at {path}: {reason}. Pass the directory that was "
            "given to jaxkv.save."
        )
    with locked(path, False, timeout):
        index = None
        try:
            index = read_index(path)
        except (DamagedCheckpointError, OSError):
            if not is_replaced(path, None):
                raise
        yield index


def is_replaced(path: Path, data: str | None) -> bool:
    """Whether a save has completed at `path` since its index named `data`."""
    return drafts.last_commit(path) not in (None, data)


@contextlib.contextmanager
def replacing(
    path: Path, index: CheckpointIndex, size: int, timeout: float | None
) -> Iterator[Path]:
    """Yields a directory to fill with about `size` bytes, then makes that the checkpoint."""
    is_first = not path.exists()
    with (
        _explained(path),
        contextlib.nullcontext() if is_first else _turn(path, timeout),
        overtaking(drafts.CheckpointDirectory(path), size),
    ):
        drafts.delete_leftovers(path)
        with (
            drafts.staged(path) if is_first else contextlib.nullcontext(path) as root,
            drafts.drafted(root) as data,
        ):
            yield data
            drafts.commit(data, index)
            if is_first:
                _publish(data, path, index, timeout)


def _publish(data: Path, path: Path, index: CheckpointIndex, timeout: float | None) -> None:
    """Moves a first checkpoint from its staging directory to `path`, even if that now exists."""
    staging = data.parent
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
    with _turn(path, timeout), drafts.drafted(path) as moved:
        try:
            moved.rmdir()
            # Whoever revokes a staging directory renames it too, and only one of the two can win.
            os.rename(staging, moved)
            for piece in list((moved / data.name).iterdir()):
                piece.rename(moved / piece.name)
            (moved / data.name).rmdir()
            (moved / INDEX_NAME).unlink()
        except FileNotFoundError as error:
            raise DraftDeletedError from error
        drafts.commit(moved, index)


@contextlib.contextmanager
def _turn(path: Path, timeout: float | None) -> Iterator[None]:
    with locked(path, True, timeout):
        check_replaceable(path)
        yield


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


def has_checkpoint(path: Path) -> bool:
    """Whether there is a checkpoint at `path`. Raises if its data is there without its index."""
    if exists(path):
        return True
    names = os.listdir(path) if path.is_dir() else []
    is_orphaned = any(DATA_NAME.fullmatch(x) and f"{x}.draft" not in names for x in names)
    if is_orphaned and not exists(path):
        raise DamagedCheckpointError.at(path, f"{INDEX_NAME} is missing")
    return False


def check_shared(path: Path, data: Path) -> None:
    """Refuses to write where this worker does not see the directory that rank 0 has just made."""
    with contextlib.suppress(OSError):  # Listing makes a network file system look again.
        os.listdir(data.parent.parent)
        os.listdir(data.parent)
    if not data.is_dir():
        raise FileNotFoundError(
            f"{path} is not the directory that rank 0 saves to. All workers write a checkpoint "
            "together, so give them one path on a file system that they share."
        )


def check_replaceable(root: Path) -> None:
    """Refuses a path that holds anything but a checkpoint, or what saves have left of one."""
    if root.is_dir():
        names = [name for name in os.listdir(root) if not drafts.DRAFT_NAME.fullmatch(name)]
        is_data = [bool(DATA_NAME.fullmatch(name)) for name in names]
        if all(is_data):
            return
        if INDEX_NAME in names:
            try:
                read_index(root)
                return
            except DamagedCheckpointError:
                if any(is_data):
                    return
    raise FileExistsError(
        f"{root} exists and is not a jaxkv checkpoint, so it was left alone. Save to a new "
        "path or an empty directory."
    )
