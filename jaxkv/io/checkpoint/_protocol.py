"""How a value whose layout in memory is its own affair presents itself to a checkpoint."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from jaxkv.distributed import ProcessGroup, Scattered
from jaxkv.io.storage import Source


class Portable(abc.ABC):
    """A pytree node that is saved as another pytree, one that does not depend on its layout."""

    __slots__ = ()

    @abc.abstractmethod
    def to_portable(self) -> Any:
        """Returns the pytree to save. It may hold `HostLeaf`s and other `Portable`s."""

    @abc.abstractmethod
    def from_portable(self, tree: Any) -> Self:
        """Returns a node laid out like this one, given its `to_portable()` pytree restored."""

    def saving_group(self, restores: bool) -> ProcessGroup | None:
        """Those who save or restore this node together, if its arrays do not show that."""
        return None


class HostLeaf(abc.ABC):
    """An opaque leaf that is saved as one array on the host.

    Attributes:
        shape: The shape of `to_host()`.
        dtype: Its dtype.
        any_shape: Accept a saved array of any shape, and fit it in `from_host`.
        row_axis: With `any_shape`, the axis that goes by a table's rows, if one does.
        optional: A checkpoint may lack this leaf, and a template may lack it once saved.
        ends_in_unknown_row: It is a vocabulary, whose tables keep their last row last as they grow.
        tables: The labels of such a vocabulary's tables, as far as it knows them.
    """

    __slots__ = ()

    shape: tuple[int, ...]
    dtype: Any
    any_shape: ClassVar[bool] = False
    row_axis: ClassVar[int | None] = None
    optional: bool = False
    ends_in_unknown_row: bool = False
    tables: tuple[str, ...] = ()

    @abc.abstractmethod
    def to_host(self) -> np.ndarray:
        """Returns the array to save."""

    def from_host(self, saved: np.ndarray) -> Any:
        """Returns what replaces this leaf of a template. It may keep or change `saved`."""
        raise NotImplementedError(f"{type(self).__name__} must define from_host or from_source.")

    def scattered(self) -> Scattered | None:
        """The array to save, if it can be read from its devices piece by piece."""
        return None

    def from_source(self, source: Source) -> Any:
        """As `from_host`. If there are too few rows, the others stay as they are in this leaf."""
        saved = source.whole()
        if not self.any_shape and saved.shape != tuple(self.shape):
            saved = np.concatenate([saved, self.to_host()[len(saved) :]])
        return self.from_host(saved)

    def missing(self) -> Any:
        """Returns what replaces this leaf of a template if it is optional and was not saved."""
        raise NotImplementedError(f"{type(self).__name__} is optional, so it must define missing.")

    def missing_from(self, stamp: str) -> Any:
        """As `missing`. No other save has the checkpoint's `stamp`."""
        return self.missing()


class ChunkedLeaf(HostLeaf):
    """A leaf that may not fit on one host, and so travels a few rows at a time."""

    @abc.abstractmethod
    def chunks(self) -> Iterator[np.ndarray]:
        """Yields the array to save, a few rows at a time."""

    @abc.abstractmethod
    def from_chunks(self, chunks: Iterable[np.ndarray]) -> Any:
        """As `from_source`, for consecutive rows."""

    def from_source(self, source: Source) -> Any:
        return self.from_chunks(source.chunks())

    def to_host(self) -> np.ndarray:
        if not self.shape:
            (scalar,) = self.chunks()
            return scalar
        whole, start = np.empty(self.shape, self.dtype), 0
        for chunk in self.chunks():
            whole[start : start + len(chunk)] = chunk
            start += len(chunk)
        return whole

    def from_host(self, saved: np.ndarray) -> Any:
        return self.from_chunks([saved])
