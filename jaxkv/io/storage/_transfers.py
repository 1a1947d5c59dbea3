"""Uploading one file as one object, and downloading one into a cache."""

import collections
import contextlib
import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import platformdirs

from jaxkv.core import TENSORSTORE
from jaxkv.core.files import DraftDeletedError, private_folder, replacing_file, temporary_folder
from jaxkv.distributed import chunk_bytes

from ._bucket import Bucket, UnexpectedContentError
from ._urls import Url

_RANGES_IN_FLIGHT = 8
_MOST_DOWNLOADS = 20


class _ReplacedError(Exception):
    """The object was replaced or deleted during its download."""


@contextlib.contextmanager
def uploading(url: Url) -> Iterator[Path]:
    """Yields a temporary path. If the block succeeds, the file there replaces the object at `url`.

    Raises:
        OSError: The bucket cannot be written. If it cannot even be read, the block does not run.
        ValueError: The file is larger than one request can write.
    """
    bucket = Bucket(url)
    if bucket.generation(url.key) is None:
        bucket.doubt_of_existence(url.key)
    with tempfile.TemporaryDirectory(prefix="jaxkv-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "upload")
        yield path
        if (size := path.stat().st_size) > bucket.service.most_bytes:
            raise ValueError(
                f"{url} would take {size:,} bytes, and TensorStore can write "
                f"{bucket.service.most_bytes:,} there as one object. Write a local file, and copy "
                "it with the store's own tool, which sends it in parts."
            )
        if size:
            _upload(bucket, np.memmap(path, np.uint8, "r"))
        else:  # An empty file cannot be mapped.
            bucket.write(url.key, b"")


def fetched(url: Url) -> Path:
    """The path of a whole copy of the object at `url`, which is downloaded if it has changed.

    The file never changes. It is deleted when any process fetches a later generation, so open it
    at once.

    Raises:
        FileNotFoundError: The bucket has no such object.
        OSError: The bucket cannot be read.
    """
    bucket = Bucket(url)
    identity = repr([bucket.service.server, url.bucket, url.key])
    folder = _cache() / _digest(identity.encode())
    for _ in range(_MOST_DOWNLOADS):
        earlier = list(folder.glob("*"))  # What comes later may be of a later generation.
        if (generation := bucket.generation(url.key)) is None:
            doubt = bucket.doubt_of_existence(url.key)
            raise FileNotFoundError(f"There is no object at {url}{doubt}.")
        path = private_folder(folder) / _digest(generation)
        with contextlib.suppress(_ReplacedError, DraftDeletedError):
            if not path.exists():
                with replacing_file(path, size=0) as file:
                    _download(bucket, generation, file)
            for stale in set(earlier) - {path}:
                with contextlib.suppress(OSError):
                    stale.unlink()
            return path
    raise OSError(
        f"Could not read {url}: it was replaced during each of {_MOST_DOWNLOADS} "
        "downloads. Give each version a name of its own."
    )


def _upload(bucket: Bucket, content: np.ndarray) -> None:
    """Sends the bytes as the one chunk of an array, since `KvStore.write` would copy them twice."""
    only_chunk = {"exact": "c/0", "base": bucket.spec | {"path": bucket.url.key}}
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "kvstack", "layers": [only_chunk]},
        "metadata": {"codecs": ["bytes"]},
        "store_data_equal_to_fill_value": True,
    }
    tensorstore = TENSORSTORE.load()
    layout = tensorstore.ChunkLayout(chunk_shape=content.shape)
    like = {"shape": content.shape, "dtype": content.dtype, "chunk_layout": layout}
    array = bucket.wait(tensorstore.open(spec, open=True, assume_metadata=True, **like))
    bucket.wait(array.write(content, can_reference_source_data_indefinitely=True).commit)


def _download(bucket: Bucket, generation: bytes, file: BinaryIO) -> None:
    """The driver tells no object's size, so ranges are read until one reaches past the end."""
    key, step = bucket.url.key, chunk_bytes()

    def content(future: object) -> bytes:
        if (found := bucket.wait(future)).stamp.generation != generation:
            raise _ReplacedError
        return found.value

    ranges = (slice(start, start + step) for start in itertools.count(0, step))
    started = (bucket.store.read(key, byte_range=part) for part in ranges)
    in_flight = collections.deque([next(started)])
    with contextlib.suppress(UnexpectedContentError):
        while True:
            file.write(content(in_flight.popleft()))
            in_flight.extend(itertools.islice(started, _RANGES_IN_FLIGHT - len(in_flight)))
    # A range must hold a byte, so the rest starts with one that is written already.
    start = file.seek(max(file.tell() - 1, 0))
    try:
        file.write(content(bucket.store.read(key, byte_range=slice(start, None))))
    except UnexpectedContentError:
        raise _ReplacedError from None


def _cache() -> Path:
    """Not within the kernels' cache, which is kept small."""
    with contextlib.suppress(OSError):  # A home may be read-only, or someone else's.
        folder = private_folder(platformdirs.user_cache_path("jaxkv-downloads"))
        if os.access(folder, os.W_OK):
            return folder
    return temporary_folder("downloads")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
