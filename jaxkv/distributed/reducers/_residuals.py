"""What compression has yet to send, saved so that it restores onto any number of devices."""

from typing import Any

import jax
import numpy as np

from jaxkv.distributed import Alone, SyncGroup, all_gather, placed_like
from jaxkv.distributed.streams import HostLeaf, to_host


class SavedResidual(HostLeaf):
    """The residuals of one parameter, or of one key of a store, in a checkpoint.

    Args:
        value: The residuals. A trainer's are None until they have met a dense gradient.
        like: Their shape and placement.
        group: Workers that each have residuals of their own, which are saved side by side.
        is_mean: Whether a new number of devices keeps their mean, as in a trainer, or their sum.
    """

    any_shape = True
    row_axis = 1

    def __init__(
        self,
        value: jax.Array | None,
        like: Any,
        group: SyncGroup | None = None,
        is_mean: bool = False,
    ) -> None:
        self._value = np.zeros(0, np.float32) if value is None else value
        self.shape, self.dtype, self._like = like.shape, like.dtype, like
        self.optional = self._is_mean = is_mean
        is_own = not isinstance(value, jax.Array) or value.is_fully_addressable
        self._group = group if is_own else None

    def to_host(self) -> np.ndarray:
        own = to_host(self._value) if isinstance(self._value, jax.Array) else self._value
        if self._group is None:
            return own
        return np.concatenate([part for (part,) in all_gather(self._group, "save", {}, [own])])

    def from_host(self, saved: np.ndarray) -> Any:
        if self.optional and not saved.size:
            return None
        group = self._group or Alone()
        count = group.size * self.shape[0]
        share = np.float32(1 if self._is_mean else len(saved) / count)
        own = np.split(_fitted(saved, (count, *self.shape[1:])) * share, group.size)[group.rank]
        return own if isinstance(self._like, np.ndarray) else placed_like(own, self._like)


def _fitted(saved: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Adapts saved residuals to `shape`.

    If the number of devices has changed, each gets the mean. New rows get zeros.
    """
    if len(saved) != shape[0]:
        saved = np.repeat(saved.mean(axis=0, keepdims=True), shape[0], axis=0)
    return np.pad(saved, [(0, want - have) for want, have in zip(shape, saved.shape, strict=True)])
