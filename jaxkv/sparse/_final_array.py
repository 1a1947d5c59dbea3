"""A dense update that is right only if it is added as it is."""

from collections.abc import Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


class _Witness(np.ndarray):
    """No booleans. Arithmetic makes numbers of them, as it does in JAX, and so leaves a trace."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.multiply and any(map(_is_one, inputs)):
            return self
        plain = (np.zeros(0, np.float32) if isinstance(x, _Witness) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)


_WITNESS = np.zeros(0, bool).view(_Witness)


@jax.tree_util.register_pytree_with_keys_class
class FinalArray:
    """An update that can be added to its weight, and refuses other arithmetic.

    `jax.tree.map` reaches the values without asking. So they have two leaves beside them, of no
    size, whose types tell whether the function did arithmetic. One is boolean, which a number
    changes. The other is weakly typed, which a cast to the leaf's own dtype changes. Masking and
    copying leave both be.

    Attributes:
        values: The update, to look at.
        error: The message for a change.
    """

    __slots__ = ("_weak", "_witness", "error", "values")
    __array_ufunc__ = None  # Makes `numpy_array + self` call `__radd__`.

    def __init__(self, values: Any, error: str) -> None:
        self.values, self.error = values, error
        self._witness, self._weak = _WITNESS, jnp.full(0, 0.0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype  # type: ignore[no-any-return]

    def astype(self, dtype: DTypeLike) -> "FinalArray":
        return self.tree_unflatten(
            self.error, (self.values.astype(dtype), self._witness, self._weak)
        )

    def __add__(self, weight: Any) -> Any:
        if not isinstance(weight, jax.Array | np.ndarray | np.generic | float):
            self._refuse()
        return weight + unchanged(self) if np.shape(weight) == self.shape else self._refuse()

    def __mul__(self, factor: Any) -> "FinalArray":
        return self if _is_one(factor) else self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self.error)

    __radd__ = __add__
    __rmul__ = __truediv__ = __mul__
    __neg__ = __sub__ = __rsub__ = __rtruediv__ = __pow__ = __abs__ = __array__ = _refuse

    def __repr__(self) -> str:  # JAX quotes this when it is handed one for an array.
        return f"FinalArray({self.values!r}: add it to its weight as it is, or use update_scale)"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], str]:
        key, witness = jax.tree_util.GetAttrKey, self._witness
        if isinstance(witness, jax.Array) and (witness.shape, witness.dtype) == ((0,), bool):
            witness = _WITNESS  # In JAX, the sum of two booleans is a boolean.
        children = {"values": self.values, "witness": witness, "weak": self._weak}
        return [(key(name), child) for name, child in children.items()], self.error

    @classmethod
    def tree_unflatten(cls, error: str, children: Iterable[Any]) -> "FinalArray":
        self = object.__new__(cls)
        self.error, (self.values, self._witness, self._weak) = error, children
        return self


def unchanged(update: Any) -> Any:
    """The values of a `FinalArray`, unless they were changed. Anything else comes back as it is."""
    if not isinstance(update, FinalArray):
        return update
    is_weak = getattr(update._weak, "weak_type", False)
    if not is_weak or getattr(update._witness, "dtype", None) != np.bool_:
        raise ValueError(update.error)
    return update.values


def _is_one(factor: Any) -> bool:
    return isinstance(factor, int | float | np.generic) and bool(factor == 1)
