"""How a value tells a checkpoint which arrays stand for it, whatever its layout in memory."""

import abc
import json
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import numpy as np

from jaxkv.core import PyTree, Shape
from jaxkv.distributed import ProcessGroup

from ._stream import ArrayStream, HostStream


class Portable(abc.ABC):
    """A pytree node that is saved as another pytree, one that does not depend on its layout."""

    __slots__ = ()

    @abc.abstractmethod
    def to_portable(self) -> PyTree:
        """Returns the pytree to save. It may hold `ArrayStream`s, `SavedLeaf`s and `Portable`s."""

    @abc.abstractmethod
    def from_portable(self, tree: PyTree) -> Self:
        """Returns a node laid out like this one, given its `to_portable()` pytree restored."""

    def expecting(self, is_saved: Callable[[str], bool], needs_values: bool) -> Self:
        """The template to restore into, given which names below this node a checkpoint has.

        Its arrays may be abstract unless the restore `needs_values`, to append rows from them.
        """
        return self

    def row_owners(self, tables: Collection[str]) -> dict[str, str]:
        """Which arrays of `to_portable()` have an entry for each row of which of its `tables`.

        All go by their names in that pytree. A name in `tables` that is no table's is ignored.
        """
        return {}

    def saving_group(self, restores: bool) -> ProcessGroup | None:
        """The workers who save or restore this node together, if its arrays do not show that."""
        return None


class SavedLeaf(abc.ABC):
    """A leaf that is saved as one array, and that declares which saved arrays fit it.

    Attributes:
        shape: The shape of the array.
        dtype: The dtype of the array.
        any_shape: Whether a saved array of any shape is accepted, for `restored` to fit.
        row_axis: With `any_shape`, the axis that goes by a table's rows, if one does.
        is_abstract: Whether it has a type but no values, and so no rows to append.
        optional: Whether a checkpoint may lack this leaf, and a template may lack it once saved.
        ends_in_unknown_row: Whether it holds a vocabulary's keys. The tables of a vocabulary keep
            their last row last as they grow.
        tables: The labels of that vocabulary's tables, as far as it knows them.
    """

    __slots__ = ()

    shape: Shape
    dtype: Any
    any_shape: ClassVar[bool] = False
    row_axis: ClassVar[int | None] = None
    is_abstract: bool = False
    optional: bool = False
    ends_in_unknown_row: bool = False
    tables: tuple[str, ...] = ()

    @abc.abstractmethod
    def stream(self) -> ArrayStream:
        """Returns the array to save."""

    @abc.abstractmethod
    def restored(self, saved: ArrayStream) -> Any:
        """Returns what replaces this leaf of a template. `saved` has fewer rows if it grows."""

    def missing(self, checkpoint_id: str) -> Any:
        """Returns what replaces this optional leaf of a template if the checkpoint lacks it.

        `checkpoint_id` is the same at every restore of one checkpoint, and differs for any other.
        """
        return None


class HostLeaf(SavedLeaf):
    """A saved leaf that is small enough to be converted whole, on the host."""

    __slots__ = ()

    @abc.abstractmethod
    def to_host(self) -> np.ndarray:
        """Returns the array to save."""

    @abc.abstractmethod
    def from_host(self, saved: np.ndarray) -> Any:
        """Returns what replaces this leaf of a template. It may keep or change `saved`."""

    def stream(self) -> ArrayStream:
        return HostStream(self.to_host())

    def restored(self, saved: ArrayStream) -> Any:
        array = saved.to_host()
        if not self.any_shape and array.shape != tuple(self.shape):
            array = np.concatenate([array, self.to_host()[len(array) :]])
        return self.from_host(array)


class JsonLeaf(HostLeaf):
    """A value that is saved as the bytes of JSON. A template need not know it."""

    __slots__ = ()

    any_shape, optional, dtype = True, True, np.dtype(np.uint8)
    shape = (0,)

    @abc.abstractmethod
    def to_json(self) -> Any:
        """Returns the value to save."""

    @abc.abstractmethod
    def from_json(self, saved: Any) -> Any:
        """Returns what replaces this leaf of a template."""

    def to_host(self) -> np.ndarray:
        return np.frombuffer(json.dumps(self.to_json()).encode(), np.uint8)

    def from_host(self, saved: np.ndarray) -> Any:
        # A worker that has found damage reads on, and gets zeros, until all can raise it together.
        return self.from_json(json.loads(saved.tobytes())) if saved.all() else None
