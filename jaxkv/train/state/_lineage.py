"""Which run a state belongs to, which states it descends from, and where its script stands."""

import hashlib
import os
import secrets
import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxkv.core import AnyArray
from jaxkv.distributed import placed_like
from jaxkv.distributed.streams import HostLeaf, to_host

_MOST_BRANCHES = 32  # Descent from an older one cannot be proved, and so is denied.
_MOST_PLACES = 16
_SIZE = 2 + 2 * _MOST_BRANCHES + 3 * _MOST_PLACES
_UNRECORDED = 1  # The token of a branch that was saved with no lineage. 0 is no branch.


def new_token() -> int:
    """A random token. It comes from the system, since a script may have seeded Python's own."""
    return _UNRECORDED + 1 + secrets.randbelow(2**32 - _UNRECORDED - 1)


class Place(NamedTuple):
    """Which of a script's calls of `fit` on one checkpoint comes next.

    Attributes:
        path: A checksum of the checkpoint's path.
        call: The number of its next call there, or of the one that was cut short.
        batches: How many batches the call that was cut short has had, or None if there is none.
    """

    path: int
    call: int
    batches: int | None


class Lineage(NamedTuple):
    """`TrainState.run` on the host. The layout of that array is part of the checkpoint format.

    A step uses its state up, so states follow each other in one line. Only a restored or copied
    state can start a second line from the same point, and so its first step starts a branch.

    Attributes:
        identity: Drawn by `init`, and shared by all that comes of that state.
        branches: The token and the first step of each, from the newest back.
        places: One for each checkpoint that its script has given `fit`, from the newest back.
    """

    identity: tuple[int, int]
    branches: tuple[tuple[int, int], ...]
    places: tuple[Place, ...] = ()

    @classmethod
    def new(cls) -> Self:
        return cls((new_token(), new_token()), ((new_token(), 0),))

    @classmethod
    def of(cls, array: Any) -> Self:
        identity, pairs, triples = np.split(to_host(array), [2, 2 + 2 * _MOST_BRANCHES])
        branches = [(token, step) for token, step in pairs.reshape(-1, 2).tolist() if token]
        branches = branches or [(_UNRECORDED, 0)]  # A user may have zeroed all of a state.
        used = (own for own in triples.reshape(-1, 3).tolist() if own[0])
        places = [Place(path, call, count - 1 if count else None) for path, call, count in used]
        return cls(tuple(identity.tolist()), tuple(branches), tuple(places))

    @property
    def is_recorded(self) -> bool:
        """False for a checkpoint that recorded no run, and for the states that descend from one."""
        return self.branches[-1][0] != _UNRECORDED

    def array(self, like: jax.Array | None = None) -> Any:
        """The lineage as an array: on the host, or on the devices of `like`."""
        array = np.zeros(_SIZE, np.uint32)
        first = [*self.identity, *sum(self.branches, ())]
        places = [(x.path, x.call, 0 if x.batches is None else x.batches + 1) for x in self.places]
        array[: len(first)] = first
        array[2 + 2 * _MOST_BRANCHES :][: 3 * len(places)] = sum(places, ())
        return array if like is None else placed_like(array, like)

    def place_at(self, path: Path) -> Place | None:
        return next((x for x in self.places if x.path == _checksum(path)), None)

    def placed(self, path: Path, call: int, batches: int | None = None) -> Self:
        own = Place(_checksum(path), call, batches)
        others = (place for place in self.places if place.path != own.path)
        return self._replace(places=(own, *others)[:_MOST_PLACES])

    def keeping(self, cut_short: bool) -> Self:
        """A copy with only the places of calls that were cut short, or with only the others."""
        kept = (x for x in self.places if (x.batches is not None) == cut_short)
        return self._replace(places=tuple(kept))

    def branched(self, token: int, step: int) -> Self:
        return self._replace(branches=((token, step), *self.branches)[:_MOST_BRANCHES])

    def descends_from(self, other: Self, other_step: int, own_step: float) -> bool:
        """Whether the state at `own_step` is the other state, or came of it."""
        last_step = own_step
        for token, first_step in self.branches if self.identity == other.identity else ():
            if token == other.branches[0][0]:
                return other_step <= last_step
            last_step = first_step
        return False


class SavedLineage(HostLeaf):
    """`TrainState.run` in a checkpoint.

    A restored state serves a new script, so only the place of a call that was cut short is saved.
    """

    shape, dtype, optional = (_SIZE,), np.dtype(np.uint32), True

    def __init__(self, array: Any = None) -> None:
        """With no `array`, it is restored on the host."""
        self._array = array

    def to_host(self) -> np.ndarray:
        return Lineage.of(self._array).keeping(cut_short=True).array()

    def from_host(self, saved: np.ndarray) -> AnyArray:
        return saved if self._array is None else placed_like(saved, self._array)

    def missing(self, checkpoint_id: str) -> AnyArray:
        """A checkpoint with no lineage is a run of its own, and the same one at every restore."""
        digest = hashlib.sha256(checkpoint_id.encode()).digest()
        low, high = np.frombuffer(digest, "<u4", 2).tolist()
        return self.from_host(Lineage((low, high), ((_UNRECORDED, 0),)).array())


def _checksum(path: Path) -> int:
    return zlib.crc32(os.fsencode(path)) or 1
