"""Which run a state belongs to, which states it descends from, and where its script stands."""

import hashlib
import secrets
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxkv.checkpoint import HostLeaf
from jaxkv.distributed import placed_like, to_host

_MOST_BRANCHES = 32  # Descent from an older one cannot be proved, and so is denied.
_SIZE = 4 + 2 * _MOST_BRANCHES
_UNRECORDED = 1  # The token of a branch that was saved with no lineage. 0 is no branch.


def new_token() -> int:
    """Not from a generator that a script may have seeded."""
    return _UNRECORDED + 1 + secrets.randbelow(2**32 - _UNRECORDED - 1)


class Lineage(NamedTuple):
    """`TrainState.run` on the host. The layout of that array is part of the checkpoint format.

    A step uses its state up, so states follow each other in one line. Only a restored or copied
    state can start a second line from the same point, and so its first step starts a branch.

    Attributes:
        identity: Drawn by `init`, and shared by all that comes of that state.
        branches: The token and the first step of each, from the newest back.
        call: The number of the script's next `fit(resume=True)`, or of the one that was cut short.
        batches: How many that one has had, or None if none was cut short.
    """

    identity: tuple[int, int]
    branches: tuple[tuple[int, int], ...]
    call: int = 0
    batches: int | None = None

    @classmethod
    def new(cls) -> Self:
        return cls((new_token(), new_token()), ((new_token(), 0),))

    @classmethod
    def of(cls, array: Any) -> Self:
        low, high, call, batches, *rest = to_host(array).tolist()
        branches = tuple(pair for pair in zip(rest[::2], rest[1::2], strict=True) if pair[0])
        return cls((low, high), branches, call, batches - 1 if batches else None)

    @property
    def is_recorded(self) -> bool:
        """False for a checkpoint of an earlier release."""
        return self.branches[0][0] != _UNRECORDED

    def array(self, like: jax.Array | None = None) -> Any:
        """On the host, or on the devices of `like`."""
        batches = 0 if self.batches is None else self.batches + 1
        words = [*self.identity, self.call, batches, *sum(self.branches, ())]
        array = np.array(words + [0] * (_SIZE - len(words)), np.uint32)
        return array if like is None else placed_like(array, like)

    def branched(self, token: int, step: int) -> Self:
        return self._replace(branches=((token, step), *self.branches)[:_MOST_BRANCHES])

    def descends_from(self, other: Self, other_step: int, own_step: int) -> bool:
        """Whether the state at `own_step` is the other state, or came of it."""
        last_step = own_step
        for token, first_step in self.branches if self.identity == other.identity else ():
            if token == other.branches[0][0]:
                return other_step <= last_step
            last_step = first_step
        return False


class SavedLineage(HostLeaf):
    """A restored state serves a new script, so the number of the next call is not saved."""

    shape, dtype, optional = (_SIZE,), np.dtype(np.uint32), True

    def __init__(self, array: Any = None) -> None:
        """With no `array`, it is restored on the host."""
        self._array = array

    def to_host(self) -> np.ndarray:
        own = Lineage.of(self._array)
        return own._replace(call=0 if own.batches is None else own.call).array()  # type: ignore[no-any-return]

    def from_host(self, saved: np.ndarray) -> Any:
        return saved if self._array is None else placed_like(saved, self._array)

    def missing_from(self, stamp: str) -> Any:
        """Each such checkpoint is a run of its own, and the same one at every restore."""
        low, high = np.frombuffer(hashlib.sha256(stamp.encode()).digest(), "<u4", 2).tolist()
        return self.from_host(Lineage((low, high), ((_UNRECORDED, 0),)).array())
