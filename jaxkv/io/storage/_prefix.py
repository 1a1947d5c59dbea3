"""A checkpoint in a bucket, which has no rename and no lock.

A save names its data by a number above all those that it finds, and announces that with an empty
draft. It commits by a conditional write of the index, and only over an index that names a lower
number. So the index's number only rises: data with a lower one is never named again, and anyone
may delete it. Data with a higher one is left to its own save, and to those that begin later.

A save that finds a higher number in the index succeeds, and counts as the earlier of the two.
"""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ._bucket import Bucket
from ._index import (
    DATA_NAME,
    DATA_PREFIX,
    DRAFT_SUFFIX,
    INDEX_NAME,
    CheckpointIndex,
    DamagedCheckpointError,
    decode_index,
    encode_index,
)
from ._location import Location
from ._urls import Url

_SPARE = 2**32  # Lower numbers are for the drafts with which conditional writes are tried.
_STEP = 2**24  # Steps are drawn, so that saves which begin together seldom want one name.
_TRIES = 3


class Prefix(Location):
    """The objects below a URL."""

    pieces_in_flight = 16  # One connection is much slower than a disk.

    def __init__(self, url: Url) -> None:
        self._bucket, self._url = Bucket(url), url
        self.address = Path(f"{url.scheme}:", url.bucket, url.key)
        self._is_writable = False

    def __str__(self) -> str:
        return str(self._url)

    def check_replaceable(self) -> None:
        self._check_contents()
        if not self._is_writable:
            with contextlib.suppress(PermissionError):  # One may be allowed only what is below.
                is_object = self._url.key and self._bucket.generation(self._url.key)
                if is_object and not self._has_index():
                    raise self._occupied()
            self._bucket.check_writable(self._key(_name(secrets.randbelow(_SPARE)) + DRAFT_SUFFIX))
            self._is_writable = True

    def order_saves(self) -> None:
        """Their numbers do."""

    @contextlib.contextmanager
    def opened(self, timeout: float | None) -> Iterator[CheckpointIndex]:
        text, _ = self._bucket.read(self._key(INDEX_NAME))
        if text is None:
            doubt = self._bucket.doubt_of_existence(self._key(INDEX_NAME))
            raise self._absent(f"it holds no {INDEX_NAME}{doubt}")
        index = decode_index(text, self)
        if index.version == 1:
            raise ValueError(
                f"The checkpoint at {self} has format 1, which is read only from a disk. Copy it "
                "to a directory, restore it from there, and save it again."
            )
        yield index

    @contextlib.contextmanager
    def replacing(self, index: CheckpointIndex, size: int, timeout: float | None) -> Iterator[str]:
        self.check_replaceable()
        data = self._announce()
        try:
            yield data
            text = encode_index(dataclasses.replace(index, data=data))
        except BaseException:
            # The draft stays, or a piece that arrives late would pass for a checkpoint's remains.
            with self._bucket.if_possible():
                self._delete(self._keys(f"{data}/"))
            raise
        # After an error from here on, the index may name the data, or may yet come to.
        newest = self._commit(data, text, sum(len(x.checksums) for x in index.arrays.values()))
        with self._bucket.if_possible():
            self._delete_stale(newest)

    def check_shared(self, data: str) -> None:
        if not self._has(data + DRAFT_SUFFIX):
            raise FileNotFoundError(
                f"{self} is not where rank 0 saves to. All workers write a checkpoint together, "
                f"so give them one URL, and the same {self._bucket.service.setting}."
            )

    def withdraw(self, data: str) -> bool:
        return self._has(data + DRAFT_SUFFIX)

    def make_folder(self, folder: str) -> None:
        """A bucket has none."""

    def kvstore(self, folder: str) -> Any:
        return self._bucket.store + self._key(f"{folder}/")

    def start_reading_end(self, file: str, size: int, count: int) -> Callable[[], bytes]:
        future = self._bucket.store.read(self._key(file), byte_range=slice(size - count, None))

        def end() -> bytes:
            if len(found := self.wait(future).value) != count:
                raise ValueError(f"{file} is missing, or is longer than what was written.")
            return found

        return end

    def wait(self, future: Any) -> Any:
        return self._bucket.wait(future)

    def _announce(self) -> str:
        """Returns a name for new data, which is above that of every save that has begun."""
        named = None
        while True:
            found = filter(None, [named, *map(_data_of, self._keys(DATA_PREFIX))])
            last = max((int(name.removeprefix(DATA_PREFIX), 16) for name in found), default=0)
            number = last + 1 + secrets.randbelow(_STEP) if last >= _SPARE else _first_number()
            if number >= 16**16:
                raise OSError(f"{self} has no name left for new data. Save to another path.")
            is_own = self._bucket.create(self._key((data := _name(number)) + DRAFT_SUFFIX))
            named, _ = self._named()
            if is_own and data > (named or ""):
                return data

    def _commit(self, data: str, text: bytes, pieces: int) -> str:
        """Returns the data that the index names: this, or that of a save that began later."""
        keys = self._keys(data)  # Before the index, which then shows if a save deleted some.
        is_whole = data + DRAFT_SUFFIX in keys and sum("/c" in key for key in keys) == pieces
        refused: list[bytes] = []
        while True:
            named, generation = self._named()
            if named and named >= data:
                return named
            if not is_whole:
                raise OSError(
                    f"Could not save to {self}: its unfinished files were deleted, by hand or by "
                    "a rule of the bucket. No checkpoint was lost. Save again."
                )
            if refused.count(generation) == _TRIES:
                raise self._bucket.without_conditions("refuses")
            if self._bucket.write(self._key(INDEX_NAME), text, generation):
                return data
            refused.append(generation)

    def _delete_stale(self, newest: str) -> None:
        """Drafts go first, since a save that misses its data looks for its draft."""
        keys = self._keys(DATA_PREFIX)
        stale = {key for key in keys if (_data_of(key) or newest) < newest}
        drafts = {key for key in stale if "/" not in key}
        self._delete([*drafts, newest + DRAFT_SUFFIX])
        self._delete([*(stale - drafts)])

    def _named(self) -> tuple[str | None, bytes]:
        """The data that the index names, if it is whole, and the index's generation."""
        text, generation = self._bucket.read(self._key(INDEX_NAME))
        with contextlib.suppress(DamagedCheckpointError):
            return None if text is None else decode_index(text, self).data, generation
        return None, generation

    def _read_index(self) -> CheckpointIndex:
        text, _ = self._bucket.read(self._key(INDEX_NAME))
        if text is None:
            raise FileNotFoundError(INDEX_NAME)
        return decode_index(text, self)

    def _has_index(self) -> bool:
        return self._has(INDEX_NAME)

    def _names(self) -> set[str]:
        # Consoles show an empty folder by an object with the prefix for its key.
        return {key.partition("/")[0] or key for key in self._keys("") if key}

    def _has(self, name: str) -> bool:
        return self._bucket.generation(self._key(name)) is not None

    def _keys(self, start: str) -> list[str]:
        return [key.removeprefix(self._url.prefix) for key in self._bucket.keys(self._key(start))]

    def _delete(self, names: list[str]) -> None:
        self._bucket.delete([self._key(name) for name in names])

    def _key(self, name: str) -> str:
        return self._url.prefix + name


def _first_number() -> int:
    """It is drawn, since the name of its data tells a checkpoint from all others."""
    return _SPARE + secrets.randbits(62)


def _name(number: int) -> str:
    """These names sort as their numbers do."""
    return f"{DATA_PREFIX}{number:016x}"


def _data_of(key: str) -> str | None:
    """The data to which a piece or a draft belongs, or None for a key that no save wrote."""
    name = key.partition("/")[0] if "/" in key else key.removesuffix(DRAFT_SUFFIX)
    return name if name != key and DATA_NAME.fullmatch(name) else None
