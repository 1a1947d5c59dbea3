"""A checkpoint's drafts. Saves that overlap, with no lock, never delete data that an index names.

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
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxkv.core.files import (
    PRIVATE_FOLDER,
    Access,
    Destination,
    Draft,
    access_of,
    make_folders,
    sync,
)

from ._index import (
    DATA_NAME,
    DATA_PREFIX,
    DRAFT_NAME,
    DRAFT_SUFFIX,
    INDEX_NAME,
    CheckpointIndex,
    encode_index,
    exists,
    read_index,
)

_LONGEST_STEM = 200  # Bytes. With the rest of a staging directory's name, it must fit in 255.


@contextlib.contextmanager
def drafted(root: Path) -> Iterator[Path]:
    """Yields a new data directory, and deletes it afterwards unless it has committed."""
    data = root / (DATA_PREFIX + secrets.token_hex(8))
    is_private = exists(root) or bool(_without_drafts(root))
    try:
        with contextlib.suppress(FileNotFoundError):  # Revoked already, as `commit` will find.
            draft_of(data).create(is_private).close()
            data.mkdir(PRIVATE_FOLDER if is_private else 0o777)
        yield data
    finally:
        with contextlib.suppress(OSError):
            draft_of(data).withdraw()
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


def draft_of(data: Path) -> Draft:
    """The draft of the index that is to name a data directory."""
    return Draft(data.with_name(data.name + DRAFT_SUFFIX), data.with_name(INDEX_NAME))


def commit(data: Path, index: CheckpointIndex) -> None:
    """Makes `data` the checkpoint of its parent directory, or raises `DraftDeletedError`."""
    with draft_of(data).committing() as file:
        file.write(encode_index(dataclasses.replace(index, data=data.name)))
        file.flush()
        _keep_access(data)
        # TensorStore has synced each array's files, on the host that wrote them.
        for written in [data, data.parent]:
            sync(written)


class CheckpointDirectory(Destination):
    """The directory that saves replace. A first save's staging directory counts as its draft."""

    def version(self) -> str | None:
        return last_commit(self.path)

    def unfinished(self) -> list[Path]:
        # Earlier releases leave a staging directory without the random part.
        staging = re.compile(re.escape(_staging_name(self.path)) + "(-[0-9a-f]{16})?")
        return [*_children(self.path, DRAFT_NAME), *_children(self.path.parent, staging)]

    def revoke(self, drafts: Sequence[Path]) -> None:
        for draft in drafts:
            with contextlib.suppress(OSError):
                if DRAFT_NAME.fullmatch(draft.name):
                    draft.unlink()
                else:  # Under its own name, it could become the checkpoint while half deleted.
                    shutil.rmtree(draft.rename(_new_staging(self.path)), ignore_errors=True)
        delete_leftovers(self.path)


def delete_leftovers(root: Path) -> None:
    """Deletes the data that has no draft and is not the checkpoint, and never any other file."""
    for data in _children(root, DATA_NAME):
        # If the index cannot be read, any data may be the last good copy.
        with contextlib.suppress(OSError, ValueError):
            if draft_of(data).path.exists():
                continue
            draft_of(data).withdraw()  # A network file system may have answered from its cache.
            if data.name != _named_data(root):
                sync(root)  # After a power cut, an index must not name deleted data.
                shutil.rmtree(data, ignore_errors=True)


def last_commit(path: Path) -> str | None:
    """The name of the data of the checkpoint now at `path`, or None if none can be read."""
    try:
        return _named_data(path)
    except (OSError, ValueError):
        return None


def _keep_access(data: Path) -> None:
    """Gives new data the old checkpoint's readers. Its private directory is opened up last."""
    for paths, access in zip(_parts([data]), _old_access(data.parent), strict=True):
        if access is not None:
            for path in paths:
                access.give(path)


def _old_access(root: Path) -> list[Access | None]:
    """Who may read each of the `_parts` of the checkpoint that is there now."""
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
    return [files, folders, directories, [draft_of(data).path for data in directories]]


def _without_drafts(root: Path) -> list[Path]:
    return [data for data in _children(root, DATA_NAME) if not draft_of(data).path.exists()]


def _named_data(root: Path) -> str | None:
    try:
        return read_index(root).data
    except FileNotFoundError:
        return None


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
