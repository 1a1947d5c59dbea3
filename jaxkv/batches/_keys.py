"""The type of ids that have become keys."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxkv.core import AnyArray

INTEGERS, TEXT = "integers", "text"
# NumPy's functions that move whole keys along an axis, with that argument's position and default.
_AXES: dict[Any, tuple[int, int | None]] = dict.fromkeys([np.concatenate, np.stack], (1, 0))
_AXES |= dict.fromkeys([np.array_split, np.split], (2, 0))
_AXES |= dict.fromkeys([np.repeat, np.roll, np.take], (2, None))


@jax.tree_util.register_pytree_node_class
class Keys:
    """The 64-bit keys of some raw ids, as `to_keys` gives them.

    They can be indexed, reshaped, joined or split with NumPy's functions, and passed to `jit`.
    `np.asarray(keys)` gives an array to store, and `Keys(array)` takes that back.

    Attributes:
        array: `uint32` with the shape of the ids and a last axis of 2, the low half first.
        kinds: Which of `"integers"` and `"text"` the ids were, if that is known. It stays on the
            host, and does not pass through `jit`.

    Examples:
        >>> keys = Keys(np.array([[7, 0], [5, 1]], np.uint32))
        >>> keys[1:].view(np.int64).tolist()
        [[4294967301]]
    """

    array: Any
    kinds: frozenset[str]

    def __init__(
        self, array: AnyArray | jax.ShapeDtypeStruct, kinds: frozenset[str] = frozenset()
    ) -> None:
        if isinstance(array, Keys):
            array, kinds = array.array, array.kinds
        if not looks_like_keys(array):
            found = f"{array.dtype}{list(array.shape)}" if hasattr(array, "dtype") else type(array)
            raise TypeError(
                f"Keys wraps stored keys, which are uint32 with a last axis of 2, but got {found}. "
                "For raw ids, call `jaxkv.to_keys`."
            )
        self.array, self.kinds = array, kinds

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `array`, which ends in 2."""
        return self.array.shape

    @property
    def ndim(self) -> int:
        """The number of axes of `array`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `array`."""
        return self.array.dtype

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """The same keys in another shape, which must end in 2."""
        return type(self)(self.array.reshape(*shape), self.kinds)

    def view(self, dtype: DTypeLike) -> np.ndarray:
        """As NumPy's. For integer ids, `keys.view(np.int64)[..., 0]` gives them back."""
        return np.ascontiguousarray(self.array).view(dtype)

    def tolist(self) -> list[Any]:
        """`array` as lists."""
        return self.array.tolist()

    def __getitem__(self, index: Any) -> Any:
        """An index that reaches into the last axis gives plain numbers."""
        parts, result = index if isinstance(index, tuple) else (index,), self.array[index]
        is_open = any(part is ... for part in parts)
        if not is_open and sum(map(_axes_taken, parts)) < self.ndim:
            return type(self)(result, self.kinds)
        is_whole = parts[-1] is ... or (isinstance(parts[-1], slice) and parts[-1] == slice(None))
        return type(self)(result, self.kinds) if is_whole and looks_like_keys(result) else result

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: Any) -> Any:
        return self.array == (other.array if isinstance(other, Keys) else other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def __array_function__(
        self,
        function: Callable[..., Any],
        _: Collection[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        plain = jax.tree.map(
            lambda x: x.array if is_keys(x) else x, (args, kwargs), is_leaf=is_keys
        )
        result = function(*plain[0], **plain[1])
        position, axis = _AXES.get(function, (0, None))
        given = args[0] if position and isinstance(args[0], list | tuple) else args[:1]
        axis = args[position] if 0 < position < len(args) else kwargs.get("axis", axis)
        last = self.ndim - (function is not np.stack)
        if not position or axis in (None, -1, last) or not all(map(is_keys, given)):
            return result
        kinds = frozenset().union(*(keys.kinds for keys in given))
        return jax.tree.map(lambda array: Keys(array, kinds), result)

    def __repr__(self) -> str:
        return f"Keys({self.array!r})"

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.array,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        self = object.__new__(cls)
        (self.array,), self.kinds = children, frozenset()
        return self


def is_keys(value: object) -> bool:
    return isinstance(value, Keys)


def looks_like_keys(value: Any) -> bool:
    """Whether an array has the form of `Keys.array`, as pairs of 32-bit ids do too."""
    is_array = isinstance(value, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
    return is_array and value.dtype == np.uint32 and value.shape[-1:] == (2,)


def _axes_taken(index: Any) -> int:
    is_mask = getattr(index, "dtype", None) == np.bool_
    return 0 if index is None else index.ndim if is_mask else 1
