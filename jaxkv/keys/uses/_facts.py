"""What is known of the arrays of a traced function."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkv.core.tracing import EquationPath


class Axis:
    """A set of array axes whose positions correspond, with notes on how they are used.

    The sets are kept in a union-find structure, and `unified` joins them.
    """

    def __init__(self, *notes: Any) -> None:
        self._parent, self._notes = self, list(notes)

    @property
    def root(self) -> "Axis":
        while self._parent._parent is not self._parent:
            self._parent = self._parent._parent
        return self._parent

    @property
    def notes(self) -> list[Any]:
        return self.root._notes


def unified(*axes: Axis | None) -> Axis | None:
    """Joins axes into one set. None stands for a broadcast axis, which corresponds to any other."""
    roots = list({axis.root: None for axis in axes if axis})
    for other in roots[1:]:
        roots[0]._notes += other._notes
        other._parent = roots[0]
    return roots[0] if roots else None


class Link(NamedTuple):
    """A record that some axes are made from others, whose positions move in an unknown way.

    Attributes:
        kept: How many of the first source's first places are those of the result.
        is_rest: Whether the sources are a join's later operands, the first being the result's axis.
    """

    sources: list[Axis]
    results: list[Axis]
    where: EquationPath
    kept: int = 0
    is_rest: bool = False


# Notes. Each matters only if its axis turns out to be a vocabulary's.


class Owner(NamedTuple):
    """The axis of a parameter, or of a part of the model state."""

    label: str
    axis: int


class Constant(NamedTuple):
    """The axis of a constant array."""

    value: Any
    axis: int


class BatchAxis(NamedTuple):
    """The axis of an array of the batch."""

    name: str


class Singled(NamedTuple):
    """A note that the positions from `first` up to `stop` are picked by their numbers.

    Attributes:
        is_range: They are a slice or a mask, as of the rows in use, and no single ids.
    """

    where: EquationPath
    first: float
    stop: float
    is_range: bool


class Doubt(NamedTuple):
    """A note of a use that cannot be proved safe.

    In the error message, `what` continues the sentence that the equation's description begins.
    """

    where: EquationPath
    what: str


class IndexUse(NamedTuple):
    """An index along an axis of `size`.

    Attributes:
        how: `"rows"`, `"shifted"` rows, an `"unmapped"` column, or a row that ids without a row
            are `"clipped"` or `"sent"` to.
        detail: That column's name, or that row.
    """

    where: EquationPath
    size: int
    how: str
    detail: Any = None


# Cases: what some of an array's elements may be.


class ValueOrigin(NamedTuple):
    """Where numbers come from. For those of the batch, `leaf` names the array."""

    kind: str
    leaf: str = ""


COLUMN, NAN, CAST_NAN, ROUNDED = "column", "nan", "cast nan", "rounded"
SHRUNK = "shrunk"  # Rounded and then divided, so that only a remainder shows the lost digits.
CONSTANT, DRAWN, PADDING = ValueOrigin("constant"), ValueOrigin("drawn"), ValueOrigin("padding")


@dataclasses.dataclass(frozen=True)
class Row:
    """An element that is the number of one of an axis's first `count` positions, plus `shift`.

    Attributes:
        origin: `"mapped"` by a vocabulary, `"found"` by a search such as `argmax`, or `"iota"`.
    """

    axis: Axis
    count: int
    origin: str
    shift: int = 0


@dataclasses.dataclass(frozen=True)
class Changed:
    """An element that is computed from the number of a position along an axis."""

    axis: Axis
    is_mapped: bool
    where: EquationPath = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Number:
    """A known number. None stands for NaN, which is not equal to itself."""

    value: Any
    sources: frozenset[ValueOrigin] = frozenset()


@dataclasses.dataclass(frozen=True)
class Other:
    """Any number that does not depend on the number of a row."""

    sources: frozenset[ValueOrigin] = frozenset()


Case = Row | Changed | Number | Other
Mask = np.ndarray | None
"""Where a case may occur, broadcast to the array's shape. None is everywhere."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """What is known of an array: its axes, and the cases that its elements may be in.

    Attributes:
        masks: One for each case. Arrays that share this very list were made element by element from
            one array, so that wherever one is in its case `i`, so is the other.
        is_generic: It depends on no input. Each use then gets axes of its own, so that one `arange`
            may serve two vocabularies.
    """

    axes: tuple[Axis | None, ...]
    cases: Sequence[Case] = (Other(),)
    masks: list[Mask] = dataclasses.field(default_factory=lambda: [None])
    is_generic: bool = False

    @classmethod
    def of(cls, axes: Iterable[Axis | None], pairs: Iterable[tuple[Case, Mask]]) -> "Value":
        """Makes a value from cases with their masks. Cases may repeat, and masks may be empty."""
        merged: dict[Case, Mask] = {}
        for case, mask in pairs:
            if mask is None or mask.any():
                known = merged.get(case, mask)
                both = None if mask is None or known is None else mask | known
                merged[case] = None if both is None or both.all() else both
        return cls(tuple(axes), list(merged), list(merged.values())) if merged else cls(tuple(axes))

    @property
    def pairs(self) -> list[tuple[Case, Mask]]:
        return list(zip(self.cases, self.masks, strict=True))

    def instance(self) -> "Value":
        """A copy of this value with fresh axes, which carry the same notes."""
        new: dict[Axis, Axis] = {}

        def renamed(axis: Axis) -> Axis:
            return new.setdefault(axis.root, Axis(*axis.notes))

        cases = [
            dataclasses.replace(x, axis=renamed(x.axis)) if isinstance(x, Row | Changed) else x
            for x in self.cases
        ]
        return Value(tuple(axis and renamed(axis) for axis in self.axes), cases, self.masks)


def is_mapped(case: Case) -> bool:
    """Whether a case is a row that a vocabulary gave, or is computed from one."""
    return case.origin == "mapped" if isinstance(case, Row) else getattr(case, "is_mapped", False)


def sources_of(cases: Iterable[Case], *kinds: str) -> frozenset[ValueOrigin]:
    """Where the numbers of these cases come from. Given `kinds`, only the sources of those."""
    every = (source for case in cases for source in getattr(case, "sources", ()))
    return frozenset(source for source in every if not kinds or source.kind in kinds)


def doubt(cases: Iterable[Case], where: EquationPath) -> None:
    """Notes a `Doubt` for each row among these cases, because its number is used as a quantity."""
    for case in cases:
        if isinstance(case, Row | Changed):
            own = case.where if isinstance(case, Changed) else where
            case.axis.notes.append(Doubt(own, "uses the number of a row, which is not its id"))


@dataclasses.dataclass
class Facts:
    """What the analysis gathers about a program, besides the notes on its axes.

    Attributes:
        float_ids: The `CAST_NAN` and `ROUNDED` sources that reach an index.
    """

    links: list[Link] = dataclasses.field(default_factory=list)
    float_ids: set[ValueOrigin] = dataclasses.field(default_factory=set)

    def made_from(self, sources: Iterable[Axis | None], where: EquationPath, kept: int = 0) -> Axis:
        """A new axis, with a link that says that it is made from `sources`."""
        result = Axis()
        self.links.append(Link([axis or Axis() for axis in sources], [result], where, kept))
        return result
