"""The static data of a RowSparse: its shape, and the facts by which a wrong use is refused."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxkv.core import Shape

from ._derivation import DerivationLink


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What made a RowSparse. It is static data, so it passes through tree functions and `jit`.

    Attributes:
        final: For an update that is right only if it is applied unchanged, the error message for a
            change. The empty string for any other update, and None for what is no update.
        at_array: Whether the gradient was taken at a plain array, and not at a view that brings
            rows up to date. None if `jaxkv.grad` did not make it.
        omits_rows: Tells whether an earlier link of a chain would have moved the rows that are not
            listed. That is slow to find out, and only an optimizer that catches up asks.
        promises_dense: Whether an earlier link promised the result of a dense run.
    """

    final: str | None = None
    at_array: bool | None = None
    omits_rows: Callable[[], bool] | None = None
    promises_dense: bool = False

    def contradicts(self, other: "Provenance") -> bool:
        """Whether a program that was traced for one of the two would be wrong for the other."""
        pairs = (self.final, other.final), (self.at_array, other.at_array)
        return any(a != b and a is not None and b is not None for a, b in pairs)

    def __or__(self, other: "Provenance") -> "Provenance":
        """The provenance of a sum, for which all holds that holds for either term."""
        return Provenance(**{name: own or vars(other)[name] for name, own in vars(self).items()})

    def __reduce__(self) -> tuple[Any, ...]:  # `omits_rows` may be a local function.
        return Provenance, (self.final, self.at_array, None, self.promises_dense)


BY_HAND = Provenance()


@dataclasses.dataclass(eq=False, slots=True)
class RowSparseType:
    """All that a RowSparse has apart from its ids and values, as JAX sees it.

    Two are equal unless their provenances contradict each other. So `jit` traces anew for a final
    update, while a `cond` may give an update in one branch and a gradient's zeros in the other.
    """

    shape: Shape
    provenance: Provenance = BY_HAND
    derivation: DerivationLink | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RowSparseType) or self.shape != other.shape:
            return False
        own, theirs = self.provenance, other.provenance
        return own is theirs or not own.contradicts(theirs)

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return repr(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSparseType, (self.shape, self.provenance)
