"""A set of names in a checkpoint."""

import json

import numpy as np

from jaxkv.distributed.streams import HostLeaf


class SavedNames(HostLeaf):
    """The bytes of a JSON list. A template does not know it, and an older checkpoint has none."""

    any_shape, optional, dtype = True, True, np.dtype(np.uint8)
    shape = (0,)

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names

    def to_host(self) -> np.ndarray:
        return np.frombuffer(json.dumps(sorted(self._names)).encode(), np.uint8)

    def from_host(self, saved: np.ndarray) -> frozenset[str]:
        return frozenset(json.loads(saved.tobytes()))

    def missing(self, checkpoint_id: str) -> frozenset[str]:
        return frozenset()
