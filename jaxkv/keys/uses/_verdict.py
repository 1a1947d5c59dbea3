"""From the facts about a function to its vocabularies' tables, or to a refusal."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkv.core import Shape
from jaxkv.core.tracing import Program, Var, jaxprs

from ._facts import (
    PADDING,
    Axis,
    BatchAxis,
    Changed,
    Constant,
    Doubt,
    Facts,
    IndexUse,
    Link,
    Number,
    Owner,
    Row,
    Singled,
    Value,
    doubt,
    is_mapped,
    unified,
)
from ._floats import FloatIds, column_cases
from ._flow import run


class ProgramInput(NamedTuple):
    """An input of the function.

    Attributes:
        name: A parameter's or model state's label, a column's path, or None for anything else.
        is_column: Whether it is of the batch.
        vocabulary: For a column of rows, the number of its vocabulary.
    """

    name: str | None
    is_column: bool = False
    vocabulary: int | None = None


class VocabularyFacts(NamedTuple):
    """What is known of a vocabulary beforehand.

    Attributes:
        tables: The labels of the tables that have been declared or recorded.
        is_complete: Whether it can have no other tables.
        is_trusted: Whether its user answers for the uses that cannot be proved.
        is_pinned: Whether its user chose each id's row, for good.
        is_used: Whether any id may have a row.
        allows_ranges: Whether slices of its rows may be read, as in scoring them block by block.
        states: Gives its tables in the model state, which a function may hold as constants.
    """

    name: Any
    num_rows: int
    tables: Collection[str] = ()
    is_complete: bool = False
    is_trusted: bool = False
    is_pinned: bool = False
    is_used: bool = False
    allows_ranges: bool = False
    states: Callable[[], list[Any]] = list


class Uses(NamedTuple):
    """What a function was proved to do with its vocabularies.

    Attributes:
        tables: For each vocabulary, the labels of its tables.
        limits: For a pinned one, the length of the shortest array that its rows may run past.
        float_ids: Checks the batch's floats that the function casts to an index.
    """

    tables: list[list[str]]
    limits: list[int | None]
    float_ids: FloatIds


def uses_of(
    program: Program,
    inputs: Sequence[ProgramInput],
    vocabularies: Sequence[VocabularyFacts],
    keyed: Collection[str] = (),
    kept: Collection[int] = (),
) -> Uses:
    """Raises unless a program is right for any way of giving rows to ids.

    Args:
        program: A traced function, whose last inputs are the batch.
        inputs: What each input is.
        vocabularies: What is known of each, in the order of their numbers.
        keyed: The labels of arrays that are known to be tables, but not of which vocabulary.
        kept: The numbers of the outputs that last until a later step.
    """
    axes, variables = [Axis() for _ in vocabularies], jaxprs.open_program(program)[0].invars
    values = [_input(x, var, axes, vocabularies) for x, var in zip(inputs, variables, strict=True)]
    pairs = zip(inputs, values, variables, strict=True)
    arrays = {x.name: (own, var) for x, own, var in pairs if x.name and not x.is_column}
    shapes = {name: jaxprs.shape_of(var) for name, (_, var) in arrays.items()}
    firsts = {name: value.axes[0] for name, (value, _) in arrays.items() if value.axes}
    for axis, own in zip(axes, vocabularies, strict=True):
        unified(axis, *map(firsts.get, own.tables))
    for number, output in enumerate(run(facts := Facts(), program, values)):
        doubt((case for case in output.cases if isinstance(case, Changed)), ())
        for case in filter(is_mapped, output.cases if number in kept else ()):
            what = "The model state keeps rows, which may belong to other ids by the next step"
            case.axis.notes.append(Doubt((), what))  # type: ignore[union-attr]
    links = _with_prefixes_unified(facts.links, axes, vocabularies)
    _refuse_shared_axes(axes, vocabularies)
    verdicts = [_Verdict(*both, shapes, links) for both in zip(vocabularies, axes, strict=True)]
    limits = [verdict.checked() for verdict in verdicts]
    _refuse_unmapped(firsts, shapes, keyed, verdicts)
    return Uses([x.tables for x in verdicts], limits, FloatIds(program, facts.float_ids))


def check_table(vocabulary: str, num_rows: int, label: str, shape: tuple[int, ...]) -> None:
    if shape[:1] < (num_rows,):
        raise ValueError(
            f"{label!r}, of shape {shape}, is a table of {vocabulary}, which needs {num_rows:,} "
            "rows: the last is for unknown ids. Give the table as many, or the vocabulary fewer."
        )


def _input(
    array: ProgramInput, var: Var, axes: Sequence[Axis], vocabularies: Sequence[VocabularyFacts]
) -> Value:
    shape = jaxprs.shape_of(var)
    if array.name is None or (array.is_column and 0 in shape):
        return Value(tuple(Axis() for _ in shape))
    if not array.is_column:
        return Value(tuple(Axis(Owner(array.name, axis)) for axis in range(len(shape))))
    own = [Axis(BatchAxis(array.name)) for _ in shape]
    if array.vocabulary is None:
        return Value.of(own, column_cases(array.name, var.aval))
    rows = Row(axes[array.vocabulary], vocabularies[array.vocabulary].num_rows - 1, "mapped")
    return Value.of(own, [(rows, None), (Number(-1, frozenset([PADDING])), None)])


def _with_prefixes_unified(
    links: list[Link], axes: Sequence[Axis], vocabularies: Sequence[VocabularyFacts]
) -> list[Link]:
    """Unifies a vocabulary's axis with each axis that starts with all of its rows.

    Returns the links that remain. Those from a concatenation's later operands are kept.
    """
    links, is_settled = list(links), False
    while not is_settled:
        is_settled = True
        for i, link in enumerate(links):
            ends = (link.sources[0], link.results[0]) if link.kept and not link.is_rest else ()
            for axis, own in zip(axes, vocabularies, strict=True) if ends else ():
                if link.kept >= own.num_rows - 1 and any(x.root is axis.root for x in ends):
                    unified(*ends)
                    links[i], is_settled = (
                        link._replace(sources=link.sources[1:], is_rest=True),
                        False,
                    )
    return links


def _refuse_shared_axes(axes: Sequence[Axis], vocabularies: Sequence[VocabularyFacts]) -> None:
    names: dict[Axis, Any] = {}
    for axis, own in zip(axes, vocabularies, strict=True):
        if (other := names.setdefault(axis.root, own.name)) != own.name:
            owners = [repr(x.label) for x in axis.notes if isinstance(x, Owner)]
            raise ValueError(
                f"{' and '.join(owners) or 'An array'} is looked up with two vocabularies, which "
                "would give one row to two ids. Let the columns share one: "
                f"{{{(other, own.name)}: vocabulary}}."
            )


def _refuse_unmapped(
    firsts: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    keyed: Collection[str],
    verdicts: Sequence["_Verdict"],
) -> None:
    """Raises if raw ids index an array that is, or may be, the table of some vocabulary."""
    unplaced = [x.rows for x in verdicts if x.rows.is_used and not x.tables]
    for label, axis in firsts.items():
        for note in (x for x in axis.notes if isinstance(x, IndexUse) and x.how == "unmapped"):
            if label in keyed:
                raise _unmapped(note, f"{label!r}, which has a vocabulary's rows,")
            for own in (x for x in unplaced if shapes[label][0] >= x.num_rows):
                raise ValueError(
                    f"{label!r} is read at batch{note.detail}, which no vocabulary maps, and may "
                    f"be a table of the vocabulary {own.name!r}. Say which are, with `tables=` of "
                    "the Vocabulary."
                )


def _unmapped(read: IndexUse, subject: str) -> ValueError:
    return ValueError(
        f"{jaxprs.describe(read.where)} reads or compares {subject} with batch{read.detail}, which "
        "no vocabulary maps, so raw ids would be taken for row numbers. Pass them under a name "
        "that `vocabularies` lists. Columns in one tuple, as in `('item', 'history')`, share one."
    )


class _Verdict:
    """Decides whether the rows of one vocabulary are used safely."""

    def __init__(
        self, rows: VocabularyFacts, axis: Axis, shapes: Mapping[str, Shape], links: list[Link]
    ) -> None:
        self.rows, self._axis, self._shapes, self._links = rows, axis.root, shapes, links
        self._subject = f"the vocabulary {rows.name!r}"
        owners = {note.label for note in self._notes(Owner) if not note.axis}
        self.tables = [label for label in shapes if label in owners]

    def checked(self) -> int | None:
        """Raises if a use is unsafe.

        Returns the length of the shortest array that a pinned vocabulary's rows may overrun, or
        None.
        """
        rows, reads = self.rows, self._notes(IndexUse)
        self._check_tables()
        for read in reads:
            self._check_read(read)
        owned = [x for x in reads if x.how in ("clipped", "sent") and x.detail < rows.num_rows - 1]
        short = [x for x in reads if x.how == "rows" and x.size < rows.num_rows - 1]
        short += [x for x in owned if x.detail == x.size - 1]
        doubts = [
            Doubt(x.where, f"reads row {x.detail}, which an id may own, where there is no id")
            for x in owned
            if x not in short
        ]
        if not rows.is_pinned:  # Otherwise its user knows which id each place stands for.
            self._check_constants()
            doubts += self._by_place(short)
        for where, what in (
            () if rows.is_trusted else [*doubts, *self._notes(Doubt), *self._moves()]
        ):
            raise ValueError(
                f"jaxkv cannot prove that the rows of {self._subject} are used safely. "
                f"{jaxprs.describe(where) + ' ' if where else ''}{what}. An id gets its row by "
                "chance. Padding is -1, which needs no clamping: it reads the last row, or zeros "
                "in `jaxkv.lookup`, and `rows >= 0` is its mask. If this use is right for any way "
                "of giving rows to ids, name all arrays that have a row for each id with `tables=` "
                "of the Vocabulary."
            )
        return min((x.size for x in short), default=None) if rows.is_pinned else None

    def _by_place(self, short: Sequence[IndexUse]) -> Iterator[Doubt]:
        last = self.rows.num_rows - 1
        for read in short:
            yield Doubt(read.where, f"reads an axis of only {read.size:,} places at its rows")
        for (name,) in self._notes(BatchAxis):
            yield Doubt((), f"batch{name} has an axis that goes by rows")
        for where, first, stop, is_range in self._notes(Singled):
            is_some = first < last and stop > 0 and (first > 0 or stop < last)
            if is_some and not (is_range and self.rows.allows_ranges):
                yield Doubt(where, "picks rows by their numbers, which are not their ids")

    def _notes(self, kind: type) -> list[Any]:
        return [note for note in self._axis.notes if isinstance(note, kind)]

    def _check_tables(self) -> None:
        rows = self.rows
        for label, axis in (x for x in self._notes(Owner) if x.axis and not rows.is_pinned):
            raise ValueError(
                f"Axis {axis} of {label!r} goes by the rows of {self._subject}, but an id's row "
                "starts afresh only along a first axis, even with `tables=`. Give each table an "
                "array of its own, with the rows along its first axis, and score against its "
                "transpose."
            )
        for label in self.tables:
            check_table(self._subject, rows.num_rows, label, self._shapes[label])
            if rows.is_complete and label not in rows.tables and not rows.is_pinned:
                raise ValueError(
                    f"{label!r} is read at the rows of {self._subject}, but is not among its "
                    f"tables, {list(rows.tables)}, so its rows belong to no id. Name it in "
                    "`tables=`."
                )

    def _check_read(self, read: IndexUse) -> None:
        place = jaxprs.describe(read.where)
        if read.how == "unmapped":
            raise _unmapped(read, f"the rows of {self._subject}")
        if read.how == "shifted":
            raise ValueError(
                f"{place} reads a table of {self._subject} at its rows plus a number, which are "
                "the rows of other ids. `tables=` cannot make that right. Index with the column "
                "itself: `jaxkv.lookup` reads zeros for -1."
            )
        if read.how == "clipped":
            raise ValueError(
                f"{place} clips -1 to 0, so that padding and ids without a row in {self._subject} "
                "would read and train another id's row. `tables=` cannot make that right. Read "
                'with `table[rows]` or `jaxkv.lookup`, and not with mode="clip".'
            )

    def _check_constants(self) -> None:
        for value, axis in self._notes(Constant):
            owned = np.moveaxis(np.asarray(value), axis, 0)[: self.rows.num_rows - 1]
            is_same = functools.partial(np.array_equal, equal_nan=owned.dtype.kind == "f")
            is_state = any(is_same(value, table) for table in self.rows.states())
            if not is_state and not is_same(owned[1:], owned[:-1]):
                raise ValueError(
                    f"A constant array of shape {np.shape(value)} is read at the rows of "
                    f"{self._subject}, which are not its ids. Put these features in the batch, or "
                    "fix each id's row with `Vocabulary.from_keys(ids, evict=None)`."
                )

    def _moves(self) -> Iterator[Doubt]:
        """Yields a `Doubt` for work that moves rows and then combines them with another array."""
        what = "moves or mixes rows, which then meet a table or another array"
        yield from (
            Doubt(x.where, what)
            for x in self._links
            if not x.is_rest and any(axis.root is self._axis for axis in x.results)
        )
        yield from (  # After the first part of a join, rows are not at their own places.
            Doubt(x.where, what)
            for x in self._links
            if x.is_rest and any(axis.root is self._axis for axis in x.sources)
        )
        later = self._reached({self._axis: None}, self._links, is_forward=True)
        others = [
            x
            for x in self._links
            if not x.is_rest and later.keys().isdisjoint(axis.root for axis in x.sources)
        ]
        met = self._reached({k: x for k, x in later.items() if x}, others, is_forward=False)
        for axis, link in met.items():
            if any(isinstance(note, Owner | Constant | BatchAxis) for note in axis.notes):
                yield Doubt(link.where, what)

    @staticmethod
    def _reached(
        start: dict[Axis, Any], links: Sequence[Link], is_forward: bool
    ) -> dict[Axis, Any]:
        """The axes that links lead to, each with the first link on its way."""
        reached, count = dict(start), 0
        while count < len(reached):
            count = len(reached)
            for link in links if is_forward else reversed(links):
                near, far = (link.sources, link.results)[:: 1 if is_forward else -1]
                for origin in [axis.root for axis in near if axis.root in reached][:1]:
                    for axis in far:
                        reached.setdefault(axis.root, reached[origin] or link)
        return reached
