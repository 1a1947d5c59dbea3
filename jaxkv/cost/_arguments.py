"""Telling a jitted function's static arguments from its arrays, as `jax.jit` does."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jaxkv.core import flatten


class CallArguments(NamedTuple):
    """The arguments of a call. `leaves` are those of the arguments that are not static."""

    leaves: list[Any]
    structure: Any
    static: tuple[tuple[int | str, Any], ...]

    def shapes(self) -> Hashable:
        """A key that is equal for a call and for its trace, in which the arrays are tracers."""
        return self.structure, self.static, tuple(getattr(x, "shape", ()) for x in self.leaves)

    def signature(self) -> tuple[Hashable, Hashable]:
        """The shapes and the placements. Calls that need different programs differ in these."""
        return self.shapes(), tuple(map(_placement, self.leaves))

    def arguments(self, move: Callable[[Any, Any], Any], places: dict[int, Any]) -> tuple[Any, Any]:
        """The positional and keyword arguments, with `move(leaf, place)` for some leaves."""
        leaves = (move(x, places[i]) if i in places else x for i, x in enumerate(self.leaves))
        args, kwargs = self.structure.unflatten(leaves)
        for place, value in self.static:
            (args if isinstance(place, int) else kwargs)[place] = value
        return args, kwargs


class Statics:
    """Where a function's static arguments are, whether given by position or by name."""

    def __init__(
        self,
        function: Callable[..., Any],
        numbers: int | Sequence[int] | None,
        names: str | Sequence[str] | None,
    ) -> None:
        self._numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        if (numbers is None) != (names is None):  # Each of the two then implies the other.
            for number, name in _either_way(function):
                if number in self._numbers or name in self._names:
                    self._numbers.add(number)
                    self._names.add(name)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallArguments:
        positional, named = list(args), dict(kwargs)
        static: list[tuple[int | str, Any]] = []
        for number in {x % len(args) for x in self._numbers if -len(args) <= x < len(args)}:
            static.append((number, args[number]))
            positional[number] = None
        static += [(name, named.pop(name)) for name in self._names if name in named]
        for place, value in static:
            try:
                hash(value)
            except TypeError:
                raise ValueError(
                    f"The static argument {place!r} must be hashable, but it is {value!r}. Pass a "
                    "tuple or another immutable value, or do not make the argument static."
                ) from None
        leaves, structure = flatten((positional, named))
        return CallArguments(leaves, structure, tuple(static))


def _either_way(function: Callable[..., Any]) -> list[tuple[int, str]]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    return [(i, x.name) for i, x in enumerate(parameters) if x.kind is x.POSITIONAL_OR_KEYWORD]


def _placement(leaf: Any) -> Hashable:
    return tuple(getattr(leaf, name, None) for name in ("dtype", "sharding", "committed"))
