"""A dense update that is right only if it is added as it is."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkv.core import Shape


class ChangedUpdateError(ValueError):
    """An update that is right only if it is applied as it is has been changed."""


class _Witness(np.ndarray):
    """An empty array of booleans, which NumPy's arithmetic turns into numbers as JAX's does."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.multiply and any(map(_is_one, inputs)):
            return self
        plain = (np.zeros(0, np.float32) if isinstance(x, _Witness) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)


_WITNESS = np.zeros(0, bool).view(_Witness)


@dataclasses.dataclass(frozen=True)
class FinalUpdate:
    """The static data of a `FinalArray`, which JAX quotes when two of them do not match."""

    error: str
    rewrites: int


@jax.tree_util.register_pytree_with_keys_class
class FinalArray:
    """An update that can be added to its weight, and refuses other arithmetic.

    `jax.tree.map` reaches the values without asking. The seal of a RowSparse would refuse every
    function, even one that only measures the update. So the values have two empty leaves beside
    them, whose types show afterwards whether the function did arithmetic. One is boolean, which a
    number changes. The other is weakly typed, which a cast to the leaf's own dtype changes.

    Zeros change neither, and may take an update's place at every step, to freeze a weight. At only
    some steps they are wrong, since the optimizer's state would move on. So the static data counts
    the rewrites, and JAX refuses a `cond` or a tree function that chooses between an update and its
    zeros, whose counts differ.

    Attributes:
        values: The update, to look at.
        error: The message for a change.
        rewrites: How many tree functions and compiled calls have given it new leaves.
    """

    __slots__ = ("_weak", "_witness", "error", "rewrites", "values")
    __array_ufunc__ = None  # Makes `numpy_array + self` call `__radd__`.

    def __init__(self, values: jax.Array, error: str) -> None:
        self.values, self.error, self.rewrites = values, error, 0
        self._witness, self._weak = _WITNESS, jnp.full(0, 0.0)

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def with_values(self, values: jax.Array) -> "FinalArray":
        """The same update in another form, such as another shape. The caller vouches for that."""
        other = object.__new__(FinalArray)
        other.values, other.error, other.rewrites = values, self.error, self.rewrites
        other._witness, other._weak = self._witness, self._weak
        return other

    def astype(self, dtype: DTypeLike) -> "FinalArray":
        return self.with_values(self.values.astype(dtype))

    def __add__(self, weight: Any) -> Any:
        if not isinstance(weight, jax.Array | np.ndarray | np.generic | float):
            self._refuse()
        return weight + unchanged(self) if np.shape(weight) == self.shape else self._refuse()

    def __mul__(self, factor: Any) -> "FinalArray":
        return self if _is_one(factor) else self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ChangedUpdateError(self.error)

    __radd__ = __add__
    __rmul__ = __truediv__ = __mul__
    __neg__ = __sub__ = __rsub__ = __rtruediv__ = __pow__ = __abs__ = __array__ = _refuse

    def __repr__(self) -> str:  # JAX quotes this when it is handed one for an array.
        return f"FinalArray({self.values!r}: add it to its weight as it is, or use update_scale)"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], FinalUpdate]:
        key, witness = jax.tree_util.GetAttrKey, self._witness
        if isinstance(witness, jax.Array) and (witness.shape, witness.dtype) == ((0,), bool):
            witness = _WITNESS  # In JAX, the sum of two booleans is a boolean.
        children = {"values": self.values, "witness": witness, "weak": self._weak}
        static = FinalUpdate(self.error, self.rewrites)
        return [(key(name), child) for name, child in children.items()], static

    @classmethod
    def tree_unflatten(cls, static: FinalUpdate, children: Iterable[Any]) -> "FinalArray":
        self = object.__new__(cls)
        self.values, self._witness, self._weak = children
        self.error = static.error
        self.rewrites = static.rewrites + isinstance(self._witness, jax.Array)
        return self


def unchanged(update: Any) -> Any:
    """The values of a `FinalArray`, unless they were changed. Anything else comes back as it is."""
    if not isinstance(update, FinalArray):
        return update
    is_weak = getattr(update._weak, "weak_type", False)
    if not is_weak or getattr(update._witness, "dtype", None) != np.bool_:
        raise ChangedUpdateError(update.error)
    return update.values


def _is_one(factor: object) -> bool:
    return isinstance(factor, int | float | np.generic) and bool(factor == 1)
