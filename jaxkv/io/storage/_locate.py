"""Choosing between a directory and a bucket."""

import os
from pathlib import Path

from jaxkv.core import TENSORSTORE, PathLike, is_url

from ._directory import Directory
from ._location import Location
from ._prefix import Prefix
from ._urls import Url


def locate(path: PathLike | Location) -> Location:
    """The location that a user's path or URL stands for. Nothing there is touched yet."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the checkpoint's path, not {type(path).__name__}.")
    if not (text := os.fspath(path)):
        raise ValueError("The checkpoint's path is empty. Name a directory.")
    TENSORSTORE.load()  # Its absence must be found before anything is written.
    return Prefix(Url.parse(text)) if is_url(text) else Directory(Path(text))
