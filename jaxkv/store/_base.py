"""The interface that custom stores implement."""

import abc
from collections.abc import Sequence
from typing import ClassVar, Self

import optax
from jax.typing import ArrayLike

from jaxkv.core import KVStoreError, PyTree
from jaxkv.sparse import RowSparse

Key = int | str
OneOrMoreKeys = Key | Sequence[Key]

Value = ArrayLike | RowSparse
Values = Value | Sequence["Values"]
"""A value, or a list with one for each key or device, or a list of such lists."""


class KVStoreBase(abc.ABC):
    """The interface for custom stores.

    Every call returns the store to use next. A store that changes in place returns `self`, and
    need not be a pytree.

    Attributes:
        supports_sparse: Whether `pushpull` takes `RowSparse` values.
        supports_optimizer: Whether the store can hold an optimizer, through `set_optimizer`.
    """

    supports_sparse: ClassVar[bool] = False
    supports_optimizer: ClassVar[bool] = False

    @abc.abstractmethod
    def broadcast(self, key: OneOrMoreKeys, value: Values) -> tuple[Self, PyTree]:
        """Starts a key with `value`, and returns the store and the value all workers now share."""

    @abc.abstractmethod
    def pushpull(self, key: OneOrMoreKeys, value: Values) -> tuple[Self, PyTree]:
        """Sums `value`, a list with one entry per device.

        Returns:
            The store, and one value: the sum, or the updated weights if an optimizer is set.
        """

    def set_optimizer(self, optimizer: optax.GradientTransformation) -> Self:
        """Returns the store that treats each sum as a gradient for `optimizer`."""
        raise KVStoreError(
            f"{type(self).__name__} cannot hold an optimizer. Update the weights outside the "
            "store, or define `set_optimizer` and set `supports_optimizer = True`."
        )
