"""The rules by which saves that overlap, with no lock, never delete the data that an index names.

A save makes an empty *draft* of its index before its data directory, and never makes it again. It
commits by renaming the draft over the index, so data whose draft is gone is named by the index now
or never will be. A first save works in a *staging* directory of its own beside the path, and takes
effect by renaming that. Taking a save's draft or staging directory away *revokes* it.

Beside a checkpoint, a draft and its data are private until they commit, and then get its readers.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ._access import PRIVATE_FILE, PRIVATE_FOLDER, Access, access_of
from ._files import make_folders, sync, sync_descriptor
from ._index import DATA_NAME, DATA_PREFIX, INDEX_NAME, Index, encode_index, exists, read_index

_SUFFIX = ".draft"
DRAFT_NAME = re.compile(DATA_NAME.pattern + re.escape(_SUFFIX))
_LONGEST_STEM = 200  # Bytes. With the rest of a staging directory's name, it must fit in 255.


@contextlib.contextmanager
def drafted(root: Path) -> Iterator[Path]:
    """Yields a new data directory, and deletes it afterwards unless it has committed."""
    data = root / (DATA_PREFIX + secrets.token_hex(8))
    is_private = exists(root) or bool(_without_drafts(root))
    try:
        with contextlib.suppress(FileNotFoundError):  # Revoked already, as `commit` will find.
            _draft_of(data).touch(PRIVATE_FILE if is_private else 0o666, exist_ok=False)
            data.mkdir(PRIVATE_FOLDER if is_private else 0o777)
        yield data
    finally:
        with contextlib.suppress(OSError):
            withdraw(data)
        delete_leftovers(root)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a new staging directory for `path`, and deletes it afterwards unless it was moved."""
    staging = _new_staging(path)
    try:
        make_folders(path.parent)
        staging.mkdir()
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def commit(data: Path, index: Index) -> bool:
    """Makes `data` the checkpoint of its parent directory. False if the save was revoked."""
    draft = _draft_of(data)
    try:
        with draft.open("r+b") as file:  # Other modes would bring a revoked draft back.
            file.write(encode_index(dataclasses.replace(index, data=data.name)))
            file.flush()
            _keep_access(data)
            sync_descriptor(file.fileno())
        # TensorStore has synced each array's files, on the host that wrote them.
        for written in [data, data.parent]:
            sync(written)
        os.replace(draft, data.parent / INDEX_NAME)
    except OSError:
        if withdraw(data):
            raise
        return False
    try:
        sync(data.parent)
    except FileNotFoundError:  # It was a staging directory, and has been revoked since.
        return False
    return True


def withdraw(data: Path) -> bool:
    """Makes sure that `data` commits no more. False if its draft was gone already."""
    try:
        _draft_of(data).unlink()
    except FileNotFoundError:
        return False
    return True


def unfinished(path: Path) -> list[Path]:
    """The drafts and staging directories of saves to `path`, which are running or were killed."""
    # Earlier releases leave one without the random part.
    staging = re.compile(re.escape(_staging_name(path)) + "(-[0-9a-f]{16})?")
    return [*_children(path, DRAFT_NAME), *_children(path.parent, staging)]


def revoke(path: Path, saves: Iterable[Path]) -> None:
    """Stops some `unfinished` saves from taking effect, and deletes what they wrote."""
    for save in saves:
        with contextlib.suppress(OSError):
            if DRAFT_NAME.fullmatch(save.name):
                save.unlink()
            else:  # Under its own name, it could become the checkpoint while half deleted.
                shutil.rmtree(save.rename(_new_staging(path)), ignore_errors=True)
    delete_leftovers(path)


def delete_leftovers(root: Path) -> None:
    """Deletes the data that has no draft and is not the checkpoint, and never any other file."""
    for data in _children(root, DATA_NAME):
        # If the index cannot be read, any data may be the last good copy.
        with contextlib.suppress(OSError, ValueError):
            if _draft_of(data).exists():
                continue
            withdraw(data)  # A network file system may have answered from its cache.
            if data.name != _named_data(root):
                sync(root)  # After a power cut, an index must not name deleted data.
                shutil.rmtree(data, ignore_errors=True)


def last_commit(path: Path) -> str | None:
    """What tells the checkpoint now at `path` from any other, or None if none can be read."""
    try:
        return _named_data(path)
    except (OSError, ValueError):
        return None


def _keep_access(data: Path) -> None:
    """The data directory comes last, since it shields the rest."""
    for paths, access in zip(_parts([data]), _old_access(data.parent), strict=True):
        if access is not None:
            for path in paths:
                access.give(path)


def _old_access(root: Path) -> list[Access | None]:
    """That of each of the checkpoint's `_parts`."""
    while True:
        name = last_commit(root)
        old = [root / name] if name else _without_drafts(root)
        files, folders, tops, _ = map(access_of, _parts(old))
        index = access_of([root / INDEX_NAME])
        if last_commit(root) == name:  # Otherwise some of it may have been deleted unseen.
            return [files or index, folders or tops, tops, index or files]


def _parts(directories: list[Path]) -> list[list[Path]]:
    """The files and the folders in some data directories, the directories, and their drafts."""
    files, folders = [], []
    for directory in directories:
        for parent, own_folders, own_files in os.walk(directory):
            files += [Path(parent, name) for name in own_files]
            folders += [Path(parent, name) for name in own_folders]
    return [files, folders, directories, [*map(_draft_of, directories)]]


def _without_drafts(root: Path) -> list[Path]:
    return [data for data in _children(root, DATA_NAME) if not _draft_of(data).exists()]


def _named_data(root: Path) -> str | None:
    try:
        return read_index(root).data
    except FileNotFoundError:
        return None


def _draft_of(data: Path) -> Path:
    return data.with_name(data.name + _SUFFIX)


def _staging_name(path: Path) -> str:
    stem = os.fsencode(path.name)
    short = path.name if len(stem) <= _LONGEST_STEM else hashlib.sha256(stem).hexdigest()
    return f".{short}.jaxkv-partial"


def _new_staging(path: Path) -> Path:
    return path.with_name(f"{_staging_name(path)}-{secrets.token_hex(8)}")


def _children(directory: Path, name: re.Pattern[str]) -> list[Path]:
    try:
        return [directory / child for child in os.listdir(directory) if name.fullmatch(child)]
    except OSError:
        return []
