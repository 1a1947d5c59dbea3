"""Where an export is: a local file, or an object at a URL."""

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxkv.core import PathLike, is_url
from jaxkv.io import storage
from jaxkv.io.storage import Url

from ._safetensors import MappedFile

FILE_NAME = "model.safetensors"

Place = Path | Url
"""An absolute path, or a URL. Its `str` is fit for messages."""


def place_of(path: PathLike, subject: str = "The first argument") -> Place:
    """The file that a user's path stands for."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{subject} is an export's path, not {type(path).__name__}.")
    if not (text := os.fspath(path)):
        raise ValueError("An export's path is empty. Name a file.")
    if is_url(text):
        url = Url.parse(text)
        is_folder = text.endswith("/") or not url.key
        return dataclasses.replace(url, key=url.prefix + FILE_NAME) if is_folder else url
    local = Path(path).expanduser().resolve()
    return local / FILE_NAME if local.is_dir() or text.endswith("/") else local


def places_of(paths: PathLike | Sequence[PathLike], subject: str) -> list[Place]:
    listed: Any = paths if isinstance(paths, list | tuple) else [paths]
    return [place_of(path, subject) for path in listed]


def opened(place: Place) -> MappedFile:
    if isinstance(place, Url):
        while True:
            path = storage.fetched(place)
            with contextlib.suppress(FileNotFoundError):  # Another process has just deleted it.
                return MappedFile(path, place)
    if not place.is_file():
        advice = "Pass the path that was given to `export`."
        if place.name == FILE_NAME and storage.exists(place.parent):
            advice = "That is a checkpoint, which `jaxkv.restore` reads."
        raise FileNotFoundError(f"There is no export at {place}. {advice}")
    return MappedFile(place, place)


def discard(file: MappedFile) -> None:
    """Deletes the local copy of an object that is not needed again."""
    if isinstance(file.place, Url):
        with contextlib.suppress(OSError):
            file.path.unlink()


@contextlib.contextmanager
def written(place: Place) -> Iterator[Path]:
    """Yields the local path at which to write the file for a place."""
    if isinstance(place, Url):
        with storage.uploading(place) as path:
            yield path
        return
    try:
        yield place
    except OSError as error:
        reason = f"Could not export to {place}: {error.strerror}. No earlier export was lost."
        raise OSError(error.errno, reason) from error


def relative(base: Place, place: Place) -> str | None:
    """How the file at `place` names `base`, which may move with it. None if they lie apart."""
    if isinstance(base, Path) and isinstance(place, Path):
        is_near = base.anchor == place.anchor
        return Path(os.path.relpath(base, place.parent)).as_posix() if is_near else None
    if isinstance(base, Path) or isinstance(place, Path):
        return None
    is_near = (base.scheme, base.bucket) == (place.scheme, place.bucket)
    return (
        posixpath.relpath(f"/{base.key}", posixpath.dirname(f"/{place.key}")) if is_near else None
    )


def resolved(place: Place, name: str) -> Place:
    """The inverse of `relative`."""
    if isinstance(place, Path):
        return (place.parent / name).resolve()
    key = posixpath.normpath(posixpath.join(posixpath.dirname(f"/{place.key}"), name))
    return Url.parse(f"{place.scheme}://{place.bucket}{key}")
