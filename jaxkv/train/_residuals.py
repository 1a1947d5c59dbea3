"""What compression has yet to send, restored onto any number of devices."""

from typing import Any

import jax
import numpy as np

from jaxkv.store._layout import split
from jaxkv.store.sync import _collectives as sync
from jaxkv.store.sync._job import Job
from jaxkv.train._checkpoint_placement import gather, place
from jaxkv.train._checkpoint_protocol import HostLeaf


class _Residual(HostLeaf):
    """One residual for each device, along the first axis."""

    any_shape = True
    row_axis = 1

    def __init__(self, value: Any) -> None:
        self._value = value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> Any:
        return self._value.dtype

    def to_host(self) -> np.ndarray:
        return gather(self._value) if isinstance(self._value, jax.Array) else self._value


class StoreResidual(_Residual):
    """A store sums what it is pushed, so other devices owe the same sum."""

    def __init__(self, value: Any, job: Job | None) -> None:
        super().__init__(value)
        is_own = not isinstance(value, jax.Array) or value.is_fully_addressable
        self._job = job if is_own else None

    def to_host(self) -> np.ndarray:
        own = super().to_host()
        if self._job is None:
            return own
        return np.concatenate([part for (part,) in sync.gather(self._job, "save", {}, [own])])

    def from_host(self, saved: np.ndarray) -> Any:
        rank, size = (self._job.rank, self._job.size) if self._job else (0, 1)
        count = size * self.shape[0]
        fitted = _fitted(saved, (count, *self.shape[1:])) * np.float32(len(saved) / count)
        own = np.split(fitted, size)[rank]
        return own if isinstance(self._value, np.ndarray) else place(own, self._value)


class TrainerResidual(_Residual):
    """A trainer averages gradients, so other devices owe the same mean.

    It is saved as an empty array until compression has met a dense gradient of the parameter.
    """

    optional = True

    def __init__(self, value: Any, weight_shape: tuple[int, ...], step: Any) -> None:
        super().__init__(np.zeros(0, np.float32) if value is None else value)
        mesh = step.sharding.mesh
        self._like = jax.ShapeDtypeStruct(
            (mesh.size, *weight_shape), np.float32, sharding=split(mesh)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._like.shape

    def from_host(self, saved: np.ndarray) -> Any:
        return place(_fitted(saved, self._like.shape), self._like) if saved.size else None

    def missing(self) -> Any:
        return None


def _fitted(saved: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gives each of another number of devices the mean, and new rows zeros."""
    if len(saved) != shape[0]:
        saved = np.repeat(saved.mean(axis=0, keepdims=True), shape[0], axis=0)
    return np.pad(saved, [(0, want - have) for want, have in zip(shape, saved.shape, strict=True)])
